"""Reads a user's loader as batches of inputs and targets, for one pass or without end."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import nullcontext, suppress
from copy import copy
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import KeyPath
from torch.utils.data import BatchSampler, DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from esper.errors import ConfigError
from esper.kasmina.analysis.batching import Batching
from esper.seeding import Stream, derive
from esper.tasks.batches import send
from esper.tasks.loader_parts import RandomStreams, parts_of
from esper.tasks.placement import moved
from esper.tasks.task import Batch
from esper.tasks.tensor_loaders import gathered_batches, is_tensor_loader


class OutOfBatchesError(ConfigError):
    """Raised when a single-use data loader runs out of batches before training has finished."""


@dataclass(frozen=True)
class Batches:
    """Iterates over a loader's batches as `(inputs, targets)`, on the model's device.

    A batch without any label is skipped, since its mean loss would be NaN.
    """

    loader: Iterable[Any]
    name: str
    device: torch.device
    labelled: Callable[[Tensor], Tensor]  # which targets count
    staying: frozenset[KeyPath] = frozenset()  # the inputs that the model needs on the CPU
    batching: Batching = field(default_factory=Batching)

    def __iter__(self) -> Iterator[Batch]:
        return map(self.moved, self.unmoved())

    def moved(self, batch: Batch) -> Batch:
        """Return a batch on the model's device, but for the inputs that must stay on the CPU."""
        inputs = moved(batch[0], self.device, self.staying)
        return self.batching.marked(inputs), send(batch[1], self.device)

    def unmoved(self, passes_before: int = 0) -> Iterator[Batch]:
        """Yield one epoch of `(inputs, targets)` batches, not yet moved to the model's device."""
        found = usable = False
        source = gathered_batches(self.loader) if is_tensor_loader(self.loader) else self.loader
        for batch in map(self._parts, source):
            found = True
            if self.labelled(batch[1]).any():
                usable = True
                yield batch
        if not found and passes_before:
            raise OutOfBatchesError(
                f"{self.name} ran out after {passes_before} pass(es), and the run needs more "
                "batches. Give one that can start again, such as a DataLoader or a list."
            )
        if not found:
            raise ConfigError(f"{self.name} gives no batch. It must be one that can start again.")
        if not usable:
            raise ConfigError(f"{self.name} has no label: the loss ignores every target.")

    @property
    def batch_size(self) -> int | None:
        """Return the loader's batch size, or None if that cannot be told without starting it."""
        if isinstance(self.loader, Sequence):
            return len(next(self.unmoved())[1])
        samplers = (getattr(self.loader, name, None) for name in ("batch_sampler", "sampler"))
        sizes = (getattr(each, "batch_size", None) for each in (self.loader, *samplers))
        return next(filter(None, sizes), None)

    def count(self, most: int | None) -> int | None:
        """Return the number of batches in one epoch of the loader, or None if it is unknown.

        A loader with no length is counted by one pass, which gives up beyond `most` batches. An
        iterator is never counted, since that might use it up.
        """
        if isinstance(self.loader, _BaseDataLoaderIter):  # it has a length, but only once
            return None
        if isinstance(self.loader, Sized) and not isinstance(self.loader, list | tuple):
            with suppress(TypeError, NotImplementedError):  # as from a dataset that has no length
                return len(self.loader) - _has_lone_leftover(self.loader)
        if any(isinstance(part, Iterator) for part in parts_of(self.loader)):
            return None
        limit = None if most is None or isinstance(self.loader, list | tuple) else most + 1
        counted = sum(1 for _ in islice(_epoch(self, rng_seed=0, number=0), limit))
        return None if counted == limit else counted

    def afresh(self) -> Self:
        """Return these batches with their own copy of the loader, if it has persistent workers.

        Such a loader has one iterator, which every new pass resets. A copy has its own, whose
        workers are seeded when it starts, as ordinary ones are.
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
            f'mapping of the model\'s arguments that has "labels"; got {type(batch).__name__}. '
            "For other batches, such as a detector's, use esper.attach in your own loop."
        )


class BatchStream(Iterator[Batch]):
    """Yields training batches without end, starting the loader again for each epoch.

    An epoch's order and augmentation depend only on `rng_seed` and the epoch's number, so two
    streams over one loader give the same batches, if one is used after the other.
    """

    _rest: Iterator[Batch]  # what is left of the current epoch

    def __init__(self, batches: Batches, rng_seed: int) -> None:
        self._batches, self._rng_seed = batches, rng_seed
        self._start(0)

    @property
    def position(self) -> tuple[int, int]:
        """Return the epoch's number, from 0, and how many of its batches have been given."""
        return self._number, self._given

    def __next__(self) -> Batch:
        while (batch := next(self._rest, None)) is None:
            self._start(self._number + 1)
        self._given += 1
        return self._batches.moved(batch)

    def seek(self, position: Sequence[int]) -> None:
        """Fast-forward a new stream to a saved (epoch, batch) `position`, to resume a run.

        The batches of that epoch are loaded again up to there. So are those of all earlier epochs,
        if the loader may keep state from one epoch to the next.
        """
        number, given = position
        loader = self._batches.loader
        for earlier in range(0 if _is_stateless(loader) else number):
            for _ in _epoch(self._batches, self._rng_seed, earlier):
                pass
        self._start(number)
        self._given = sum(1 for _ in islice(self._rest, given))
        if self._given < given:
            raise ConfigError(
                f"The run stopped after {given} batches of an epoch, and {self._batches.name} "
                f"now has only {self._given}. It must give the same data as before."
            )

    def _start(self, number: int) -> None:
        self._number, self._given = number, 0
        self._rest = _epoch(self._batches, self._rng_seed, number)


def _epoch(batches: Batches, rng_seed: int, number: int) -> Iterator[Batch]:
    """Yield an epoch's batches, except a last one of one example, which batch norm refuses."""
    batches = batches.afresh()  # workers that stayed would never hear of the new epoch
    parts = parts_of(batches.loader)
    streams = RandomStreams(derive(rng_seed, Stream.BATCHES, number), parts, batches.device)
    is_drawn_at_once = type(batches.loader) in (list, tuple) or is_tensor_loader(batches.loader)
    drawing = nullcontext if is_drawn_at_once else streams.in_use
    rest = batches.unmoved(passes_before=number)
    with streams.in_use():
        for part in parts:
            if callable(getattr(part, "set_epoch", None)):
                part.set_epoch(number)
        batch = next(rest, None)
    takes_one = batch is not None and len(batch[1]) == 1
    while batch is not None:
        if len(batch[1]) > 1 or takes_one:
            yield batch
        with drawing():
            batch = next(rest, None)


def _has_lone_leftover(loader: Any) -> bool:
    """Tell whether a loader's last batch has one example, where that can be told from lengths."""
    if not isinstance(loader, DataLoader) or len(loader) < 2:
        return False
    batcher: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if not isinstance(batcher, BatchSampler) or getattr(batcher, "drop_last", True):
        return False
    examples: Any = loader.dataset if _is_streamed(loader) else getattr(batcher, "sampler", ())
    return len(examples) % batcher.batch_size == 1


def _is_streamed(loader: DataLoader[Any]) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def _is_stateless(loader: Iterable[Any]) -> bool:
    """Tell whether a loader keeps no state between epochs, so resuming can skip earlier ones."""
    if not isinstance(loader, DataLoader):
        return isinstance(loader, Sequence)
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    return not _is_streamed(loader) and all(
        each is None or hasattr(each, "set_epoch") or type(each).__module__.startswith("torch.")
        for each in samplers
    )
