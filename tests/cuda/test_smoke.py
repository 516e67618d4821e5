import math
from dataclasses import replace

import pytest
import torch

from esper.simic.environment import Environment
from esper.simic.episodes import run_episodes
from esper.simic.hardware import place
from esper.simic.learners import make_learner
from esper.simic.policies import policies_in
from esper.simic.run import Run
from esper.simic.vectorized import train_ppo_vectorized
from esper.simic.world import EpisodeSpec
from esper.tolaria.trainer import HostTrainer
from tests.support import tiny_world


def needs_gpus(count):
    return pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"needs {count} CUDA GPUs")


def devices_used(run_dir, **hardware):
    world, events = tiny_world(n_envs=4, hardware={"workers": None, **hardware}), []
    placement = place(world.config.hardware, envs=4)
    run = Run(world, make_learner(world), placement, run_dir, [events.append])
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
    monkeypatch.setattr(Environment, "validate", strictly(Environment.validate))
    world = tiny_world()
    world = replace(world, task=world.task.to(torch.device("cuda:0")))
    (trace,) = run_episodes(world, [EpisodeSpec(0, 0, policies_in(world).baseline("random"))])
    assert trace.device == "cuda:0"
