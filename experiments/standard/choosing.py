"""Trains the models for choices at each fixed size, and shows where the rule starts among them."""

import math
from functools import cache, partial
from itertools import product
from pathlib import Path

from esper.kasmina.subnetwork.ladder import Ladder, find_ladder
from esper.tamiyo.sizing import starting_rung
from esper.tolaria.small_start import WholeBudget, rungs_of
from experiments.kept import kept
from experiments.standard.entries import CHOOSING, Entry
from experiments.standard.runs import Sizes, built, flops_of, grown
from experiments.tables import print_table
from experiments.zoo.data import load

VALIDATIONS, RUNGS = 10, 6
# On the longer budget, only the rungs around the best are tried.
LONGER = {
    "resnet20/cifar10": (2, 3, 4),
    "plain_cnn/cifar10": (2, 3, 4),
    "encoder/cifar10": (2, 3),
    "opt/tinystories": (2, 3),
    "mlp/satellite": (0, 2),
    "deep_mlp/cifar10": (0, 1, 2),
    "mlp/spoken_digits": (0, 1, 2),
    "deep_mlp/letter": (0, 1, 2),
}
ONLY_LONGER = "deep_mlp/cifar10", "mlp/spoken_digits", "deep_mlp/letter"


@cache
def ladder_of(entry: Entry) -> Ladder:
    return find_ladder(built(entry, 0), load(entry.data).train.inputs[:2])


def chosen_rung(entry: Entry, times: float) -> int:
    """Return the rung at which the rule starts a model, on a multiple of its budget."""
    model, train, size = built(entry, 0), load(entry.data).train, entry.batch_size
    flops = flops_of(model, entry).training * size
    allowed = WholeBudget(times * entry.batches, math.inf, size, flops, len(train) / size)
    return starting_rung(rungs_of(ladder_of(entry), allowed, model, train.inputs[:2]))


def main(out: Path) -> None:
    rows = []
    for times, name in product((0.5, 3), CHOOSING):
        entry = CHOOSING[name]
        every = () if name in ONLY_LONGER else range(min(len(ladder_of(entry)), RUNGS))
        rungs = every if times < 1 else LONGER.get(name, ())
        jobs = {
            f"{name}, {times:g} × {entry.batches} batches, rung {rung}": partial(
                grown, entry, 0, times, policy=Sizes(rung), episode_length=VALIDATIONS
            )
            for rung in rungs
        }
        runs = dict(zip(rungs, kept(out / "choosing.json", jobs).values(), strict=True))
        cells = [f"{runs[n]['choosing']:.1f}" if n in runs else "" for n in range(RUNGS)]
        if runs:
            rows.append(
                [name, f"{times * entry.batches:g}", *cells, str(chosen_rung(entry, times))]
            )
    print_table(["model", "batches", "whole", *map(str, range(1, RUNGS)), "the rule's rung"], rows)
