"""This module derives independent random streams from one random seed, so that runs repeat."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Self

import numpy as np
import torch


class Stream(IntEnum):
    """This enum lists the uses of randomness, so that each gets an independent random seed."""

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
    CLASSES = 13
    REPEATS = 14


def derive(rng_seed: int, *path: int) -> int:
    """Return a new random seed, derived deterministically from `rng_seed` and more integers."""
    state = np.random.SeedSequence(rng_seed, spawn_key=path).generate_state(1, np.uint64)
    return int(state[0]) >> 1


def draw(generator: torch.Generator) -> int:
    """Draw a random seed from a generator."""
    return int(torch.randint(2**62, (), generator=generator))


@contextmanager
def seeded(rng_seed: int) -> Iterator[None]:
    """Seed PyTorch's global CPU generator inside the block, and restore it afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(rng_seed)
        yield


@contextmanager
def single_thread() -> Iterator[None]:
    """Run PyTorch on one thread inside the block, so that sums are reproducible."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@dataclass(frozen=True)
class RngSeeds:
    """This class derives the random seeds (weights, batches, dropout) for training one model."""

    group: int  # the host, its initial weights, its batches and its dropout, shared with the twin
    own: int  # the policy's draws and the seeds' weights
    shares_seed_weights: bool = False  # draw the seeds' weights from `group` instead
    drawn_as: int | None = None  # the group whose model, data and budget it has, if not its own

    @classmethod
    def for_growing(cls, rng_seed: int) -> Self:
        """Return the random seeds for training one model with `esper.grow` or `esper.attach`."""
        return cls(derive(rng_seed, Stream.HOSTS), derive(rng_seed, Stream.ENVIRONMENTS))

    @classmethod
    def for_training(cls, rng_seed: int, round: int, group: int, env: int, shares: bool) -> Self:
        """Return the random seeds for one environment in one PPO iteration of policy training."""
        own = derive(rng_seed, Stream.ENVIRONMENTS, round, env)
        return cls(derive(rng_seed, Stream.HOSTS, round, group), own, shares)

    @classmethod
    def for_evaluation(cls, rng_seed: int, host: int) -> Self:
        """Return the random seeds for one of the models on which a policy is evaluated."""
        own = derive(rng_seed, Stream.EVALUATION, Stream.ENVIRONMENTS, host)
        return cls(derive(rng_seed, Stream.EVALUATION, Stream.HOSTS, host), own)

    @classmethod
    def for_plans(cls, rng_seed: int, host: int) -> Self:
        """Return the random seeds for one of the models used to pretrain the policy before PPO."""
        both = derive(warm_start_seed(rng_seed), Stream.HOSTS, host)
        return cls(both, both)

    def repeated(self, number: int) -> Self:
        """Return random seeds for the same model, data and budget, with other luck in training."""
        group, own = (derive(each, Stream.REPEATS, number) for each in (self.group, self.own))
        return replace(self, group=group, own=own, drawn_as=self._drawn)

    @property
    def _drawn(self) -> int:
        return self.group if self.drawn_as is None else self.drawn_as

    @property
    def classes(self) -> int:
        """This random seed picks the classes that the episode's data keeps."""
        return derive(self._drawn, Stream.CLASSES)

    @property
    def variant(self) -> int:
        """This random seed picks the model's architecture and task, if those vary by episode."""
        return derive(self._drawn, Stream.VARIANTS)

    @property
    def budget(self) -> int:
        """This random seed picks how long the episode's model is allowed to train."""
        return derive(self._drawn, Stream.BUDGETS)

    @property
    def weights(self) -> int:
        """This random seed initialises the weights of the model being trained."""
        return derive(self.group, Stream.WEIGHTS)

    @property
    def batches(self) -> int:
        """This random seed orders and augments the training batches."""
        return derive(self.group, Stream.BATCHES)

    @property
    def dropout(self) -> int:
        """This random seed drives dropout in the model being trained."""
        return derive(self.group, Stream.DROPOUT)

    @property
    def policy(self) -> int:
        """This random seed drives the policy's sampling of actions."""
        return derive(self.own, Stream.POLICY)

    @property
    def seeds(self) -> int:
        """This random seed initialises the weights of the modules added during training."""
        return self.group if self.shares_seed_weights else self.own

    def seed_weights(self, slots: Sequence[str]) -> dict[str, torch.Generator]:
        """Return, for each layer where modules can be added, the RNG that initialises them."""
        # Shared weights need a generator per slot, or one slot's actions would shift another's.
        if not self.shares_seed_weights:
            return dict.fromkeys(slots, _generator(self.seeds, Stream.SEEDS))
        return {slot: _generator(self.seeds, Stream.SEEDS, n) for n, slot in enumerate(slots)}


def warm_start_seed(rng_seed: int) -> int:
    """Return the random seed for pretraining the policy, which differs from the one PPO uses."""
    return derive(rng_seed, Stream.WARM_START) % 2**32


def _generator(rng_seed: int, *path: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive(rng_seed, *path))
