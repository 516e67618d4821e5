"""The benchmark's single measurements. Each runs in a fresh process and prints JSON."""

import json
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from esper import TrainingConfig
from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.events import Event, RoundFinished
from esper.leyline.slots import SLOT_ORDER
from esper.nissa.event_log import EventLog
from esper.nissa.figures import new_figure, to_png
from esper.nissa.tensorboard import TensorBoardSink
from esper.simic.episodes import run_episodes
from esper.simic.hardware import place
from esper.simic.learners import make_learner
from esper.simic.rounds import submit_episodes
from esper.simic.run import Run
from esper.simic.vectorized import train_ppo_vectorized
from esper.simic.workers.pool import Pool, open_pool
from esper.simic.world import EpisodeSpec, World, load_world
from esper.tamiyo.policy import NeverTamiyo
from esper.tamiyo.recipes import ScriptedTamiyo
from experiments import plain_loop

SEEDS = ["conv_light"] * 3
THREE_SEEDS = partial(
    ScriptedTamiyo,
    {
        step: FactoredAction(LifecycleOp.GERMINATE, slot, blueprint, tempo=3)
        for step, (slot, blueprint) in enumerate(zip(SLOT_ORDER, SEEDS, strict=True))
    },
)


def cifar(
    envs: int = 8, rounds: int = 1, policy: str = "never", workers: int | None = None
) -> World:
    config = TrainingConfig.for_cifar10()
    config.n_envs, config.n_episodes, config.policy.name = envs, rounds, policy
    config.hardware.backend, config.hardware.workers = "cpu", workers
    return load_world(config)


def warm_up(pool: Pool) -> None:
    """Load the libraries and the kernels, off the clock."""
    to_png(new_figure(1, 1))
    submit_episodes(pool, [(EpisodeSpec(0, 0, NeverTamiyo), "cpu")] * pool.placement.workers)()


def baseline(grown: bool, loader_workers: int, threads: int) -> dict[str, float]:
    seeds = SEEDS if grown else []
    return {"rate": plain_loop.samples_a_second(cifar(), seeds, loader_workers, threads)}


def whole_rounds(sharing: bool = True, **shape: object) -> dict[str, float]:
    """Without `sharing`, every episode gathers its own batches."""
    world, host_seconds = cifar(**shape), []
    learner, placement = make_learner(world), place(world.config.hardware, world.config.n_envs)
    placement = replace(placement, own_process=True, cpu_job_size=8 if sharing else 1)
    learner.prepare = warm_up
    with tempfile.TemporaryDirectory() as folder:
        sinks = [EventLog(Path(folder)), TensorBoardSink(Path(folder))]

        def note_host_time(event: Event) -> None:
            if isinstance(event, RoundFinished):
                traces = {id(t): t for each in event.episodes for t in (each.trace, each.twin)}
                host_seconds.extend(trace.host_seconds for trace in traces.values())

        run = Run(world, learner, placement, Path(folder), [*sinks, note_host_time])
        train_ppo_vectorized(run)
    history = run.history
    seconds = sum(record.seconds for record in history)
    return {
        "rate": sum(record.train_samples for record in history) / seconds,
        "round_seconds": seconds / len(history),
        "other_share": 1 - sum(host_seconds) / (seconds * placement.workers),
    }


def live_seeds() -> dict[str, float]:
    """Eight environments and no twin, so that every sample counted went through the seeds."""
    world = cifar()
    episodes = [(EpisodeSpec(1, env, THREE_SEEDS), "cpu") for env in range(8)]
    with open_pool(world, place(world.config.hardware, 8), print) as pool:
        warm_up(pool)
        started = time.perf_counter()
        traces = submit_episodes(pool, episodes)()
        return {"rate": sum(t.train_samples for t in traces) / (time.perf_counter() - started)}


def gpu_steps(envs: int, streams: bool) -> dict[str, float]:
    world, ticks = cifar(), []
    world = replace(world, task=world.task.to(torch.device("cuda:0")))
    specs = [EpisodeSpec(env // 8, env, NeverTamiyo) for env in range(envs)]
    run_episodes(world, specs, streams, lambda: ticks.append(time.perf_counter()))
    steps = np.diff(ticks)  # without the first, which loads kernels
    return {"median": float(np.median(steps)), "p95": float(np.percentile(steps, 95))}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
