"""Picks the part of a user's validation data to score at each step, if all of it costs too much."""

import math
import random
from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import TypeVar

from torch.utils.data import DataLoader, IterableDataset

from esper.leyline.measures import Measure
from esper.seeding import seeded
from esper.tasks.loader_batches import Batches
from esper.tasks.loader_parts import own_generators_reset

T = TypeVar("T")
SHARE = 0.3  # of a step's training examples; scoring that many adds a tenth to its FLOPs
FEWEST_EXAMPLES, FEWEST_TEXTS = 2048, 256
FEWEST_BATCHES = 32  # where they are taken whole, since the data may be sorted by class
LEAST_SAVING = 2  # times the sample, for validation data to be sampled at all


def sample_of(validation: Batches, step_examples: float, measure: Measure) -> Batches | None:
    """Return a fixed random sample that suits steps of `step_examples` training examples.

    It is None if that would save little, or if the loader can only be read from start to end.
    """
    fewest = FEWEST_TEXTS if measure is Measure.PERPLEXITY else FEWEST_EXAMPLES
    loader, wanted = validation.loader, max(math.ceil(SHARE * step_examples), fewest)
    if isinstance(loader, list | tuple):
        examples = sum(len(targets) for _, targets in validation.unmoved())
        batches = _some(loader, wanted / examples, FEWEST_BATCHES)
        return replace(validation, loader=batches) if batches else None
    if not isinstance(loader, DataLoader) or type(loader).__iter__ is not DataLoader.__iter__:
        return None
    if loader.batch_sampler is None or isinstance(loader.dataset, IterableDataset):
        return None
    with seeded(0), own_generators_reset(loader):
        groups = [list(each) for each in loader.batch_sampler]
    rows = [row for each in groups for row in each]
    if measure is Measure.LOSS or not loader.batch_size:  # a batch's examples may belong together
        groups = _some(groups, wanted / len(rows), FEWEST_BATCHES)
    else:
        size = min(loader.batch_size, wanted)
        rows = _some(rows, 0, math.ceil(wanted / size) * size)
        groups = [rows[start : start + size] for start in range(0, len(rows), size)]
    loader = copy(loader)
    vars(loader).update(batch_sampler=groups, _iterator=None)  # `setattr` refuses the first
    return replace(validation, loader=loader) if groups else None


def _some(items: Sequence[T], share: float, fewest: int) -> list[T]:
    """Return in order a random share of the items, or none if that would leave out too few."""
    count = max(math.ceil(share * len(items)), fewest)
    if LEAST_SAVING * count > len(items):
        return []
    return [items[each] for each in sorted(random.Random(0).sample(range(len(items)), count))]
