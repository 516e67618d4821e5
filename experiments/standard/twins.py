"""This module tunes each standard model's learning rate, and trains it whole."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from experiments.kept import kept
from experiments.standard.entries import Entry
from experiments.standard.runs import twin

RATE_STEP = 3.0
Run = Mapping[str, float]


def twin_runs(
    name: str, entry: Entry, folder: Path, times: float, seeds: int, power: int
) -> list[Run]:
    """Return a run for each random seed, at `RATE_STEP ** power` times the first learning rate."""
    jobs = {
        f"{times:g} × {entry.batches} batches, rate step {power}, seed {rng_seed}": partial(
            twin, entry, rng_seed, times, RATE_STEP**power
        )
        for rng_seed in range(seeds)
    }
    return list(kept(folder / f"twin_{name.replace('/', '_')}.json", jobs).values())


def tuned_power(name: str, entry: Entry, folder: Path) -> int:
    """Return the learning rate that beats both of its neighbours, as a power of `RATE_STEP`."""

    def score(power: int) -> float:
        return twin_runs(name, entry, folder, 1, 1, power)[0]["choosing"]

    best = 0
    for direction in 1, -1:
        while score(best + direction) > score(best):
            best += direction
    return best
