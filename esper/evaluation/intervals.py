"""Computes 95% confidence intervals for means and for paired differences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np


@dataclass(frozen=True)
class Estimate:
    """Holds a mean and the ends of its 95% confidence interval."""

    mean: float
    low: float
    high: float

    @property
    def is_clear(self) -> bool:
        """Tell whether the interval excludes 0."""
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        return f"{self.mean:+.2f} [{self.low:+.2f}, {self.high:+.2f}]"


def students_t(degrees_of_freedom: float) -> float:
    """Return how many standard errors a 95% interval reaches to each side."""
    from scipy.special import stdtrit  # it is slow to import, and most runs need no interval

    return float(stdtrit(degrees_of_freedom, 0.975))


def estimate(samples: Sequence[float]) -> Estimate:
    """Return the mean of two or more samples, with Student's 95% interval."""
    mean = fmean(samples)
    margin = students_t(len(samples) - 1) * float(np.std(samples, ddof=1)) / math.sqrt(len(samples))
    return Estimate(mean, mean - margin, mean + margin)


def paired_difference(first: Sequence[float], second: Sequence[float]) -> Estimate:
    """Return the mean of `first` less `second`, pair by pair, with its 95% interval."""
    return estimate([a - b for a, b in zip(first, second, strict=True)])
