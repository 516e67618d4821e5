"""This module has the benchmark's cases for the commands, and for the Gymnasium environment.

A command is timed as a whole process, with its imports.
"""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np

import esper
from esper.config import TaskConfig, preset
from esper.config.presets import read_option
from esper.integrations.gymnasium import make_recorded_env
from esper.seeding import seeded
from esper.tasks.registry import load_task
from experiments.benchmarks import sides
from experiments.benchmarks.careful_loop import Workload
from experiments.benchmarks.timing import (
    Options,
    Row,
    cost,
    duration,
    in_fresh_process,
    in_turn,
    seconds_of,
)

LENGTHS = {"digits": (10, 12), "cifar10": (10, 36)}  # the steps, and the batches of each
EVALUATIONS = {"digits": 10, "cifar10_short": 2}  # the hosts that each policy grows
SWEEPS = 1, 200  # runs
RECORDED_STEPS = 100_000


def esper_grow(options: Options) -> Iterator[Row]:
    """Compare `esper-grow` with a script that is handed the batches, and trains and exports."""

    def command(*settings: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return _seconds("grow", *settings, "compare=false", "device=cpu", f"out={folder}")

    sides.warm_up()
    for task, work in _hosts(options):
        length = f"episode_length={work.steps}", f"task.batches_per_step={work.batches_per_step}"
        with sides.saved(work) as path:
            files = {"path": path, "to": str(Path(path).parent)}
            script = partial(seconds_of, in_fresh_process, "fresh", "train_and_export", **files)
            pairs = in_turn(options.repeats, partial(command, f"task={task}", *length), script)
        yield cost(f"`esper-grow` against a plain script: {task}, {work}", pairs)


def esper_eval(options: Options) -> Iterator[Row]:
    """Time `esper-eval` of a young policy, with its usual baselines."""

    def command(*settings: str) -> float:
        with _sweep(1) as (run,):
            return _seconds("eval", f"run={run}", "hardware=cpu", *settings)

    for task in options.chosen(EVALUATIONS):
        side = partial(command, f"task={task}", f"episodes={EVALUATIONS[task]}")
        yield duration(f"`esper-eval`: {task}, {EVALUATIONS[task]} hosts", options.repeats, side)


def esper_report(options: Options) -> Iterator[Row]:
    """Time `esper-report` on one run, and on a sweep."""
    for count in SWEEPS:
        with _sweep(count) as runs:
            side = partial(_seconds, "report", str(runs[0].parent))
            yield duration(f"`esper-report`: a folder of {count}", options.repeats, side)


def gymnasium(options: Options) -> Iterator[Row]:
    """Compare an episode of random actions, and its twin, with two runs of the careful loop."""
    sides.warm_up()
    for task, work in _hosts(options):
        settings = read_option("task", task) | {"batches_per_step": work.batches_per_step}
        given = {"task": settings, "episode_length": work.steps, "hardware": "cpu"}
        config = esper.TrainingConfig.from_dict(given | {"budget": "compute"})
        pairs = in_turn(options.repeats, partial(_play, config), partial(sides.careful, work))
        pairs = [(ours, 2 * theirs) for ours, theirs in pairs]
        yield cost(
            f"a Gymnasium episode and its twin, against two careful loops: {task}, {work}", pairs
        )


def recorded(options: Options) -> Iterator[Row]:
    """Count the steps a second of the recorded environment, with its resets and masks.

    It makes only one try, since a second would find every state already built.
    """
    env, draw = make_recorded_env(), np.random.default_rng(0)
    moves, _, *others = (len(values) for values in env.action_heads.values())
    started = time.perf_counter()
    env.reset(seed=0)
    for _ in range(RECORDED_STEPS):
        heads = np.split(env.action_masks()[: -sum(others)], [moves])
        legal = map(np.flatnonzero, heads)
        action = [*(each[draw.integers(len(each))] for each in legal), *[0] * len(others)]
        if env.step(np.array(action))[2]:
            env.reset()
    rate = RECORDED_STEPS / (time.perf_counter() - started)
    case = f"{RECORDED_STEPS:,} random steps of the recorded environment"
    yield Row(case, f"{rate:,.0f} a second", "at least 5,000", rate >= 5000)


def _seconds(command: str, *arguments: str) -> float:
    return seconds_of(
        subprocess.check_output, [sys.executable, "-m", f"esper.cli.{command}", *arguments]
    )


def _hosts(options: Options) -> Iterator[tuple[str, Workload]]:
    """Yield the name of each built-in task, and its host and batches as a user's workload."""
    for name in options.chosen(LENGTHS):
        (steps, per_step), task = (
            LENGTHS[name],
            load_task(TaskConfig.build(read_option("task", name))),
        )
        count = steps * max(round(options.length * per_step), 1)
        with seeded(0):
            model = task.build_host()
        yield (
            name,
            Workload(
                model, list(islice(task.batches(0), count)), list(task.scoring("step")), steps
            ),
        )


def _play(config: esper.TrainingConfig) -> float:
    """Time a new environment's first episode, of random legal actions."""
    env, started = esper.make_env(config), time.perf_counter()
    env.reset(seed=0)
    env.action_space.seed(0)
    ends, is_over = np.cumsum(env.action_space.nvec)[:-1], False
    while not is_over:
        masks = tuple(np.split(env.action_masks().astype(np.int8), ends))
        is_over = env.step(env.action_space.sample(masks))[2]
    return time.perf_counter() - started


@cache
def _young_run() -> tempfile.TemporaryDirectory:
    """Train a policy for two short rounds, in a folder that lasts as long as the process."""
    config, folder = preset("digits_seeds"), tempfile.TemporaryDirectory()
    config.rounds, config.envs, config.ppo.race_episodes = 2, 2, 0
    config.hardware.backend, config.hardware.workers = "cpu", 1
    esper.train(config, run_dir=folder.name, quiet=True)
    return folder


@contextmanager
def _sweep(count: int) -> Iterator[list[Path]]:
    """Yield copies of that run, whose settings claim four learning rates and many random seeds."""
    with tempfile.TemporaryDirectory() as folder:
        runs = [Path(folder, str(number)) for number in range(count)]
        for number, run in enumerate(runs):
            shutil.copytree(_young_run().name, run)
            result = json.loads((run / "result.json").read_text())
            result["config"]["seed"] += number // 4
            result["config"]["ppo"]["lr"] *= 1 + number % 4
            (run / "result.json").write_text(json.dumps(result))
        yield runs
