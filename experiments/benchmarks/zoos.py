"""This module has the benchmark's cases that time the default `grow` on the models of both zoos.

The twin is the same call with `policy="never"`. By default both get a share of the model's own
budget, and of its validation data. Set-up does not shrink with that share, and so counts for more.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from torch import nn

import esper
from esper.config import GrowConfig
from experiments.benchmarks.sides import warm_up
from experiments.benchmarks.timing import Options, Row, cost, in_turn, seconds_of
from experiments.standard import runs
from experiments.standard.entries import CONVERGING, STANDARD
from experiments.zoo import growing
from experiments.zoo.data import Data, load
from experiments.zoo.entries import FRESH, ZOO

ZOO_SHARE, STANDARD_SHARE = 0.3, 0.15


class Budget(NamedTuple):
    """Holds a model's own length of training, and the share of it that is timed."""

    batches: int
    batch_size: int
    steps: int
    share: float


def zoo(options: Options) -> Iterator[Row]:
    """Time the small models on which policies are judged."""
    entries, share = ZOO | FRESH, options.share or ZOO_SHARE
    for name in options.chosen(entries):
        entry = entries[name]
        data, batches = load(entry.data), growing.STEPS * entry.batches_per_step
        budget = Budget(batches, data.batch_size, growing.STEPS, share)
        yield _against_twin(name, growing.built(entry), data, budget, options.repeats)


def standard(options: Options) -> Iterator[Row]:
    """Time the standard models on which starting small is judged."""
    entries, share = STANDARD | CONVERGING, options.share or STANDARD_SHARE
    for name in options.chosen(entries):
        entry = entries[name]
        budget = Budget(entry.batches, entry.batch_size, GrowConfig.episode_length, share)
        yield _against_twin(name, runs.built(entry, 0), load(entry.data), budget, options.repeats)


def _against_twin(name: str, model: nn.Module, data: Data, budget: Budget, repeats: int) -> Row:
    loader, batches = data.train_loader(budget.batch_size), round(budget.share * budget.batches)
    held = data.validation[: max(round(budget.share * len(data.validation)), 2)]
    length = {"epochs": batches / len(loader), "episode_length": min(budget.steps, batches)}
    loaders = loader, [(held.inputs, held.targets)]
    grow = partial(seconds_of, esper.grow, model, *loaders, quiet=True, **length)
    warm_up()
    pairs = in_turn(repeats, grow, partial(grow, policy="never"))
    case = f"default `grow` against its twin: {name}, {batches} of {budget.batches} batches"
    return cost(case, pairs, 1.3)
