"""This module measures how each swept setting changes the runs' score, paired by random seed."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from statistics import fmean
from typing import Any

from esper.evaluation.intervals import Estimate, estimate
from esper.nissa.report.collect import Group, Score
from esper.nissa.report.runs import FoundRun, differing_keys, spelled

FEWEST_SEEDS = 3  # two may agree by luck, and then their interval is narrow


@dataclass
class Difference:
    """This class compares the scores of runs under two values of a swept hyperparameter."""

    first: dict[str, Any]  # values of one key, or of several that only change together
    second: dict[str, Any]
    samples: dict[int | None, list[float]] = field(default_factory=dict)  # by seed
    runs: tuple[list[FoundRun], list[FoundRun]] = field(default_factory=lambda: ([], []))

    @property
    def by_seed(self) -> list[float]:
        """Return the score difference between the setting's two values, for each random seed."""
        return [fmean(each) for each in self.samples.values()]

    @property
    def mean(self) -> float | None:
        """This is the mean score difference between the two values, or None if no seed has both."""
        return fmean(self.by_seed) if self.by_seed else None

    @cached_property
    def interval(self) -> Estimate | None:
        """This is the score difference's confidence interval, given enough random seeds."""
        return estimate(self.by_seed) if self.can_tell else None

    @property
    def can_tell(self) -> bool:
        """Say whether enough random seeds finished to compare the two values statistically."""
        return len(self.by_seed) >= FEWEST_SEEDS

    @property
    def verdict(self) -> str:
        """Say in words which of the setting's two values scores higher, if either clearly does."""
        if self.interval is None:
            return "too few seeds to tell"
        if not any(self.by_seed):
            return "the same with every seed"
        if not self.interval.is_clear:
            return "no clear difference"
        return f"{spelled(self.first if self.interval.mean > 0 else self.second)} gains more"


def differences(groups: Sequence[Group], score: Score) -> list[Difference]:
    """Return the score difference between each pair of values of each swept hyperparameter."""
    scored = [(group, scores) for group in groups if (scores := group.by_seed(score))]
    scored.sort(key=lambda each: [_order(value) for value in each[0].swept.values()])
    found: dict[str, Difference] = {}
    for low, high, keys in _closest_pairs([group.swept for group, _ in scored]):
        (before, subtracted), (after, scores) = scored[low], scored[high]
        first, second = ({key: group.swept[key] for key in keys} for group in (after, before))
        difference = found.setdefault(json.dumps([first, second]), Difference(first, second))
        for seed in scores.keys() & subtracted.keys():
            difference.samples.setdefault(seed, []).append(scores[seed] - subtracted[seed])
        for runs, group in zip(difference.runs, (after, before), strict=True):
            runs += [run for run in group.finished if score(run) is not None]
    return sorted(found.values(), key=lambda difference: list(difference.first))


def _closest_pairs(swept: Sequence[dict[str, Any]]) -> Iterator[tuple[int, int, list[str]]]:
    """Yield the pairs of experiments that best isolate a change in one swept setting.

    In a full grid they differ in nothing else. Keys that only change together are compared as one.
    """
    pairs, fewest = [], dict[tuple[str, ...], int]()
    for (low, one), (high, other) in combinations(enumerate(swept), 2):
        keys = differing_keys([one, other])
        changes = [(key, *sorted([repr(one[key]), repr(other[key])])) for key in keys]
        fewest |= {change: min(fewest.get(change, len(keys)), len(keys)) for change in changes}
        pairs.append((low, high, keys, changes))
    for low, high, keys, changes in pairs:
        if any(fewest[change] == len(keys) for change in changes):
            yield low, high, keys


def _order(value: Any) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (-float("inf"), str(value or ""))
