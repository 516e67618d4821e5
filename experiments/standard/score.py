"""Scores `grow`'s defaults on the standard models, against their tuned twins and other sizes."""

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


def print_standard(seeds: int, folder: Path) -> None:
    rows, by_flops, by_time, gaps, shares = [], [], [], [], []
    for name, entry in STANDARD.items():
        own, power = grown_runs(name, entry, folder, seeds), tuned_power(name, entry, folder)
        twins = [twin_runs(name, entry, folder, times, seeds, power) for times in (1, LONGER)]
        score, curve = mean_of(own, "test"), [mean_of(each, "test") for each in twins]
        # Beyond the longer twin's score, this stays at its compute, and so is a lower bound.
        needed, seconds = (
            float(np.exp(np.interp(score, curve, np.log(ends))))
            for ends in ([1, LONGER], [mean_of(each, "seconds") for each in twins])
        )
        bound = "≥ " * (score >= curve[1]) + "≤ " * (score <= curve[0])
        rung, fixed = best_fixed_size(name, entry, folder)
        by_flops.append(needed)
        by_time.append(seconds / mean_of(own, "seconds"))
        gaps.append(own[0]["test"] - fixed["test"])
        shares.append(mean_of(own, "inference"))
        rows.append(
            [
                *(name, *(f"{each:.1f}" for each in (*curve, score))),
                *(f"{bound}{each[-1]:.1f}×" for each in (by_flops, by_time)),
                f"{mean_of(own, 'seconds') / mean_of(twins[0], 'seconds'):.1f}×",
                *(f"{own[0]['rungs'][0]}, {rung}", f"{gaps[-1]:+.1f}", f"{shares[-1]:.1%}"),
            ]
        )
    means = (f"≥ {geometric_mean(each):.1f}×" for each in (by_flops, by_time))
    rows.append(["mean", "", "", "", *means, "", "", f"{fmean(gaps):+.1f}", f"{fmean(shares):.1%}"])
    columns = "twin", f"twin, {LONGER}× the FLOPs", "grown", "FLOPs to match", "time to match"
    sizes = "rung: chosen, best", "against the best", "inference FLOPs"
    print_table(["model", *columns, "time for the same FLOPs", *sizes], rows)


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
