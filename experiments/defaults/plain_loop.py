"""Trains with the default optimizer and schedule in a plain loop, which is quicker than `grow`."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.kasmina.calls import prediction_of
from esper.tasks.custom import Pairs
from esper.tasks.default_optimizer import DefaultOptimizer
from esper.tasks.optimizers import Parameters
from esper.tasks.task import Batch
from esper.tolaria.optimizers import clear_gradients, scale_rate
from esper.tolaria.rate_trial import default_schedule


def endless(split: Pairs, batch_size: int, rng_seed: int) -> Iterator[Batch]:
    """Yield full batches for ever, shuffled anew in each epoch."""
    generator = torch.Generator().manual_seed(rng_seed)
    while True:
        for rows in torch.randperm(len(split), generator=generator).split(batch_size):
            if len(rows) == batch_size:
                yield split.inputs[rows], split.targets[rows]


def cross_entropy_of(model: nn.Module, batch: Batch) -> Tensor:
    """Return the model's loss on a batch that has a class for each example or token."""
    inputs, targets = batch
    return F.cross_entropy(prediction_of(model(inputs)).flatten(0, -2), targets.flatten())


def train(
    model: nn.Module,
    choice: DefaultOptimizer,
    loss_of: Callable[[Batch], Tensor],
    batches: Iterator[Batch],
    length: int,
) -> None:
    """Train the model on `length` batches, under the default schedule."""
    named = {name: each for name, each in model.train().named_parameters() if each.requires_grad}
    optimizer = choice(Parameters(named))
    for number, batch in enumerate(islice(batches, length)):
        scale_rate(optimizer, default_schedule((number + 0.5) / length))
        loss_of(batch).backward()
        optimizer.step()
        clear_gradients(optimizer)
