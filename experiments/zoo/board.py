"""Gains over the ungrown twin on a set of models, kept in a file."""

from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from esper.tamiyo.resolver import PolicyChoice
from experiments.kept import kept
from experiments.zoo.data import load
from experiments.zoo.entries import Entry
from experiments.zoo.growing import accuracy, topology_of, trained

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Player:
    key: str  # its scores are kept under this
    policy: Callable[[int], PolicyChoice]  # from the rng seed
    resized: Mapping[str, float] = field(default_factory=dict)


Contestant = Callable[[Entry], Player]  # who plays each model


def always(key: str, policy: PolicyChoice, **resized: float) -> Contestant:
    return lambda _: Player(key, lambda _: policy, resized)


UNGROWN = always("never", "never")


@dataclass(frozen=True)
class Board:
    entries: Mapping[str, Entry]
    split: str
    seeds: int
    folder: Path
    first_seed: int = 0

    def scores(self, contestant: Contestant) -> list[float]:
        """Each model's accuracy, as a mean over the seeds."""
        found = list(kept(self._path, self._jobs(contestant)).values())
        return [fmean(found[n : n + self.seeds]) for n in range(0, len(found), self.seeds)]

    def ranked(self, contestants: Mapping[Choice, Contestant]) -> list[Choice]:
        """The best first. They play side by side, as one alone may not fill the cores."""
        kept(self._path, dict(ChainMap(*map(self._jobs, contestants.values()))))
        return sorted(contestants, key=lambda choice: -fmean(self.scores(contestants[choice])))

    def of_topology(self, topology: str) -> "Board":
        """Return a board of the models that have one topology, with one random seed."""
        alike = {name: own for name, own in self.entries.items() if topology_of(own) == topology}
        return replace(self, entries=alike, seeds=1)

    def twins(self) -> list[float]:
        return self.scores(UNGROWN)

    def gains(self, contestant: Contestant) -> list[float]:
        return [own - twin for own, twin in zip(self.scores(contestant), self.twins(), strict=True)]

    @property
    def _path(self) -> Path:
        return self.folder / f"{self.split}.json"

    def _jobs(self, contestant: Contestant) -> dict[str, Callable[[], float]]:
        jobs = {}
        for name, entry in self.entries.items():
            player = contestant(entry)
            for rng_seed in range(self.first_seed, self.first_seed + self.seeds):
                key = f"{name}, {entry.batches_per_step} batches, seed {rng_seed}: {player.key}"
                jobs[key] = partial(_score, entry, player, rng_seed, self.split)
        return jobs


def _score(entry: Entry, player: Player, rng_seed: int, split: str) -> float:
    model = trained(entry, player.policy(rng_seed), rng_seed, **player.resized).model
    return accuracy(model, getattr(load(entry.data), split))
