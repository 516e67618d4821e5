"""Scores `grow`'s defaults on the standard models, against their tuned twins and other sizes."""

import math
from functools import partial
from pathlib import Path
from statistics import fmean, geometric_mean
from typing import Any

import numpy as np

from experiments.kept import kept
from experiments.standard.choosing import ladder_of
from experiments.standard.entries import CONVERGING, STANDARD, Entry
from experiments.standard.runs import Sizes, grown
from experiments.standard.twins import tuned_power, twin_runs
from experiments.tables import print_table

LONGER = 3  # times the budget, for the twin's longer runs
Run = dict[str, Any]


def grown_runs(name: str, entry: Entry, folder: Path, seeds: int) -> list[Run]:
    jobs = {f"{entry.batches} batches, seed {n}": partial(grown, entry, n) for n in range(seeds)}
    return list(kept(_path(name, folder), jobs).values())


def best_fixed_size(name: str, entry: Entry, folder: Path) -> tuple[int, Run]:
    """Return the rung that beats its neighbours on the test split, in hindsight, and its run."""
    (own,) = grown_runs(name, entry, folder, 1)

    def run_at(rung: int) -> Run:
        if own["rungs"] == [rung, rung] and rung:  # the rule's own run kept that size throughout
            return own
        job = partial(grown, entry, 0, policy=Sizes(rung))
        key = f"{entry.batches} batches, rung {rung}, seed 0"
        return kept(_path(name, folder), {key: job})[key]

    best, rungs = own["rungs"][0], range(len(ladder_of(entry)))
    for step in 1, -1:
        while best + step in rungs and run_at(best + step)["test"] > run_at(best)["test"]:
            best += step
    return best, run_at(best)


def _path(name: str, folder: Path) -> Path:
    return folder / f"grown_{name.replace('/', '_')}.json"


def mean_of(runs: list[Any], key: str) -> float:
    return fmean(run[key] for run in runs)


def matching_twin(
    name: str, entry: Entry, folder: Path, seeds: int, score: float
) -> tuple[dict[float, list[Run]], float, float]:
    """Return the twin's runs by multiple of the budget, and the multiple and seconds to `score`.

    Those two are read between runs, on a logarithmic scale. For a score above the longest run's
    they are that run's, and so lower bounds.
    """
    power = tuned_power(name, entry, folder)
    runs: dict[float, list[Run]] = {}

    def score_at(times: float) -> float:
        runs[times] = twin_runs(name, entry, folder, times, seeds, power)
        return mean_of(runs[times], "test")

    low = 1.0
    while score_at(low) > score:
        low /= LONGER
    ends = low, low * LONGER
    curve = list(map(score_at, ends))
    seconds = [mean_of(runs[each], "seconds") for each in ends]
    times, time = (float(np.exp(np.interp(score, curve, np.log(each)))) for each in (ends, seconds))
    return runs, times, time


def print_standard(seeds: int, folder: Path) -> None:
    scores, sizes, by_flops, by_time, gaps, shares = [], [], [], [], [], []
    for name, entry in STANDARD.items():
        own = grown_runs(name, entry, folder, seeds)
        score, took = mean_of(own, "test"), mean_of(own, "seconds")
        twins, times, seconds = matching_twin(name, entry, folder, seeds, score)
        by_flops.append(times)
        by_time.append(seconds / took)
        bound = "≥ " if math.isclose(times, LONGER) else ""
        twin = [f"{mean_of(twins[n], 'test'):.1f}" if n in twins else "" for n in (1, LONGER)]
        needed = (f"{bound}{each[-1]:.2f}×" for each in (by_flops, by_time))
        slowdown = took / mean_of(twins[1], "seconds")
        scores.append([name, *twin, f"{score:.1f}", *needed, f"{slowdown:.1f}×"])

        rung, fixed = best_fixed_size(name, entry, folder)
        gaps.append(own[0]["test"] - fixed["test"])
        shares.append(mean_of(own, "inference"))
        woke = sum(first != last for first, last in (each["rungs"] for each in own))
        chosen = str(own[0]["rungs"][0]), str(rung), f"{gaps[-1]:+.1f}"
        sizes.append([name, *chosen, f"{woke} of {seeds}", f"{shares[-1]:.1%}"])

    means = (f"≥ {geometric_mean(each):.2f}×" for each in (by_flops, by_time))
    scores.append(["geometric mean", "", "", "", *means, ""])
    columns = "twin", f"twin, {LONGER}× the FLOPs", "grown", "FLOPs to match", "time to match"
    print_table(["model", *columns, "grown's time for the same FLOPs"], scores)
    sizes.append(["mean", "", "", f"{fmean(gaps):+.1f}", "", f"{fmean(shares):.1%}"])
    columns = "starting rung", "best rung", "against the best", "runs that woke"
    print_table(["model", *columns, "compact's inference FLOPs"], sizes)


def print_converging(seeds: int, folder: Path) -> None:
    rows = []
    for name, entry in CONVERGING.items():
        own = grown_runs(name, entry, folder, seeds)
        twins = twin_runs(name, entry, folder, 1, seeds, tuned_power(name, entry, folder))
        score, twin = mean_of(own, "test"), mean_of(twins, "test")
        rows.append([name, f"{twin:.1f}", f"{score - twin:+.1f}", str(own[0]["rungs"][0])])
    print_table(["model", "twin", "grown", "rung"], rows)


def main(out: Path, seeds: int = 3) -> None:
    print_standard(seeds, out)
    print_converging(seeds, out)
