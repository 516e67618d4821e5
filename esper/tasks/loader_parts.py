"""Finds the samplers, datasets and random generators inside a user's loader."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.random.mtrand import get_bit_generator, set_bit_generator

from esper.seeding import derive

# The attributes in which loaders, samplers and datasets keep what they wrap.
WRAPPED = (
    *("loader", "dataloader", "data_loader", "base_dataloader"),
    *("batch_sampler", "sampler", "base_sampler", "samplers"),
    *("dataset", "datasets", "data_source"),
)


def parts_of(loader: object) -> list[Any]:
    """Return a loader and all the loaders, samplers and datasets in it, each once."""
    parts = {id(loader): loader}
    waiting = [loader]
    while waiting:
        outer = waiting.pop()
        for name in WRAPPED:
            inner = getattr(outer, name, None)
            several = name in ("samplers", "datasets") and isinstance(inner, list | tuple)
            for part in inner if several else [inner]:  # type: ignore[union-attr]
                if part is not None and id(part) not in parts:
                    parts[id(part)] = part
                    waiting.append(part)
    return list(parts.values())


@contextmanager
def own_generators_reset(loader: object) -> Iterator[None]:
    """Seed a loader's own random generators within a `with` block, so that its order repeats."""
    found = (getattr(part, "generator", None) for part in parts_of(loader))
    states = [(each, each.get_state()) for each in found if isinstance(each, torch.Generator)]
    for generator, _ in states:
        generator.manual_seed(0)
    try:
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


class RandomStreams:
    """Gives a loader private random states, so that its batches are reproducible.

    They are the global ones of PyTorch, NumPy and Python, and any `generator` of its parts. So the
    batches do not depend on what the model draws, and the caller's generators are left as they are.
    """

    def __init__(self, rng_seed: int, parts: Sequence[Any], device: torch.device) -> None:
        found = [torch.default_generator, *(getattr(part, "generator", None) for part in parts)]
        if device.type == "cuda":  # a loader may shuffle and augment there
            found.append(torch.cuda.default_generators[device.index or 0])
        self._generators = list(
            {id(g): g for g in found if isinstance(g, torch.Generator)}.values()
        )
        self._states = [
            torch.Generator(each.device).manual_seed(derive(rng_seed, 2 + number)).get_state()
            for number, each in enumerate(self._generators)
        ]
        self._numpy: np.random.BitGenerator = np.random.MT19937(derive(rng_seed, 0))
        self._python = random.Random(derive(rng_seed, 1)).getstate()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Use the loader's private random states in a `with` block, then restore the caller's."""
        # Exchanging NumPy's bit generator is quick, but forgets a normal number drawn in advance.
        callers: Any = np.random.get_state(legacy=False)
        self._exchange()
        try:
            yield
        finally:
            self._exchange()
            if callers["has_gauss"]:
                np.random.set_state(callers)

    def _exchange(self) -> None:
        states = [each.get_state() for each in self._generators]
        numpy, python = get_bit_generator(), random.getstate()
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        set_bit_generator(self._numpy)
        random.setstate(self._python)
        self._states, self._numpy, self._python = states, numpy, python
