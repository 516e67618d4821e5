"""Honest error bars."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from scipy import stats


@dataclass(frozen=True)
class Estimate:
    mean: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Whether the interval leaves out 0."""
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        return f"{self.mean:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


def estimate(samples: Sequence[float]) -> Estimate:
    """The mean of two or more samples, with Student's 95% interval."""
    mean = fmean(samples)
    margin = float(stats.t.ppf(0.975, len(samples) - 1) * stats.sem(samples))
    return Estimate(mean, mean - margin, mean + margin)


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    return estimate([a - b for a, b in zip(first, second, strict=True)])
