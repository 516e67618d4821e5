"""This is the baseline for users' models: the loop that a careful engineer writes without Esper.

It has its channels last and a fused optimizer. Importing it imports nothing of Esper's.
"""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Batch = tuple[Tensor, Tensor] | Mapping[str, Tensor]


@dataclass(frozen=True)
class Workload:
    """Holds a model and the training that every side gives it.

    Attributes:
        train: The batches, in memory, each of which is trained on once.
        validation: The batches that are scored before training, and after each step.
        steps: The number of equal parts that the training is divided into.
    """

    model: nn.Module
    train: list[Batch]
    validation: list[Batch]
    steps: int
    lr: float = 1e-3

    @property
    def batches_per_step(self) -> int:
        """Return the number of training batches between two validations."""
        return len(self.train) // self.steps

    @property
    def examples(self) -> int:
        """Return the number of examples that are trained on."""
        return sum(len(targets_of(batch)) for batch in self.train)

    def optimizer(self, parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
        """Return a fused AdamW."""
        return torch.optim.AdamW(parameters, self.lr, fused=True)

    def new_model(self) -> nn.Module:
        """Return a copy of the model, with its channels last."""
        return deepcopy(self.model).to(memory_format=torch.channels_last)

    def with_channels_last(self) -> Self:
        """Return this workload with the channels of its images last, if its model convolves."""
        if not any(isinstance(each, nn.Conv2d) for each in self.model.modules()):
            return self
        train, validation = (list(map(_channels_last, x)) for x in (self.train, self.validation))
        return replace(self, train=train, validation=validation)

    def with_steps(self, steps: int, batches_per_step: int) -> Self:
        """Return this workload with another length, for which its batches are cut or repeated."""
        train = list(islice(cycle(self.train), steps * batches_per_step))
        return replace(self, train=train, steps=steps)

    def grow(self, **options: object) -> Any:
        """Give the same training to `esper.grow`, and return its result."""
        import esper

        length = {"episode_length": self.steps, "batches_per_step": self.batches_per_step}
        return esper.grow(self.model, self.train, self.validation, quiet=True, **length, **options)

    def __str__(self) -> str:
        return f"{len(self.train)} batches of {len(targets_of(self.train[0]))}"


def targets_of(batch: Batch) -> Tensor:
    """Return a batch's labels."""
    return batch["labels"] if isinstance(batch, Mapping) else batch[1]


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    """Return a model's mean cross-entropy on a batch."""
    if isinstance(batch, Mapping):
        return model(**batch).loss
    inputs, labels = batch
    return F.cross_entropy(model(inputs), labels)


def train(model: nn.Module, work: Workload, controller: Any = None) -> None:
    """Train a model in place, and tell `esper.attach`'s controller of it if there is one."""
    optimizer = work.optimizer(model.parameters())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(work.train))
    validation = partial(validate, model, work)
    if controller:
        validation = partial(controller.after_validation, validation)
    validation()
    for number, batch in enumerate(work.train, 1):
        loss = loss_of(model, batch)
        loss.backward()
        if controller:
            controller.after_batch(loss)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if number % work.batches_per_step == 0:
            validation()


@torch.no_grad()
def validate(model: nn.Module, work: Workload) -> float:
    """Return the mean validation loss, and leave the model in training mode."""
    model.eval()
    losses = [loss_of(model, batch).item() for batch in work.validation]
    model.train()
    return sum(losses) / max(len(losses), 1)


def _channels_last(batch: Batch) -> Batch:
    return batch[0].contiguous(memory_format=torch.channels_last), batch[1]
