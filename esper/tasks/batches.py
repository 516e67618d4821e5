"""Provides endless iterators over shuffled training batches, which several models can share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy, deepcopy
from itertools import chain
from typing import Self, TypeVar

import torch
from torch import Tensor

B = TypeVar("B")
MOST_TO_SHUFFLE = 2**22  # examples; a larger set is sampled with replacement


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device, asynchronously wherever that is safe."""
    return tensor.to(device, non_blocking=device.type not in ("cpu", "mps"))


class SharedBatchIterator(Iterator[Iterator[B]]):
    """Yields shuffled training batches without end, in one group per interval between decisions."""

    def __init__(
        self,
        size: int,
        shape: tuple[int, int],  # batches in a step, and examples in a batch
        gather: Callable[[Tensor, torch.Generator], Iterator[B]],
        rng_seed: int,
    ) -> None:
        self._size, self._shape, self._gather = size, shape, gather
        self._stream = torch.Generator().manual_seed(rng_seed)
        self._unseen = torch.empty(0, dtype=torch.int64)

    def __next__(self) -> Iterator[B]:
        count = self._shape[0] * self._shape[1]
        if self._size > max(MOST_TO_SHUFFLE, count * 100):
            self._unseen = torch.randint(self._size, (count,), generator=self._stream)
        elif epochs := range(len(self._unseen), count, self._size):
            fresh = [torch.randperm(self._size, generator=self._stream) for _ in epochs]
            self._unseen = torch.cat([self._unseen, *fresh])
        index, self._unseen = self._unseen[:count], self._unseen[count:]
        return self._gather(index.view(self._shape), self._stream)

    def __deepcopy__(self, _copies: object) -> Self:
        fork = copy(self)
        fork._stream = deepcopy(self._stream)
        return fork


class OneByOne(Iterator[B]):
    """Flattens a stream of groups of batches into single batches, and tracks its position."""

    def __init__(self, steps: Iterator[Iterable[B]]) -> None:
        self._batches, self._given = chain.from_iterable(steps), 0

    @property
    def position(self) -> tuple[int, int]:
        """Return the epoch, which is always 0 here, and the number of batches given so far."""
        return 0, self._given

    def seek(self, position: Sequence[int]) -> None:
        """Skip batches until as many have been given as the saved `position` records."""
        while self._given < position[1]:
            next(self)

    def __next__(self) -> B:
        self._given += 1
        return next(self._batches)
