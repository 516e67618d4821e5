"""A model and two data loaders, as a task."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, Literal

import torch
from torch import Tensor, nn

from esper.config import TaskConfig
from esper.errors import ConfigError, users_code
from esper.kasmina.calls import call, map_tensors, prediction_of
from esper.kasmina.grown import bare_host
from esper.kasmina.model import copy_of, seeded
from esper.kasmina.sites import Sites, evaluating, find_sites, topology_of
from esper.leyline.measures import Measure
from esper.tasks.objective import Loss, Objective, infer_objective
from esper.tasks.optimizers import NewOptimizer, new_optimizer
from esper.tasks.task import Batch, Task

RATES = {"cnn": 3e-3, "transformer": 1e-3}  # AdamW's
TRAINED_BELOW = 0.8  # of the loss of a blind guess
FINE_TUNING = 1 / 30  # of the rate, for a host that has been trained


def adamw(rate: float) -> NewOptimizer:
    return partial(new_optimizer, "adamw", rate, 0.9)


@dataclass(frozen=True)
class Batches:
    """A loader's batches as inputs and targets, on the model's device."""

    loader: Iterable[Any]
    name: str
    device: torch.device

    def __iter__(self) -> Iterator[Batch]:
        batch = None
        for batch in self.loader:
            yield map_tensors(lambda each: each.to(self.device), self._parts(batch))
        if batch is None:
            raise ConfigError(f"{self.name} gives no batch. It must be one that can start again.")

    def _parts(self, batch: Any) -> Batch:
        if isinstance(batch, Mapping) and isinstance(batch.get("labels"), Tensor):
            return batch, batch["labels"]  # as Hugging Face's models take them
        if isinstance(batch, tuple | list) and len(batch) > 1 and isinstance(batch[-1], Tensor):
            return (batch[0] if len(batch) == 2 else batch[:-1]), batch[-1]
        raise ConfigError(
            f"A batch of {self.name} must be (inputs, targets), with a tensor of targets, or a "
            f'mapping of the model\'s arguments that has "labels"; got {type(batch).__name__}.'
        )


@dataclass(frozen=True, kw_only=True)
class LoaderTask(Task):
    model: nn.Module
    train: Batches
    validation: Batches
    example: Batch
    found_sites: Sites
    host_optimizer: NewOptimizer
    seed_optimizer: NewOptimizer

    @property
    def sites(self) -> Sites:
        return self.found_sites

    @property
    def optimizers(self) -> tuple[NewOptimizer, NewOptimizer]:
        return self.host_optimizer, self.seed_optimizer

    def build_host(self) -> nn.Module:
        return copy_of(self.model)

    def steps(self, seed: int) -> Iterator[Iterable[Batch]]:
        epochs = (self._epoch(seed + number) for number in count())
        if self.config.batches_per_step is None:
            return epochs
        batches = (batch for epoch in epochs for batch in epoch)
        return (islice(batches, self.config.batches_per_step) for _ in count())

    def scoring(self, split: Literal["step", "validation", "test"]) -> Iterable[Batch]:
        return self.validation

    def _epoch(self, seed: int) -> Iterator[Batch]:
        """Shuffled and augmented from a random stream of its own, whatever the model draws."""
        batches, stream, first_size = iter(self.train), torch.Generator().manual_seed(seed), 0
        while True:
            with seeded(int(torch.randint(2**62, (), generator=stream))):
                batch = next(batches, None)
            if batch is None:
                return
            first_size = first_size or len(batch[1])
            if len(batch[1]) > 1 or first_size == 1:  # a lone leftover would fail in a batch norm
                yield batch


def loader_task(
    model: nn.Module,
    loaders: tuple[Iterable[Any], Iterable[Any]],
    config: TaskConfig,
    slots: Sequence[str] | None,
    loss: Loss | None,
    optimizers: tuple[NewOptimizer | None, NewOptimizer | None],
) -> LoaderTask:
    device = next(model.parameters()).device
    train, validation = map(Batches, loaders, ("train_loader", "val_loader"), [device] * 2)
    if isinstance(validation.loader, Iterator):  # it is needed after every step
        validation = replace(validation, loader=list(validation.loader))
    for_host, for_seeds = optimizers
    model = copy_of(model)  # even a forward pass may change it, as it does a lazy layer
    with seeded(0), evaluating(model), torch.no_grad():
        inputs, targets = example = next(iter(validation))
        advice = 'It gets all of a batch but its last part, or a whole mapping, "labels" included.'
        with users_code("The model fails on a batch of val_loader", advice):
            output = call(model, inputs)
        objective = infer_objective(output, targets, loss)
        trained = not for_host and _is_trained(model, objective, validation)
    sites = find_sites(bare_host(model), inputs, slots)
    topology = topology_of(sites)
    rate = RATES[topology] * (FINE_TUNING if trained else 1)
    summary = f"The model gets AdamW at {rate:.2g}{', since it is already trained' * trained}."
    return LoaderTask(
        config=config,
        objective=objective,
        summary="" if for_host else summary,
        device=device,
        model=model,
        train=train,
        validation=validation,
        example=example,
        found_sites=sites,
        host_optimizer=for_host or adamw(rate),
        seed_optimizer=for_seeds or adamw(RATES[topology]),
    )


def _is_trained(model: nn.Module, objective: Objective, validation: Batches) -> bool:
    """Well ahead of a blind guess. For a loss of another kind, there is none to compare with."""
    if objective.measure is Measure.LOSS:
        return False
    sums, labels = [], []
    for inputs, targets in validation:
        output = call(model, inputs)
        sums.append(objective.tally(output, targets))
        labels.append(targets.flatten())
    loss, _, counted = torch.stack(sums).sum(0).tolist()
    blind = math.log(prediction_of(output).size(-1))
    if objective.measure is Measure.ACCURACY:  # a guess may favour the commonest class by luck
        counts = torch.cat(labels).cpu().unique(return_counts=True)[1]
        blind = float(torch.special.entr(counts / counts.sum()).sum())
    return bool(loss < TRAINED_BELOW * blind * counted)
