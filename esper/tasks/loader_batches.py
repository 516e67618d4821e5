"""A user's loader, as batches of inputs and targets."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from esper.errors import ConfigError
from esper.kasmina.calls import map_tensors
from esper.tasks.batches import send
from esper.tasks.task import Batch


@dataclass(frozen=True)
class Batches:
    """On the model's device. A batch without a single label is left out: its mean loss is NaN."""

    loader: Iterable[Any]
    name: str
    device: torch.device
    labelled: Callable[[Tensor], Tensor]  # which targets count

    def __iter__(self) -> Iterator[Batch]:
        found = usable = False
        for batch in map(self._parts, self.loader):
            found = True
            if self.labelled(batch[1]).any():
                usable = True
                yield map_tensors(lambda each: send(each, self.device), batch)
        if not found:
            raise ConfigError(f"{self.name} gives no batch. It must be one that can start again.")
        if not usable:
            raise ConfigError(f"{self.name} has no label: the loss ignores every target.")

    @property
    def batch_size(self) -> int | None:
        """If that can be told without starting the loader."""
        if isinstance(self.loader, Sequence):
            return len(next(iter(self))[1])
        samplers = (getattr(self.loader, name, None) for name in ("batch_sampler", "sampler"))
        sizes = (getattr(each, "batch_size", None) for each in (self.loader, *samplers))
        return next(filter(None, sizes), None)

    def afresh(self) -> Self:
        """With persistent workers, a loader has one iterator, which every new pass resets.

        A copy has its own, whose workers are seeded when it starts, as ordinary ones are.
        """
        if not (isinstance(self.loader, DataLoader) and self.loader.persistent_workers):
            return self
        loader = copy(self.loader)
        loader._iterator = None
        return replace(self, loader=loader)

    def _parts(self, batch: Any) -> Batch:
        if isinstance(batch, Mapping) and isinstance(batch.get("labels"), Tensor):
            return batch, batch["labels"]  # as Hugging Face's models take them
        if isinstance(batch, tuple | list) and len(batch) > 1 and isinstance(batch[-1], Tensor):
            return (batch[0] if len(batch) == 2 else batch[:-1]), batch[-1]
        raise ConfigError(
            f"A batch of {self.name} must be (inputs, targets), with a tensor of targets, or a "
            f'mapping of the model\'s arguments that has "labels"; got {type(batch).__name__}.'
        )
