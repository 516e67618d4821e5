"""This module cuts a split's memory-mapped tokens into consecutive windows."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from esper.tasks.text.corpus import TOKEN

SENT_WHOLE = 64 << 20  # bytes; a worker maps a larger file itself


class Tokens:
    """This holds a split's token ids, memory-mapped so that worker processes can share them."""

    def __init__(self, source: Path | NDArray[Any]) -> None:
        self._source = source
        self.ids = np.memmap(source, TOKEN, "r") if isinstance(source, Path) else source

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (self._source if self.ids.nbytes > SENT_WHOLE else np.array(self.ids),)


@dataclass(frozen=True)
class Windows:
    """This is a data set of fixed-length token sequences (windows), cut from one token array."""

    tokens: Tokens
    context: int
    starts: range

    @classmethod
    def over(cls, tokens: Tokens, context: int, most: int | None = None) -> "Windows":
        """Cut tokens into all the windows that fit, or into `most` evenly spaced ones."""
        every = cls(tokens, context, range(0, len(tokens.ids) - context, context))
        return every.spread(most or len(every))

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: slice) -> "Windows":
        return replace(self, starts=self.starts[index])

    def spread(self, most: int) -> "Windows":
        """Return an evenly spaced subset of at most `most` of the token sequences."""
        return self[:: max(1, len(self) // most)][:most]

    def to(self, device: torch.device) -> "Windows":
        """Return the windows unchanged, since only one batch at a time goes to the device."""
        return self  # a batch at a time goes to the device

    def gather(self, index: Tensor, offsets: Tensor | int = 0) -> Tensor:
        """Return the token sequences at `index`, each with one extra token as the last target."""
        ids = self.tokens.ids
        starts = self.starts.start + index * self.starts.step + offsets
        places = starts.clamp(max=len(ids) - self.context - 1)[..., None]
        return torch.from_numpy(ids[(places + torch.arange(self.context + 1)).numpy()].astype(int))
