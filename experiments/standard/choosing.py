"""Trains the models for choices at each fixed size, and shows where the rule starts among them.

Scores are kept in a file, so the command can be stopped and run again.
"""

from functools import cache, partial
from pathlib import Path
from typing import Any

from esper.kasmina.subnetwork.ladder import Ladder, find_ladder
from experiments.kept import kept
from experiments.standard.entries import CHOOSING, Entry
from experiments.standard.runs import Sizes, built, grown
from experiments.zoo.data import load

VALIDATIONS = 10


@cache
def ladder_of(entry: Entry) -> Ladder:
    return find_ladder(built(entry, 0), load(entry.data).train.inputs[:2], 2)


def fixed_sizes(runs: list[tuple[str, float, int]], folder: Path) -> list[dict[str, Any]]:
    """Return a run's scores for each model's name, multiple of its budget, and rung."""
    jobs = {
        f"{name}, {times:g} × {CHOOSING[name].batches} batches, rung {rung}": partial(
            grown, CHOOSING[name], 0, times, policy=Sizes(rung), episode_length=VALIDATIONS
        )
        for name, times, rung in runs
    }
    return list(kept(folder / "choosing.json", jobs).values())
