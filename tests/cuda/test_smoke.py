import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import esper
from esper.seeding import RngSeeds
from esper.simic.learners import make_learner
from esper.simic.scenario import load_scenario
from esper.simic.trainer import Trainer
from esper.simic.vectorized import train_ppo_vectorized
from esper.tamiyo.baselines import NeverTamiyo
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from esper.tolaria.trainer import HostTrainer
from esper.tolaria.validation import tally
from esper.workers.placement import place
from tests.support import (
    UsersNet,
    digit_loaders,
    germinate,
    marked,
    stories,
    text_task,
    tiny_config,
    tiny_scenario,
    write_recipe,
)


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA GPUs")


def devices_used(run_dir, **hardware):
    scenario, events = tiny_scenario(n_envs=4, hardware={"workers": None, **hardware}), []
    placement = place(scenario.hardware, envs=4)
    run = Trainer(scenario, make_learner(scenario), placement, run_dir)
    run.sinks.append(events.append)
    train_ppo_vectorized(run)
    assert all(math.isfinite(record.gain) for record in run.history)
    return [episode.trace.device for episode in events[-2].episodes]


@needs_gpus(1)
@pytest.mark.parametrize("amp", [False, True])
def test_one_gpu(tmp_path, amp):
    assert devices_used(tmp_path, backend="cuda", amp=amp) == ["cuda:0"] * 4


@needs_gpus(2)
def test_two_gpus(tmp_path):
    used = devices_used(tmp_path, backend="multi_gpu", devices=["cuda:0", "cuda:1"])
    assert used == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]


@needs_gpus(1)
def test_training_and_validation_never_wait_for_the_gpu(monkeypatch):
    def strictly(method):
        def call(*arguments, **options):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return method(*arguments, **options)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        return call

    monkeypatch.setattr(HostTrainer, "train_batch", strictly(HostTrainer.train_batch))
    monkeypatch.setattr("esper.tolaria.validation.tally", strictly(tally))
    scenario = tiny_scenario(hardware={"kernels": "torch"})
    scenario = replace(scenario, task=scenario.task.to(torch.device("cuda:0")))
    (trace,) = run_episodes(
        scenario.setup, [EpisodeSpec(RngSeeds(0, 0), scenario.policy("random"))]
    )
    assert trace.device == "cuda:0"


@needs_gpus(1)
def test_auto_times_both_and_says_why():
    *_, reason = tiny_scenario(hardware={"backend": "auto"}).choice.reasons
    assert "hardware=auto chose" in reason


@needs_gpus(1)
def test_a_seed_fixes_dropout_and_an_export_runs_on_either_device(tmp_path):
    model, batches = nn.Sequential(nn.Dropout(0.2), UsersNet()).cuda(), digit_loaders()
    options = {"policy": write_recipe(tmp_path / "r.yaml", germinate("late")), "quiet": True}
    first, again = (esper.grow(model, *batches, episode_length=4, **options) for _ in range(2))
    assert first.history == again.history
    images, _ = next(iter(batches[1]))
    expected = first.model(images.cuda()).cpu()
    program = torch.export.load(first.export(tmp_path / "grown.pt2")).module()
    assert torch.allclose(program(images), expected, atol=1e-2)
    assert torch.allclose(program.cuda()(images.cuda()).cpu(), expected, atol=1e-2)


@needs_gpus(1)
def test_attention_over_a_long_context_repeats(tmp_path):
    (tmp_path / "text.txt").write_text(marked(stories(2000)), "utf-8")
    task = text_task(tmp_path / "text.txt", context=256, host={"width": 64})
    setup = load_scenario(tiny_config(task=task)).setup.to(torch.device("cuda:0"))
    first, twin = run_episodes(setup, [EpisodeSpec(RngSeeds(0, n), NeverTamiyo) for n in (0, 1)])
    assert first == twin
