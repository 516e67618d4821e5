"""Holds back half of a user's validation data, so that the final evaluation uses unseen data."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from esper.errors import ConfigError
from esper.kasmina.analysis.survey import probe
from esper.kasmina.calls import longest_example, map_tensors, prediction_of
from esper.seeding import seeded
from esper.tasks.loader_batches import Batches
from esper.tasks.task import Batch

FEWEST_TO_CUT = 4  # examples in a batch; a model may squeeze a batch of one away


@seeded(0)
def halves(validation: Batches, model: nn.Module) -> tuple[Batches, Batches]:
    """Split validation data in two: one half to guide training, the other for final evaluation.

    They are read once and kept in memory, since a loader that shuffles would mix them again. Each
    batch is cut at random where that is safe, and otherwise whole batches go to the two in turn.
    """
    batches: list[Batch] = [map_tensors(Tensor.clone, each) for each in validation.unmoved()]
    # A model may count on one sequence in each batch that fills the padded length.
    are_padded = len(batches) > 1 and any(longest_example(x) is not None for x, _ in batches)
    can_cut = not are_padded and _can_be_cut(validation.moved(batches[0]), model)
    sides: tuple[list[Batch], list[Batch]] = [], []
    for batch in batches:
        size = len(batch[1])
        if can_cut and size >= FEWEST_TO_CUT:
            for side, rows in zip(sides, torch.randperm(size).chunk(2), strict=True):
                side.append(_rows_of(batch, rows))
        else:
            min(sides, key=len).append(batch)
    if not all(any(validation.labelled(targets).any() for _, targets in side) for side in sides):
        raise ConfigError(
            "The verdict needs data that no decision saw, and val_loader cannot be cut in two. "
            "Give a test_loader, or a val_loader with more batches."
        )
    return replace(validation, loader=sides[0]), replace(validation, loader=sides[1])


def _rows_of(batch: Batch, rows: Tensor) -> Batch:
    """Return the sub-batch of the examples at `rows`, kept in their original order."""
    size, rows = len(batch[1]), rows.sort().values
    part: Batch = map_tensors(lambda x: x[rows] if x.shape[:1] == (size,) else x, batch)
    return part


def _can_be_cut(batch: Batch, model: nn.Module) -> bool:
    """Tell whether the model gives the same outputs for half a batch as for the whole one."""
    rows = torch.arange(len(batch[1]) // 2, len(batch[1]))
    with suppress(Exception):  # the user's model, on a batch that may make no sense
        whole, part = (prediction_of(probe(model, x)) for x, _ in (batch, _rows_of(batch, rows)))
        expected = whole[rows].float()
        return expected.shape == part.shape and torch.allclose(
            part.float(), expected, atol=0.02 * float(expected.std()) + 1e-6
        )
    return False
