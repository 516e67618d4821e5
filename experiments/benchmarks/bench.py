"""This is the benchmark that `make bench` runs. It needs CIFAR-10 and an idle machine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import psutil
import torch
from joblib import cpu_count

from esper.evaluation.intervals import paired_difference
from esper.workers.base import MALLOC
from experiments.benchmarks import first_release
from experiments.benchmarks.measurements import THREE_SEEDS
from experiments.benchmarks.peak import shares_of_peak
from experiments.tables import print_table

TRAIN = [sys.executable, "-m", "esper.cli.train"]
ENVIRONMENT = MALLOC | os.environ  # the baselines get the workers' allocator too
Row = tuple[str, str, str]  # the case, what was measured, the target


def watched(command: list[str], every: float, on_tick: Callable[[float], None], **options) -> str:
    """Run `command`, passing `on_tick` the PSS in GB of it and its children. Return its output."""
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, stdout=output, **options)
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                on_tick(sum(member.memory_full_info().pss for member in family) / 1e9)
            time.sleep(every)
        if process.returncode:
            sys.exit(f"{command} failed")
        output.seek(0)
        return output.read()


def measure(name: str, memory: bool = False, **arguments: object) -> Any:
    """Run a function of `measurements` in a fresh process, and return its result."""
    module = "experiments.benchmarks.measurements"
    command, sizes = [sys.executable, "-m", module, name, json.dumps(arguments)], []
    if memory:
        result = json.loads(watched(command, 2, sizes.append, env=ENVIRONMENT))
        result["peak_gb"] = max(sizes)
    else:
        result = json.loads(subprocess.check_output(command, env=ENVIRONMENT))
    print(f"  {name} {arguments}: {result}", file=sys.stderr, flush=True)
    return result


def spread(values: list[float], form: str) -> str:
    """Format the median of some values, with their range."""
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratio(pairs: list[tuple[float, float]]) -> str:
    """Format the speed-up in pairs of Esper's throughput and a baseline's."""
    ours, theirs = (median(side) for side in zip(*pairs, strict=True))
    return (
        f"{spread([a / b for a, b in pairs], '.2f')} ×; {ours:,.0f} against {theirs:,.0f} a second"
    )


def release(repeats: int) -> Iterator[Row]:
    """Compare the throughput of rounds that grow three seeds with that of version 0.1.0."""
    with tempfile.TemporaryDirectory() as folder:
        first_release.unpack(Path(folder))
        theirs = partial(first_release.whole_rounds, Path(folder), THREE_SEEDS, ENVIRONMENT)
        ours = partial(measure, "whole_rounds", policy="scripted")
        pairs = [(ours()["rate"], theirs()["rate"]) for _ in range(repeats)]
    yield f"three seeds, whole rounds, against commit {first_release.COMMIT}", ratio(pairs), "2 ×"


def plain(repeats: int) -> Iterator[Row]:
    """Compare an ungrown host's throughput with that of a plain PyTorch loop."""
    cores, fewer = cpu_count(), max(cpu_count() - 1, 1)
    # The baseline gets whichever way of using all the cores suits it best.
    layouts = [(0, cores), (1, fewer), (cores, fewer), (cores, cores)]
    loops = [partial(measure, "baseline", loader_workers=w, threads=t) for w, t in layouts]
    theirs = max(loops, key=lambda loop: loop()["rate"])
    ours = partial(measure, "whole_rounds", sharing=False, rounds=2)
    pairs = [(ours()["rate"], theirs()["rate"]) for _ in range(repeats)]
    yield "ungrown host, whole rounds, against the plain loop", ratio(pairs), "8 ×"


def compiled(repeats: int) -> Iterator[Row]:
    """Compare with `torch.compile`, timing an ungrown and a grown host at once on two cores."""
    with ThreadPoolExecutor(min(cpu_count(), 2)) as threads:
        found = threads.map(lambda grown: measure("against_compile", grown=grown), (False, True))
    for name, seconds in zip(("ungrown host", "three seeds"), found, strict=True):
        lead = f"{seconds['torch'] / seconds['fused']:.2f} ×"
        yield f"{name}, against `torch.compile`", lead, "ahead"


def kernel(repeats: int) -> Iterator[Row]:
    """Measure the share of the core's peak speed that the 3×3 convolution reaches."""
    torch.set_num_threads(1)
    figures = shares_of_peak()
    for layer in ("mid block", "late block"):
        forward, backward = figures["layers"][layer].values()
        found = f"{forward['useful']:.0%} forward, {backward['useful']:.0%} backward; "
        found += f"in products executed, {forward['executed']:.0%} and {backward['executed']:.0%}"
        yield (
            f"3×3 kernel, {layer}, of a peak of {figures['peak_gflops']:.0f} GFLOP/s",
            found,
            "65%",
        )


def accuracy(repeats: int) -> Iterator[Row]:
    """Compare the final accuracy on the fused kernels with that on PyTorch's."""
    fused, plain = (measure("accuracies", kernels=each, hosts=20) for each in ("fused", "torch"))
    found = (
        f"{paired_difference(fused, plain)} points; {fmean(fused):.2f} against {fmean(plain):.2f}"
    )
    yield "final accuracy of 20 hosts, fused less PyTorch", found, "no clear difference"


def count(repeats: int) -> Iterator[Row]:
    """Time each blueprint at equal FLOPs, on both kinds of kernel at once on two cores."""
    kinds = "fused", "torch"
    with ThreadPoolExecutor(min(cpu_count(), 2)) as threads:
        found = list(threads.map(lambda k: measure("at_equal_count", kernels=k, steps=10), kinds))
    for name in list(found[0])[1:]:
        times = (
            f"{each[name] / each['ungrown']:.2f} × {k}"
            for k, each in zip(kinds, found, strict=True)
        )
        yield (
            f"time for the ungrown host's FLOPs, with `{name}` in every slot",
            ", ".join(times),
            "1 ×",
        )


def workers(repeats: int) -> Iterator[Row]:
    """Compare the throughput of two workers with that of one."""
    rate = partial(measure, "whole_rounds", sharing=False, rounds=2)
    pairs = [(rate(workers=2)["rate"], rate(workers=1)["rate"]) for _ in range(repeats)]
    yield "two workers against one", ratio(pairs), "1.7 ×"


def overhead(repeats: int) -> Iterator[Row]:
    """Measure the share of a round that is not spent on training or validating hosts."""
    share = measure("whole_rounds", policy="lstm", workers=1)["other_share"]
    yield "not host training or validation, one worker", f"{share:.1%}", "under 5%"


def scale(repeats: int) -> Iterator[Row]:
    """Compare the time and memory of a round of 80 environments with one of 8."""
    few, many = (
        measure("whole_rounds", memory=True, envs=n, rounds=r) for n, r in ((8, 2), (80, 1))
    )
    found = f"{many['round_seconds'] / few['round_seconds']:.1f} × the time, "
    found += f"{many['peak_gb'] - few['peak_gb']:+.2f} GB"
    yield "`envs=80` against `envs=8`", found, "10.5 ×, under +1 GB"


def help_time(repeats: int) -> Iterator[Row]:
    """Time `esper-train --help`."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run([*TRAIN, "--help"], check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    yield "`esper-train --help`", f"{spread(times, '.2f')} s", "under 1 s"


def main_job(repeats: int) -> Iterator[Row]:
    """Measure the memory, time and gain of the main job: 50 rounds of `preset=cifar10`."""
    yield from fifty_rounds("the main job")


def release_job(repeats: int) -> Iterator[Row]:
    """Time the first `repeats` of the main job's 50 rounds in version 0.1.0."""
    with tempfile.TemporaryDirectory() as folder:
        first_release.unpack(Path(folder))
        seconds = first_release.main_job(Path(folder), repeats)
    found = f"{fmean(seconds):.1f} s, over {repeats} rounds"
    yield f"a round of the main job at commit {first_release.COMMIT}", found, "ours within 1.1 ×"


def memory(repeats: int) -> Iterator[Row]:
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

    job = "preset=cifar10", "rounds=50", "envs=8", *overrides
    watched([*TRAIN, *job, f"hydra.run.dir={run_dir}"], 2, note)
    print(f"  peak GB by round: {peaks}", file=sys.stderr)
    later = [size for number, size in peaks.items() if 10 <= number <= 50]
    found = f"{max(peaks.values()):.2f} GB; from round 10 on, {min(later):.2f} to {max(later):.2f}"
    found += f", or {max(later) / min(later) - 1:.1%}"
    yield f"peak memory (PSS) of all processes in {name}", found, "under 2.5 GB, within 2%"
    gain = fmean(entry["gain"] for entry in history()[-10:])
    minutes = sum(entry["seconds"] for entry in history()) / 60
    yield "gain in its last 10 rounds", f"{gain:+.2f}, after {minutes:.0f} minutes", "+1.0"


USUAL = [release, plain, compiled, kernel, accuracy]
OTHERS = [memory, main_job, release_job, count, workers, overhead, scale, help_time]
CASES = {case.__name__: case for case in (*USUAL, *OTHERS)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=[c.__name__ for c in USUAL])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows = [row for name in options.only for row in CASES[name](options.repeats)]
    print_table(["case", "measured", "target"], rows)
