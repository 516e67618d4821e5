"""What makes a run repeat: random streams, derived from the user's seed, and one thread."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
import torch


class Stream(IntEnum):
    NETWORK = 0
    HOSTS = 1
    ENVIRONMENTS = 2
    WEIGHTS = 3
    BATCHES = 4
    SEEDS = 5
    POLICY = 6
    WARM_START = 7
    SEARCH = 8
    EVALUATION = 9
    VARIANTS = 10
    DROPOUT = 11
    BUDGETS = 12


def derive(rng_seed: int, *path: int) -> int:
    """`path` starts with a `Stream`."""
    state = np.random.SeedSequence(rng_seed, spawn_key=path).generate_state(1, np.uint64)
    return int(state[0]) >> 1


def draw(generator: torch.Generator) -> int:
    return int(torch.randint(2**62, (), generator=generator))


@contextmanager
def seeded(rng_seed: int) -> Iterator[None]:
    """Draw from a stream of one's own for a while, and leave the global one as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(rng_seed)
        yield


@contextmanager
def single_thread() -> Iterator[None]:
    """Models this small gain little from threads, and with one the sums come out the same."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class RngSeeds:
    """All the chance in an episode."""

    group: int  # the host, its initial weights, its batches and its dropout, shared with the twin
    own: int  # the policy's draws and the seeds' weights
    shares_seed_weights: bool = False  # draw those from `group` instead

    @classmethod
    def for_growing(cls, rng_seed: int) -> Self:
        return cls(derive(rng_seed, Stream.HOSTS), derive(rng_seed, Stream.ENVIRONMENTS))

    @classmethod
    def for_training(cls, rng_seed: int, round: int, group: int, env: int, shares: bool) -> Self:
        own = derive(rng_seed, Stream.ENVIRONMENTS, round, env)
        return cls(derive(rng_seed, Stream.HOSTS, round, group), own, shares)

    @classmethod
    def for_evaluation(cls, rng_seed: int, host: int) -> Self:
        own = derive(rng_seed, Stream.EVALUATION, Stream.ENVIRONMENTS, host)
        return cls(derive(rng_seed, Stream.EVALUATION, Stream.HOSTS, host), own)

    @classmethod
    def for_plans(cls, rng_seed: int, host: int) -> Self:
        both = derive(warm_start_seed(rng_seed), Stream.HOSTS, host)
        return cls(both, both)

    @property
    def variant(self) -> int:
        return derive(self.group, Stream.VARIANTS)

    @property
    def budget(self) -> int:
        return derive(self.group, Stream.BUDGETS)

    @property
    def weights(self) -> int:
        return derive(self.group, Stream.WEIGHTS)

    @property
    def batches(self) -> int:
        return derive(self.group, Stream.BATCHES)

    @property
    def dropout(self) -> int:
        return derive(self.group, Stream.DROPOUT)

    @property
    def policy(self) -> int:
        return derive(self.own, Stream.POLICY)

    @property
    def seeds(self) -> int:
        return self.group if self.shares_seed_weights else self.own

    def seed_weights(self, slots: Sequence[str]) -> dict[str, torch.Generator]:
        """By slot. When they are shared, no slot's weights may depend on another's actions."""
        if not self.shares_seed_weights:
            return dict.fromkeys(slots, _generator(self.seeds, Stream.SEEDS))
        return {slot: _generator(self.seeds, Stream.SEEDS, n) for n, slot in enumerate(slots)}


def warm_start_seed(rng_seed: int) -> int:
    """In place of the run's own, so that a warm start never meets a training host."""
    return derive(rng_seed, Stream.WARM_START) % 2**32


def _generator(rng_seed: int, *path: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(rng_seed, *path))
