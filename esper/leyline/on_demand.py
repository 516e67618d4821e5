"""This module has a sequence whose items are computed only when they are first read."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")


class OnDemand(Sequence[T]):
    """This sequence takes items from an iterator as far as it is read, and keeps them.

    Its length, a negative index and a slice take them all.
    """

    def __init__(self, items: Iterator[T]) -> None:
        self._taken: list[T] = []
        self._rest = items

    def __getitem__(self, index: Any) -> Any:
        is_ahead = isinstance(index, int) and index >= 0
        self._taken += islice(
            self._rest, max(index + 1 - len(self._taken), 0) if is_ahead else None
        )
        return self._taken[index]

    def __len__(self) -> int:
        return len(self[:])
