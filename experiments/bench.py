"""The benchmark: `make bench`. It needs CIFAR-10 and a machine that is doing nothing else."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean, median

import psutil
import torch

from esper.simic.hardware import usable_cores
from esper.simic.workers.base import MALLOC

TRAIN = [sys.executable, "-m", "esper.cli.train"]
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


def measure(name: str, memory: bool = False, **arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", "experiments.measurements", name, json.dumps(arguments)]
    # The baseline gets the workers' allocator too.
    environment, sizes = MALLOC | os.environ, []
    if memory:
        output = watched(command, 2, sizes.append, env=environment)
    else:
        output = subprocess.check_output(command, env=environment, text=True)
    result = json.loads(output) | ({"peak_gb": max(sizes)} if memory else {})
    print(f"  {name} {arguments}: {result}", file=sys.stderr, flush=True)
    return result


def spread(values: list[float], form: str) -> str:
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def ratio(pairs: list[tuple[float, float]]) -> str:
    ours, theirs = (median(side) for side in zip(*pairs, strict=True))
    return (
        f"{spread([a / b for a, b in pairs], '.2f')} ×; {ours:,.0f} against {theirs:,.0f} a second"
    )


def speed(repeats: int) -> Iterator[Row]:
    cores = usable_cores()
    # The baseline gets whichever way of using all the cores suits it best.
    layouts = [(0, cores), (1, max(cores - 1, 1)), (cores, max(cores - 1, 1)), (cores, cores)]
    layouts = [{"loader_workers": workers, "threads": threads} for workers, threads in layouts]
    best = {
        grown: max(layouts, key=lambda layout: measure("baseline", grown=grown, **layout)["rate"])
        for grown in (False, True)
    }
    ungrown, grown, scaling = [], [], []
    for _ in range(repeats):
        plain = measure("baseline", grown=False, **best[False])["rate"]
        two = measure("whole_rounds", sharing=False, rounds=2, workers=2)["rate"]
        scaling.append((two, measure("whole_rounds", sharing=False, workers=1)["rate"]))
        ungrown.append(
            (two if cores == 2 else measure("whole_rounds", sharing=False, rounds=2)["rate"], plain)
        )
        plain = measure("baseline", grown=True, **best[True])["rate"]
        grown.append((measure("live_seeds")["rate"], plain))
    yield "ungrown host, whole rounds", ratio(ungrown), "4 ×"
    yield "three live seeds, with ablations", ratio(grown), "3 ×"
    yield "two workers against one", ratio(scaling), "1.7 ×"


def overhead(repeats: int) -> Iterator[Row]:
    share = measure("whole_rounds", policy="lstm", workers=1)["other_share"]
    yield "not host training or validation, one worker", f"{share:.1%}", "under 5%"


def scale(repeats: int) -> Iterator[Row]:
    few, many = (
        measure("whole_rounds", memory=True, envs=n, rounds=r) for n, r in ((8, 2), (80, 1))
    )
    found = f"{many['round_seconds'] / few['round_seconds']:.1f} × the time, "
    found += f"{many['peak_gb'] - few['peak_gb']:+.2f} GB"
    yield "`envs=80` against `envs=8`", found, "10.5 ×, under +1 GB"


def help_time(repeats: int) -> Iterator[Row]:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        subprocess.run([*TRAIN, "--help"], check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    yield "`esper-train --help`", f"{spread(times, '.2f')} s", "under 1 s"


def main_job(repeats: int) -> Iterator[Row]:
    """The 50-round run. Its folder stays, under outputs/."""
    run_dir, peaks = Path(f"outputs/bench-{time.strftime('%Y-%m-%d_%H-%M-%S')}"), {}

    def history() -> list[dict[str, float]]:
        path = run_dir / "result.json"
        return json.loads(path.read_text())["history"] if path.exists() else []

    def note(size: float) -> None:
        number = len(history()) + 1
        peaks[number] = max(peaks.get(number, 0), size)

    watched([*TRAIN, "preset=cifar10", "rounds=50", "envs=8", f"hydra.run.dir={run_dir}"], 5, note)
    early, late = (max(peaks.get(n, 0) for n in range(first, first + 5)) for first in (5, 46))
    found = f"{max(peaks.values()):.2f} GB; {early:.2f} in rounds 5-9, {late:.2f} in 46-50"
    yield "peak memory (PSS) of the 50-round run", found, "under 2.5 GB, flat"
    gain = fmean(entry["gain"] for entry in history()[-10:])
    minutes = sum(entry["seconds"] for entry in history()) / 60
    yield "gain in its last 10 rounds", f"{gain:+.2f}, after {minutes:.0f} minutes", "+2.0"


def gpu(repeats: int) -> Iterator[Row]:
    for envs in (1, 2, 4, 8, 16, 32) if torch.cuda.is_available() else ():
        on, off = (measure("gpu_steps", envs=envs, streams=streams) for streams in (True, False))
        found = (
            f"median {on['median']:.3f} s; p95 {on['p95']:.3f} s ({off['p95']:.3f} on one stream)"
        )
        yield f"a step of {envs} environments on the GPU", found, ""


CASES = {case.__name__: case for case in (speed, overhead, scale, help_time, gpu, main_job)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rows = [row for name in options.only for row in CASES[name](options.repeats)]
    for row in [("case", "measured", "target"), ("---",) * 3, *rows]:
        print(f"| {' | '.join(row)} |")
