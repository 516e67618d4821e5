from collections import Counter
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.kasmina.seeds.dense_blueprints import TRANSFORMER_BLUEPRINTS
from esper.leyline.actions import BlendStyle
from esper.seeding import RngSeeds
from esper.simic.scenario import load_scenario
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.recipes import ScriptedTamiyo
from esper.tolaria.episode import Episode
from esper.tolaria.graphs import can_capture
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from esper.tolaria.trainer import HostTrainer
from esper.workers.choosing import TIMED_HOSTS, choose
from tests.support import (
    germinate,
    marked,
    same_state,
    stories,
    text_task,
    tiny_config,
    tiny_scenario,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

# A graph reads its learning rates as float32. These are exact in it, at every one of 8 steps.
EXACT = {"max_epochs": 8, "unseen_rate": 0.25, "gradient_telemetry_stride": 4}
EXACT["budget"] = "batches"  # so that every batch is replayed, and a twin stays in step
TASK = {"lr": 2**-6, "batches_per_step": 6}


def on_gpu(scenario):
    return scenario.setup.to(torch.device("cuda:0"))


def images(task=None, hardware=None, **changes):
    hardware = {"kernels": "torch"} | (hardware or {})
    return tiny_scenario(**EXACT | changes, task=TASK | (task or {}), hardware=hardware)


def growing(blueprints):
    """Each blueprint in an episode of its own, beside a second seed, in every style in turn."""
    styles = list(BlendStyle)
    return [
        partial(
            ScriptedTamiyo,
            {
                0: germinate("mid", name, style=styles[n % len(styles)]),
                2: germinate("late", "norm"),
            },
        )
        for n, name in enumerate(blueprints)
    ]


def in_groups(policies, size=4):
    return [EpisodeSpec(RngSeeds(n // size, n), policy) for n, policy in enumerate(policies)]


@pytest.fixture
def calls(monkeypatch):
    """How many graphs have been captured and replayed."""
    counts = Counter()

    def count(name):
        method = getattr(torch.cuda.CUDAGraph, name)
        monkeypatch.setattr(
            torch.cuda.CUDAGraph, name, lambda g: counts.update([name]) or method(g)
        )

    count("capture_end")
    count("replay")
    return counts


@pytest.fixture
def agrees_with_eager(monkeypatch, calls):
    def check(setup, specs):
        graphed = run_episodes(setup, specs)
        assert (replays := calls["replay"]) > 0
        monkeypatch.setattr("esper.tolaria.episode.can_capture", lambda _: False)
        assert run_episodes(setup, specs) == graphed
        assert calls["replay"] == replays
        return graphed

    return check


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"budget": "compute", "task": {"optimizer": "adamw", "lr": 2**-8}},
        {"hardware": {"amp": True, "amp_dtype": "bfloat16"}},
    ],
)
def test_growing_cnns_agree_with_eager_ones_bit_for_bit(agrees_with_eager, changes):
    scenario = images(**changes)
    policies = [*growing(CNN_BLUEPRINTS), NeverTamiyo, scenario.policy("random")]
    traces = agrees_with_eager(on_gpu(scenario), in_groups(policies))
    for trace in traces[: len(CNN_BLUEPRINTS)]:
        seeds = [state.reports["mid"].metrics for state in trace.states]
        assert any(seed.seed_gradient_norm for seed in seeds)
        assert any(seed.loss_contribution for seed in seeds)


@pytest.mark.parametrize("context", [8, 1024])  # an embedding's gradient has a kernel for each
def test_growing_transformers_agree_with_eager_ones(agrees_with_eager, tmp_path, context):
    (tmp_path / "text.txt").write_text(marked(stories(4000)), "utf-8")
    task = text_task(tmp_path / "text.txt", context=context, **TASK)
    setup = on_gpu(load_scenario(tiny_config(task=task, **EXACT)))
    blueprints = TRANSFORMER_BLUEPRINTS if context == 8 else ["attention"]
    agrees_with_eager(setup, in_groups(growing(blueprints)))


@pytest.mark.parametrize("label", ["kind", "size"])
def test_growing_mlps_agree_with_eager_ones(agrees_with_eager, tmp_path, label):
    rows = (f"{x:.3f},{'ab'[x > 0]},{x + y:.3f}" for x, y in torch.randn(400, 2).tolist())
    (tmp_path / "table.csv").write_text("\n".join(["x,kind,size", *rows]))
    host = {"channels": [8, 8, 8], "kernels": None, "pools": None}
    task = {"dataset": "table", "path": tmp_path / "table.csv", "label": label, "host": host}
    task |= TASK | {"val_size": 60, "regression": label == "size"}
    setup = on_gpu(load_scenario(tiny_config(task=task, **EXACT)))
    agrees_with_eager(setup, in_groups(growing(["mlp", "bottleneck"])))


def test_an_ungrown_host_is_captured_once_though_its_learning_rate_falls(calls):
    run_episodes(on_gpu(images()), in_groups([NeverTamiyo]))
    assert calls == {"capture_end": 2, "replay": (8 * 6 - 1) + (8 - 1)}  # training, validation


def test_a_twin_is_exact_on_any_stream_and_beside_an_unseen_seed():
    setup = on_gpu(images(task={"lr": 0.03}))  # which float32 rounds
    specs = in_groups([NeverTamiyo, *growing(CNN_BLUEPRINTS), NeverTamiyo], size=10)
    twin, *grown, other_twin = run_episodes(setup, specs)
    alone = Episode(setup, specs[0])
    while not alone.done:
        alone.step()
    assert twin == other_twin == alone.trace()
    unseen = [each.states[1].signals.metrics.val_loss for each in grown]
    assert set(unseen) == {twin.states[1].signals.metrics.val_loss}


def test_a_fork_and_a_rollback_go_on_as_eager_ones_do(monkeypatch, calls):
    def play():
        episode = Episode(on_gpu(images()), *in_groups(growing(["conv_light"])))
        for _ in range(3):
            episode.step()
        fork = episode.fork()
        episode.model.host.head.weight.data.fill_(torch.nan)
        while not episode.done:
            episode.step(), fork.step()
        assert episode.controller.steps[3].rolled_back
        assert not any(step.rolled_back for step in fork.controller.steps)
        return episode, fork

    graphed = play()
    assert calls["replay"]
    monkeypatch.setattr("esper.tolaria.episode.can_capture", lambda _: False)
    for first, second in zip(graphed, play(), strict=True):
        assert same_state(first.model.host, second.model.host)
        assert first.trace() == second.trace()


def test_a_users_blueprint_runs_at_every_batch_even_under_a_built_in_name():
    batches = []

    class Counting(nn.BatchNorm2d):
        def forward(self, h):
            batches.append(self.training and torch.is_grad_enabled())
            return super().forward(h)

    setup = on_gpu(images())
    setup = replace(setup, blueprints={**setup.blueprints, "norm": Counting})
    episode = Episode(setup, EpisodeSpec(RngSeeds(0, 0), NeverTamiyo))
    episode.step()
    batches.clear()
    episode.step(germinate("mid", "norm"))
    episode.step()
    assert sum(batches) == 2 * 6


def test_a_users_host_float16_and_a_large_host_are_not_captured(calls, monkeypatch):
    setup = on_gpu(images())
    own = replace(setup, task=replace(setup.task, own_host=setup.task.builtin_host))
    scaled = on_gpu(images(hardware={"amp": True, "amp_dtype": "float16"}))
    for each in (own, scaled):
        run_episodes(each, in_groups([NeverTamiyo]))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: Mock(total_memory=1000))
    assert not can_capture(setup)
    assert not calls


def test_replays_run_no_python_of_the_trainers_and_never_wait(monkeypatch):
    episode = Episode(on_gpu(images()), EpisodeSpec(RngSeeds(0, 0), NeverTamiyo))
    episode.step()
    batches = list(next(episode.batches))
    monkeypatch.delattr(HostTrainer, "train_batch")
    torch.cuda.set_sync_debug_mode("error")
    try:
        episode.train_on(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert episode.trainer.batches == 2 * 6


def test_auto_times_graphs_and_gives_their_memory_back(calls):
    def pooled():
        segments = torch.cuda.memory_snapshot()
        return sum(each["total_size"] for each in segments if any(each["segment_pool_id"]))

    choose(images().setup, tiny_config(hardware={"backend": "auto"}).hardware, envs=8)
    assert calls["replay"] > calls["capture_end"] > TIMED_HOSTS
    assert not pooled()


def test_memory_does_not_rise_from_round_to_round():
    setup, reserved = on_gpu(images()), []
    for _ in range(4):
        run_episodes(setup, in_groups(growing(["conv_heavy"])))
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1] + 2**22
