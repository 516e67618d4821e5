"""A model and two data loaders, as a task."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import count, islice, tee
from operator import length_hint
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.data import DataLoader

from esper.config import TaskConfig
from esper.errors import users_code
from esper.kasmina.calls import Inputs, call, evaluating
from esper.kasmina.copies import copy_of
from esper.kasmina.grown import bare_host
from esper.kasmina.sites import find_sites
from esper.leyline.measures import Measure
from esper.leyline.slots import Sites
from esper.seeding import draw, seeded
from esper.tasks.fine_tuning import FINE_TUNING, head_and_body, new_head
from esper.tasks.loader_batches import Batches
from esper.tasks.losses import Loss, binary_cross_entropy, mean_squared_error
from esper.tasks.metric import Metric
from esper.tasks.objective import Objective, infer_objective, labelled
from esper.tasks.optimizers import NewOptimizer, new_optimizer
from esper.tasks.task import Batch, Task

TRAINED_BELOW = 0.8  # of the loss of a blind guess


def usual_rate(topology: str) -> float:
    """For AdamW."""
    return 1e-3 if "transformer" in topology else 3e-3


def adamw(rate: float) -> NewOptimizer:
    return partial(new_optimizer, "adamw", rate, 0.9)


class _Steps(Iterator[Iterable[Batch]]):
    """A loader cannot be copied, so a copy of this keeps the batches that either has yet to see."""

    def __init__(self, steps: Iterator[Iterable[Batch]]) -> None:
        self._steps = steps

    def __next__(self) -> Iterable[Batch]:
        return next(self._steps)

    def __deepcopy__(self, _copies: object) -> "_Steps":
        self._steps, other = tee(map(list, self._steps))
        return _Steps(other)


@dataclass(frozen=True, kw_only=True)
class LoaderTask(Task):
    """It serves one episode, whose host is `model` itself."""

    model: nn.Module
    train: Batches
    validation: Batches
    example: Batch
    found_sites: Sites
    users_optimizers: tuple[NewOptimizer | None, NewOptimizer | None]  # the host's, the seeds'

    @property
    def sites(self) -> Sites:
        return self.found_sites

    @property
    def example_inputs(self) -> Inputs:
        return self.example[0]

    @property
    def batches_per_step(self) -> int:
        return self.config.batches_per_step or length_hint(self.train.loader)

    @property
    def examples_per_step(self) -> int:
        return self.batches_per_step * (self.train.batch_size or len(self.example[1]))

    def build_host(self) -> nn.Module:
        return self.model

    def host_optimizer(self, initial_loss: float) -> NewOptimizer:
        return self.users_optimizers[0] or self._usual_optimizer(initial_loss)[0]

    def seed_optimizer(self) -> NewOptimizer:
        return self.users_optimizers[1] or adamw(usual_rate(self.topology))

    def describe(self, initial_loss: float) -> str:
        loss = self.objective.own_loss
        is_chosen = loss in (mean_squared_error, binary_cross_entropy)
        said = [f"The loss is the {loss.__name__.replace('_', ' ')}."] if loss and is_chosen else []
        if not self.users_optimizers[0]:
            said.append(f"The model gets AdamW at {self._usual_optimizer(initial_loss)[1]}.")
        return " ".join(said)

    def steps(self, rng_seed: int) -> Iterator[Iterable[Batch]]:
        epochs = (self._epoch(rng_seed + number) for number in count())
        if self.config.batches_per_step is None:
            return _Steps(epochs)
        batches = (batch for epoch in epochs for batch in epoch)
        return _Steps(islice(batches, self.config.batches_per_step) for _ in count())

    def scoring(self, split: Literal["step", "validation", "test"]) -> Iterable[Batch]:
        return self.validation

    def _epoch(self, rng_seed: int) -> Iterator[Batch]:
        """Shuffled and augmented from a random stream of its own, whatever the model draws."""
        batches, stream, first_size = (
            iter(self.train.afresh()),
            torch.Generator().manual_seed(rng_seed),
            0,
        )
        while True:
            with seeded(draw(stream)):
                batch = next(batches, None)
            if batch is None:
                return
            first_size = first_size or len(batch[1])
            if len(batch[1]) > 1 or first_size == 1:  # a lone leftover would fail in a batch norm
                yield batch

    def _usual_optimizer(self, initial_loss: float) -> tuple[NewOptimizer, str]:
        """And its rates, in words."""
        rate, low = usual_rate(self.topology), usual_rate(self.topology) * FINE_TUNING
        if initial_loss / self.objective.unit < TRAINED_BELOW * self._blind_loss:
            return adamw(low), f"{low:.2g}, since it is already trained"
        if self._new_head:
            words = (
                f"{rate:.2g} for its head, and at {low:.2g} for its trained body where not frozen"
            )
            return partial(head_and_body, self._new_head, rate), words
        return adamw(rate), f"{rate:.2g}"

    @cached_property
    def _new_head(self) -> frozenset[str]:
        return new_head(bare_host(self.model), self.example_inputs)

    @cached_property
    def _blind_loss(self) -> float:
        """That of a guess. For a loss of another kind, there is none to compare with."""
        if self.objective.measure is Measure.LOSS:
            return -math.inf
        if self.objective.measure is Measure.PERPLEXITY:
            return math.log(self.objective.classes)
        with seeded(0):  # a guess may favour the commonest class by luck
            labels = torch.cat([targets.flatten() for _, targets in self.validation])
        counts = labels[self.objective.labelled(labels)].cpu().unique(return_counts=True)[1]
        return float(torch.special.entr(counts / counts.sum()).sum())


def loader_task(
    model: nn.Module,
    loaders: tuple[Iterable[Any], Iterable[Any]],
    config: TaskConfig,
    slots: Sequence[str] | None,
    loss: Loss | None,
    optimizers: tuple[NewOptimizer | None, NewOptimizer | None],
    metric: Metric | None = None,
) -> LoaderTask:
    """On a copy of `model`, since even a forward pass may change it, as it does a lazy layer."""
    model, (train_loader, val_loader) = copy_of(model), loaders
    if val_loader is train_loader and not isinstance(val_loader, DataLoader | Sequence):
        with seeded(0):  # a pass for validation might reset the one for training
            val_loader = list(val_loader)
    validation, example, objective = scoring_on(model, val_loader, loss, metric)
    return LoaderTask(
        config=config,
        objective=objective,
        device=validation.device,
        model=model,
        train=replace(validation, loader=train_loader, name="train_loader"),
        validation=validation,
        example=example,
        found_sites=find_sites(bare_host(model), example[0], slots),
        users_optimizers=optimizers,
    )


@seeded(0)
def scoring_on(
    model: nn.Module, val_loader: Iterable[Any], loss: Loss | None, metric: Metric | None
) -> tuple[Batches, Batch, Objective]:
    """The validation batches, the first of them, and the objective that fits the model to it."""
    if isinstance(val_loader, Iterator):  # it is needed more than once
        val_loader = list(val_loader)
    device = next(model.parameters()).device
    batches = Batches(val_loader, "val_loader", device, partial(labelled, loss=loss)).afresh()
    with evaluating(model), torch.no_grad():
        example = next(iter(batches))
        advice = 'It gets all of a batch but its last part, or a whole mapping, "labels" included.'
        with users_code("The model fails on a batch of val_loader", advice):
            output = call(model, example[0])
        objective = infer_objective(model, example, output, loss, (each for _, each in batches))
    return replace(batches, labelled=objective.labelled), example, replace(objective, metric=metric)
