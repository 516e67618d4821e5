"""Computes the 95% interval of two models' score difference, from data and random-seed noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np

from esper.evaluation.intervals import students_t
from esper.evaluation.paired_scores import PairedScores


@dataclass(frozen=True)
class Spread:
    """Gives the 95% margin of error of a score difference, and the sources of noise that it covers.

    Attributes:
        margin: Half of its 95% interval.
        over: What that interval is taken over, in words.
        covers_seeds: Whether that includes the variance between random seeds.
    """

    margin: float
    over: str
    covers_seeds: bool


class _Variance(NamedTuple):
    """Holds an estimate of a variance, and its degrees of freedom."""

    value: float
    degrees_of_freedom: float


def over_examples(pair: PairedScores) -> Spread:
    """Return the 95% margin of two fixed models' score difference, from example noise alone."""
    return Spread(_margin(_of_examples([pair])), pair.over, covers_seeds=False)


def over_pairs(pairs: Sequence[PairedScores]) -> Spread:
    """Return the 95% margin of error of the mean score gap over several model-baseline pairs.

    All are scored on the same examples, so more pairs do not average those examples' luck away.
    """
    of_seeds = _Variance(_variance([pair.diff for pair in pairs]) / len(pairs), len(pairs) - 1)
    over = f"{len(pairs)} pairs of runs and {pairs[0].over}"
    return Spread(_margin(_of_examples(pairs), of_seeds), over, covers_seeds=True)


def over_twins(pair: PairedScores, twins: Sequence[float]) -> Spread:
    """Return the 95% margin of a score difference, taking run-to-run noise from baseline reruns."""
    of_seeds = _Variance(2 * _variance(twins), len(twins) - 1)
    over = f"{len(twins)} runs of the twin and {pair.over}"
    return Spread(_margin(_of_examples([pair]), of_seeds), over, covers_seeds=True)


def _of_examples(pairs: Sequence[PairedScores]) -> _Variance:
    """Return the variance of the mean score difference that is due to the sample of examples."""
    if len({(pair.order, len(pair.deviations)) for pair in pairs}) == 1:
        value = _variance(np.mean([pair.deviations for pair in pairs], axis=0).tolist())
    else:  # the loader gave them in other orders, so this is an upper bound
        value = fmean(_variance(pair.deviations) for pair in pairs)
    return _Variance(value, pairs[0].samples - 1)


def _variance(values: Sequence[float]) -> float:
    finite = [each for each in values if math.isfinite(each)]
    return float(np.var(finite, ddof=1)) if len(finite) > 1 else math.inf


def _margin(*parts: _Variance) -> float:
    """Return Student's margin for a sum of variances, with Satterthwaite's degrees of freedom."""
    total = sum(part.value for part in parts)
    if not math.isfinite(total) or any(part.degrees_of_freedom < 1 for part in parts):
        return math.inf
    if total == 0:
        return 0.0
    freedom = 1 / sum((part.value / total) ** 2 / part.degrees_of_freedom for part in parts)
    return students_t(freedom) * math.sqrt(total)
