"""A run that cannot fit is refused from its shapes, with the figure and the key to change."""

from dataclasses import replace

import pytest
import torch

from esper import ConfigError
from esper.cli.grow import main as grow
from esper.machine import free_memory
from esper.tasks import footprints
from esper.tasks.registry import load_task
from esper.workers import memory
from esper.workers.placement import Placement, place
from tests.support import germinate, new_episode, text_task, tiny_config, tiny_scenario

SHAPELESS = dict.fromkeys(("channels", "kernels", "pools"))
HUGE = {"task": {"host": SHAPELESS | {"width": 2048, "depth": 64}}}


@pytest.fixture(autouse=True)
def _four_gigabytes(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda: 4e9)


def needs(**changes):
    config = tiny_config(**changes)
    task = replace(tiny_scenario().task, config=config.task)
    found = memory.estimate(task, place(config.hardware, config.envs), memory.workload_of(config))
    return [need.size for need in found]


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        (HUGE, "task.host.width or task.host.depth, or else envs"),
        (
            {"task": {"batch_size": 1000, "image_size": 64, "host": {"channels": [256] * 3}}},
            "task.batch_size or task.image_size",
        ),
        ({"n_envs": 64, "hardware": {"workers": 64}}, "hardware.workers"),
        ({"lstm_hidden_dim": 4096}, "memory_size"),
    ],
)
def test_too_much_is_refused_with_the_figures_and_the_key(train, tmp_path, changes, key):
    with pytest.raises(ConfigError, match=rf"about [\d,.]+ GB .* 4\.0 GB are free\. Lower {key}"):
        train(**changes)
    assert not list(tmp_path.iterdir())


def test_a_transformer_is_refused_too(train, corpus):
    with pytest.raises(ConfigError, match=r"Lower task\.host\.width"):
        train(task=text_task(corpus, host={"width": 2048, "depth": 64}))


def test_esper_grow_is_refused_too(command):
    with pytest.raises(SystemExit, match=r"(?s)would need about .* for 1 host\n"):
        command(
            grow, "task=digits", "task.host.channels=[2048,2048,2048]", "task.host.kernels=[7,7,7]"
        )


def test_the_estimate_covers_the_tensors_that_an_episode_holds():
    episode = new_episode(tiny_scenario())
    episode.step(germinate("late", "conv_heavy"))
    trainer = episode.trainer
    held = [*trainer.host.parameters(), *trainer.optimizers.state_tensors()]
    held += trainer.seed_trainer.optimizers.state_tensors()
    held += [copy for _, copy in episode.rollback._copies]
    workload = memory.Workload(envs=1, episodes=1, slots=("late",))
    hosts, seeds, *_ = memory.estimate(episode.setup.task, Placement(("cpu",), 1, 1), workload)
    # Four copies of each weight between steps, and six at the most.
    assert hosts.size + seeds.size == pytest.approx(1.5 * sum(t.nbytes for t in held), rel=0.03)


def test_twins_workers_seeds_and_data_count():
    hosts, seeds, _, _, data, workers, _ = needs()
    assert needs(group_size=1)[0] > hosts and 0 < needs(max_seeds=1)[1] < seeds
    assert data == workers == 0
    _, _, _, _, data, workers, _ = needs(hardware={"workers": 3})
    assert data >= 1797 * 64 and workers == 3 * memory.WORKER_BYTES


def test_shapes_alone_give_the_figures_of_a_real_pass(corpus, monkeypatch):
    for task in (tiny_scenario().task, load_task(tiny_config(task=text_task(corpus)).task)):
        state = torch.get_rng_state()
        real = footprints.task_footprint(task, ("early", "late"), None)
        assert torch.equal(state, torch.get_rng_state())
        with monkeypatch.context() as patch:
            patch.setattr(footprints, "SMALL", 0)
            assert footprints.task_footprint(task, ("early", "late"), None) == real


@pytest.mark.parametrize("name", ["job/memory.max", "memory/job/memory.limit_in_bytes"])
def test_a_jobs_limit_binds(tmp_path, name):
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text("max\n")
    assert free_memory(tmp_path, tmp_path / "own") > 0
    (tmp_path / name).write_text("1000\n")
    assert free_memory(tmp_path, tmp_path / "own") == 0
