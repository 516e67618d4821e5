"""A model and two data loaders, as a task."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any, Literal

import torch
from torch import Tensor, nn

from esper.config import TaskConfig
from esper.errors import ConfigError
from esper.kasmina.calls import call, map_tensors, prediction_of
from esper.kasmina.grown import bare_host
from esper.kasmina.model import seeded
from esper.kasmina.sites import Sites, evaluating, find_sites, topology_of
from esper.leyline.measures import Measure
from esper.tasks.objective import Loss, infer_objective
from esper.tasks.optimizers import NewOptimizer, new_optimizer
from esper.tasks.task import Batch, Task

RATES = {"cnn": 3e-3, "transformer": 1e-3}  # AdamW's
TRAINED_BELOW = 0.8  # of the loss of a blind guess
FINE_TUNING = 1 / 30  # of the rate, for a host that has been trained


def default_optimizer(topology: str, share: float = 1.0) -> NewOptimizer:
    return partial(new_optimizer, "adamw", share * RATES[topology], 0.9)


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
        return deepcopy(self.model)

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
    with seeded(0), evaluating(model), torch.no_grad():
        inputs, targets = example = next(iter(validation))
        output = call(model, inputs)
    objective = infer_objective(output, targets, loss)
    sites = find_sites(bare_host(model), inputs, slots)
    trained = objective.measure is not Measure.LOSS and (
        objective.loss(output, targets) < TRAINED_BELOW * math.log(prediction_of(output).size(-1))
    )
    for_host, for_seeds = optimizers
    fine_tunes = trained and not for_host
    return LoaderTask(
        config=config,
        objective=objective,
        summary="The model is already trained, so it gets a low rate." if fine_tunes else "",
        device=device,
        model=model,
        train=train,
        validation=validation,
        example=example,
        found_sites=sites,
        host_optimizer=for_host
        or default_optimizer(topology_of(sites), FINE_TUNING if trained else 1),
        seed_optimizer=for_seeds or default_optimizer(topology_of(sites)),
    )
