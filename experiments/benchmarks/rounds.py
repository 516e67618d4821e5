"""This module has the benchmark's cases for built-in hosts, and for rounds of policy training."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median

import psutil
from joblib import cpu_count

from esper.evaluation.intervals import paired_difference
from esper.seeding import single_thread
from experiments.benchmarks.peak import shares_of_peak
from experiments.benchmarks.timing import (
    Options,
    Row,
    command_for,
    cost,
    in_fresh_process,
    in_turn,
    seconds_of,
    speed,
    spread,
)

COMMIT = "d583fe6"
# That commit is timed by its own benchmark, whose `warm_up` lacks two arguments that it is given.
AT_COMMIT = """
from experiments.benchmarks import measurements

warm_up = measurements.warm_up
measurements.warm_up = lambda pool, *_: warm_up(pool)
print(measurements.whole_rounds(policy="scripted")["rate"])
"""
TRAIN = [sys.executable, "-m", "esper.cli.train"]
MAIN_JOB = "preset=cifar10", "rounds=50", "envs=8"
measure = partial(in_fresh_process, "measurements")


def watched(command: list[str], every: float, on_tick: Callable[[float], None]) -> str:
    """Run `command`, passing `on_tick` the PSS in GB of it and its children. Return its output."""
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                on_tick(sum(member.memory_full_info().pss for member in family) / 1e9)
            time.sleep(every)
        if process.returncode:
            sys.exit(f"{command} failed")
        output.seek(0)
        return output.read()


@contextmanager
def earlier_commit() -> Iterator[Callable[[list[str]], bytes]]:
    """Yield a function that runs a command on a copy of `COMMIT`, and returns its output."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", COMMIT], cwd=Path(__file__).parents[2])
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        yield partial(subprocess.check_output, cwd=folder, env=os.environ | {"PYTHONPATH": folder})


def main_job_time(options: Options) -> Iterator[Row]:
    """Compare the wall time of the main job with that of the same command at an earlier commit."""

    def seconds(run: Callable[[list[str]], bytes], *overrides: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            return seconds_of(run, [*TRAIN, *MAIN_JOB, *overrides, f"hydra.run.dir={folder}"])

    with earlier_commit() as run_there:
        sides = [partial(seconds, run) for run in (subprocess.check_output, run_there)]
        for side in sides:  # this compiles the kernels
            side("rounds=1", "envs=1", "episode_length=1")
        yield cost(f"the main job, against commit {COMMIT}", in_turn(options.repeats, *sides), 1)


def three_seeds(options: Options) -> Iterator[Row]:
    """Compare the throughput of rounds that grow three seeds with that of an earlier commit."""
    with earlier_commit() as run_there:
        ours = partial(rate, "whole_rounds", policy="scripted")
        theirs = partial(run_there, [sys.executable, "-c", AT_COMMIT])
        pairs = in_turn(options.repeats, ours, lambda: float(theirs()))
    yield speed(f"three seeds, whole rounds, against commit {COMMIT}", pairs, 1.5)


def ungrown(options: Options) -> Iterator[Row]:
    """Compare an ungrown host's throughput with that of a plain PyTorch loop."""
    ours = partial(rate, "whole_rounds", sharing=False, rounds=2)
    theirs = partial(rate, "baseline", **measure("best_layout"))
    pairs = in_turn(options.repeats, ours, theirs)
    yield speed("ungrown host, whole rounds, against the plain loop", pairs, 16)


def rate(name: str, **arguments: object) -> float:
    """Return the examples a second that a function of `measurements` finds in a fresh process."""
    return measure(name, **arguments)["rate"]


def compiled(options: Options) -> Iterator[Row]:
    """Compare with `torch.compile`, timing an ungrown and a grown host at once on two cores."""
    with ThreadPoolExecutor(min(cpu_count(), 2)) as threads:
        found = threads.map(lambda grown: measure("against_compile", grown=grown), (False, True))
    for name, seconds in zip(("ungrown host", "three seeds"), found, strict=True):
        yield cost(f"{name}, against `torch.compile`", [(seconds["fused"], seconds["torch"])], 1)


def kernel(options: Options) -> Iterator[Row]:
    """Measure the share of the core's peak speed that the 3×3 convolution reaches."""
    with single_thread():
        figures = shares_of_peak()
    for layer in ("mid block", "late block"):
        forward, backward = figures["layers"][layer].values()
        found = f"{forward['useful']:.0%} forward, {backward['useful']:.0%} backward; "
        found += f"in products executed, {forward['executed']:.0%} and {backward['executed']:.0%}"
        case = f"3×3 kernel, {layer}, of a peak of {figures['peak_gflops']:.0f} GFLOP/s"
        yield Row(case, found, "at least 65%", min(forward["useful"], backward["useful"]) >= 0.65)


def accuracy(options: Options) -> Iterator[Row]:
    """Compare the final accuracy on the fused kernels with that on PyTorch's."""
    fused, plain = (measure("accuracies", kernels=each, hosts=20) for each in ("fused", "torch"))
    found = (
        f"{paired_difference(fused, plain)} points; {fmean(fused):.2f} against {fmean(plain):.2f}"
    )
    yield Row("final accuracy of 20 hosts, fused less PyTorch", found)


def count(options: Options) -> Iterator[Row]:
    """Time each blueprint at equal FLOPs, on both kinds of kernel at once on two cores."""
    kinds = "fused", "torch"
    with ThreadPoolExecutor(min(cpu_count(), 2)) as threads:
        found = list(threads.map(lambda k: measure("at_equal_count", kernels=k, steps=10), kinds))
    for name in list(found[0])[1:]:
        times = (
            f"{each[name] / each['ungrown']:.2f} × {k}"
            for k, each in zip(kinds, found, strict=True)
        )
        yield Row(
            f"time for the ungrown host's FLOPs, with `{name}` in every slot", ", ".join(times)
        )


def workers(options: Options) -> Iterator[Row]:
    """Compare the throughput of two workers with that of one."""
    sides = (partial(rate, "whole_rounds", sharing=False, rounds=2, workers=n) for n in (2, 1))
    yield speed("two workers against one", in_turn(options.repeats, *sides), 1.7)


def overhead(options: Options) -> Iterator[Row]:
    """Measure the share of a round that is not spent on training or validating hosts."""
    share = measure("whole_rounds", policy="lstm", workers=1)["other_share"]
    yield Row(
        "not host training or validation, one worker", f"{share:.1%}", "under 5%", share < 0.05
    )


def scale(options: Options) -> Iterator[Row]:
    """Compare the time and memory of a round of 80 environments with one of 8."""
    seconds, peaks = [], []
    for envs, rounds in (8, 2), (80, 1):
        command, sizes = command_for("measurements", "whole_rounds", envs=envs, rounds=rounds), []
        seconds.append(json.loads(watched(command, 2, sizes.append))["round_seconds"])
        peaks.append(max(sizes))
    times, more = seconds[1] / seconds[0], peaks[1] - peaks[0]
    found, met = f"{times:.1f} × the time, {more:+.2f} GB", times <= 10.5 and more < 1
    yield Row("`envs=80` against `envs=8`", found, "at most 10.5 ×, under +1 GB", met)


def help_time(options: Options) -> Iterator[Row]:
    """Time `esper-train --help`."""
    command = [*TRAIN, "--help"]
    times = [seconds_of(subprocess.check_output, command) for _ in range(options.repeats)]
    yield Row("`esper-train --help`", f"{spread(times)} s", "under 1 s", median(times) < 1)


def main_job(options: Options) -> Iterator[Row]:
    """Measure the memory, time and gain of the main job: 50 rounds of `preset=cifar10`."""
    yield from fifty_rounds("the main job")


def memory(options: Options) -> Iterator[Row]:
    """Measure whether memory grows over 50 rounds of short episodes."""
    short = "task=cifar10_short", "budget=batches", "ppo.race_episodes=0"
    yield from fifty_rounds("50 rounds of short episodes", *short)


def fifty_rounds(name: str, *overrides: str) -> Iterator[Row]:
    """Train for 50 rounds under outputs/, and report the peak memory, the gain and the time."""
    run_dir, peaks = Path(f"outputs/bench-{time.strftime('%Y-%m-%d_%H-%M-%S')}"), {}

    def history() -> list[dict[str, float]]:
        path = run_dir / "result.json"
        return json.loads(path.read_text())["history"] if path.exists() else []

    def note(size: float) -> None:
        number = len(history()) + 1
        peaks[number] = max(peaks.get(number, 0), size)

    watched([*TRAIN, *MAIN_JOB, *overrides, f"hydra.run.dir={run_dir}"], 2, note)
    print(f"  peak GB by round: {peaks}", file=sys.stderr)
    later = [size for number, size in peaks.items() if 10 <= number <= 50]
    found = f"{max(peaks.values()):.2f} GB; from round 10 on, {min(later):.2f} to {max(later):.2f}"
    found += f", or {max(later) / min(later) - 1:.1%}"
    met = max(peaks.values()) < 2.5 and max(later) <= 1.02 * min(later)
    yield Row(
        f"peak memory (PSS) of all processes in {name}", found, "under 2.5 GB, within 2%", met
    )
    gain = fmean(entry["gain"] for entry in history()[-10:])
    minutes = sum(entry["seconds"] for entry in history()) / 60
    found = f"{gain:+.2f}, after {minutes:.0f} minutes"
    yield Row("gain in its last 10 rounds", found, "at least +1.0", gain >= 1)
