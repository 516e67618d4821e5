"""Defines `Comparison`, which reports whether a grown model beats one trained without growth."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from statistics import fmean, median
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from esper.evaluation.paired_scores import PairedScores
from esper.evaluation.uncertainty import Spread
from esper.kasmina.analysis.flops import EXAMPLES, count_flops
from esper.kasmina.calls import Inputs, call, evaluating
from esper.kasmina.model import count_params
from esper.leyline.measures import SAME_WITHIN, Measure
from esper.seeding import seeded
from esper.tasks.losses import Loss
from esper.tasks.objective import Objective

WARM_CALLS, TIMED_CALLS = 3, 15


@dataclass(frozen=True)
class Contender:
    """Describes one of the two models in a `Comparison`: its score, size, speed and training cost.

    Attributes:
        score: Its score by the comparison's `measure`, averaged over the pairs of runs.
        model: The model from the first pair of runs. The costs below are those of its compact form.
        params: Its number of parameters.
        train_flops: The FLOPs that its training took, if that is known.
        flops: The FLOPs of a forward pass, for one example.
        latency: The seconds that a forward pass took here, on a batch of two.
        diverged: The number of steps that were rolled back, in all its runs.
        seconds: The wall time of its training, with its validations, if that is known.
        loss: Its loss function, with the weights that this side trained if it has any.
    """

    score: float
    model: nn.Module = field(repr=False, compare=False)
    params: int
    train_flops: float | None
    flops: float
    latency: float = field(compare=False)
    diverged: int
    seconds: float | None = field(default=None, compare=False)
    loss: Loss | None = field(default=None, repr=False, compare=False)

    def _costs(self) -> str:
        took = "" if self.seconds is None else f", trained in {_duration(self.seconds)}"
        diverged = f", diverged in {self.diverged:,} steps" if self.diverged else ""
        return f"{self.params:,} parameters{took}{diverged}"


@dataclass(frozen=True)
class Comparison:
    """Reports whether a grown model beats the model as it was given, with a 95% interval.

    Attributes:
        grown: The grown model, its score and its costs.
        ungrown: The same, for the twin.
        measure: What the scores are: `accuracy`, from 0 to 100, `loss`, or a metric's name.
        higher_is_better: Whether a higher score is better.
        split: The data that they were taken on.
        diff: The grown model's score, less the ungrown one's.
        ci: The 95% interval of `diff`.
        over: What that interval is taken over: the examples, and perhaps several runs.
        diffs: The difference in each pair of runs.
    """

    grown: Contender
    ungrown: Contender
    measure: str
    higher_is_better: bool
    split: str
    diff: float
    ci: tuple[float, float]
    over: str
    diffs: tuple[float, ...]
    _is_percent: bool = field(repr=False)
    _covers_seeds: bool = field(repr=False)
    _has_twin: bool = field(default=True, repr=False)
    _by_clock: bool = field(default=False, repr=False)

    @property
    def winner(self) -> Literal["grown", "ungrown"] | None:
        """Return "grown" or "ungrown", whichever model is significantly better, or else None."""
        if not (self.ci[0] > 0 or self.ci[1] < 0):
            return None
        return "grown" if (self.diff > 0) == self.higher_is_better else "ungrown"

    @property
    def keep(self) -> Literal["grown", "ungrown"]:
        """Return "grown" or "ungrown": the clearly better model, or else the smaller one."""
        return self.winner or ("grown" if self._is_smaller else "ungrown")

    def to_dict(self) -> dict[str, Any]:
        """Return the comparison's scores and costs as a JSON-ready dict, without the models.

        Returns:
            Plain values, for JSON. Where there is no interval, `ci` is None.
        """
        values = _without_model(self) | {"winner": self.winner, "keep": self.keep}
        values |= {} if self._has_interval else {"ci": None}
        return values | {
            "grown": _without_model(self.grown),
            "ungrown": _without_model(self.ungrown),
        }

    def __str__(self) -> str:
        grown, ungrown = self.grown, self.ungrown
        decimals = _decimals(grown.score, ungrown.score)
        percent, points = ("%", " points") if self._is_percent else ("", "")
        first, second = (f"{side.score:,.{decimals}f}{percent}" for side in (grown, ungrown))
        diff, low, high = (f"{each:+,.{decimals}f}" for each in (self.diff, *self.ci))
        scored = f"{self.split.capitalize()} {self.measure}"
        if not self._has_twin:
            return f"Nothing grew, so no twin was trained.\n{scored}: {first}; {grown._costs()}."
        interval = (
            f"95%: {low} to {high}" if self._has_interval else "too little data for an interval"
        )
        interval += "" if self._covers_seeds or not self.winner else "; one run each"
        return (
            f"{self._compute()}, {self._advice()}.\n"
            f"{scored}: {first} grown, {second} ungrown; {diff}{points} ({interval}).\n"
            f"Grown: {grown._costs()}. Ungrown: {ungrown._costs()}."
        ) + (self._savings() if self._is_smaller else "")

    @property
    def _is_smaller(self) -> bool:
        return self.grown.params < self.ungrown.params

    def _savings(self) -> str:
        grown, ungrown = self.grown, self.ungrown
        return (
            "\nIn its compact form the grown model is "
            f"{ungrown.params / grown.params:,.1f}× smaller, "
            f"takes {grown.flops / ungrown.flops:.0%} of the FLOPs, "
            f"and runs {ungrown.latency / grown.latency:,.1f}× as fast."
        )

    @property
    def _has_interval(self) -> bool:
        return all(map(math.isfinite, self.ci))

    def _compute(self) -> str:
        first, second = self.grown.train_flops, self.ungrown.train_flops
        if not (first and second):
            return "As they were trained"
        if self._by_clock:
            return "For the same time"
        if math.isclose(first, second, rel_tol=SAME_WITHIN):
            return "For the same compute"
        return f"With {first / second:.2f}× the compute for the grown model"

    def _advice(self) -> str:
        if self.winner == "grown":
            return "the grown model is better"
        if self.winner == "ungrown":
            return "the ungrown model is better, and the one to keep"
        answers_differ = any(self.diffs) or (self._has_interval and any(self.ci))
        if not answers_differ and self.grown.params == self.ungrown.params:
            return "nothing grew, so the two models are alike"
        kept = "smaller, grown" if self._is_smaller else "ungrown"
        return f"neither model is clearly better, so the {kept} one is the one to keep"


class Trained(NamedTuple):
    """Passes a trained model and its training costs into a grown-versus-ungrown comparison."""

    model: nn.Module
    train_flops: float | None
    diverged: int = 0
    seconds: float | None = None
    loss: Loss | None = None


def comparison_of(
    sides: Sequence[Trained],
    example: Inputs,
    pairs: Sequence[PairedScores],
    spread: Spread,
    objective: Objective,
    split: str,
) -> Comparison:
    """Return a comparison of score, size and speed for models with and without added modules.

    `example` has `EXAMPLES` examples, since a model may squeeze away a batch axis of length 1.
    """
    diffs = tuple(pair.diff for pair in pairs)
    diff, margin, over = fmean(diffs), spread.margin, spread.over
    scores = map(fmean, zip(*(pair.scores for pair in pairs), strict=True))
    with evaluating(sides[0].model), evaluating(sides[1].model), seeded(0):
        latencies = _latencies([side.model for side in sides], example)
        grown, ungrown = map(partial(_contender, example), sides, scores, latencies)
    is_accuracy = objective.measure is Measure.ACCURACY
    name, higher = "accuracy" if is_accuracy else "loss", is_accuracy
    if metric := objective.metric:
        name, higher = metric.name, metric.higher_is_better
    ci, is_percent = (diff - margin, diff + margin), is_accuracy and not metric
    wording = is_percent, spread.covers_seeds
    return Comparison(grown, ungrown, name, higher, split, diff, ci, over, diffs, *wording)


def _contender(example: Inputs, side: Trained, score: float, latency: float) -> Contender:
    params, flops = count_params(side.model), count_flops(side.model, example, EXAMPLES).inference
    costs = params, side.train_flops, flops, latency
    return Contender(score, side.model, *costs, side.diverged, side.seconds, side.loss)


@torch.no_grad()
def _latencies(models: Sequence[nn.Module], example: Inputs) -> list[float]:
    """Return each model's median forward-pass time, measured in turns so that load affects all."""

    def seconds(model: nn.Module) -> float:
        device, started = next(model.parameters()).device, time.perf_counter()
        call(model, example)
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - started

    turns = [list(map(seconds, models)) for _ in range(WARM_CALLS + TIMED_CALLS)]
    return list(map(median, zip(*turns[WARM_CALLS:], strict=True)))


def _duration(seconds: float) -> str:
    if seconds >= 600:
        return f"{seconds / 60:,.0f} min"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"


def _decimals(*scores: float) -> int:
    """Return how many decimals show the largest score to four significant digits."""
    largest = max(map(abs, scores))
    return max(0, 3 - math.floor(math.log10(largest))) if 0 < largest < math.inf else 3


def _without_model(record: Comparison | Contender) -> dict[str, Any]:
    names = (each.name for each in fields(record) if each.repr)
    return {name: getattr(record, name) for name in names}
