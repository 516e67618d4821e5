"""This module defines a model's quality score, and formats scores and FLOPs for printing."""

import math
from dataclasses import dataclass
from enum import StrEnum

from esper.leyline.reports import Metrics

POINTS_PER_NAT = 100
UNTRAINED_NATS = math.log(10)  # the cross-entropy of a uniform guess among ten classes
POINTS_PER_LOG_LOSS = 10  # a point is 10% of the loss, as it is 10% of the errors at 90% accuracy


def loss_unit(first_loss: float, nats: float = UNTRAINED_NATS) -> float:
    """Return the divisor that scales a task's first loss to `nats`, like a cross-entropy's.

    This puts a loss in any units on the scale of a cross-entropy, which policies are trained on.
    """
    unit = abs(first_loss) / nats
    return unit if 0 < unit < math.inf else 1.0


@dataclass(frozen=True, slots=True)
class Units:
    """These divisors put any task's loss and quality score on a scale common to all tasks."""

    loss: float = 1.0
    quality: float = 1.0
    is_plain_loss: bool = False  # quality is neither an accuracy nor a perplexity

    def gain(self, before: Metrics, after: Metrics) -> float:
        """Return how much better the metrics `after` are than `before`, on a common scale.

        A plain loss is compared by its ratio. It may end at a thousandth of where it began, so in
        fixed units a doubled error would count for nothing.
        """
        if self.is_plain_loss and 0 < before.loss < math.inf and 0 < after.loss < math.inf:
            return POINTS_PER_LOG_LOSS * math.log(before.loss / after.loss)
        return (after.quality - before.quality) / self.quality


class Measure(StrEnum):
    """This enum names the metric by which a task is scored: accuracy, perplexity or plain loss.

    Quality is the accuracy in percent or, on a task without one, 100 times the negative loss.
    """

    ACCURACY = "accuracy"
    PERPLEXITY = "perplexity"  # the loss is in nats a token
    LOSS = "loss"

    @property
    def loss_scale(self) -> float:
        """This is the factor that converts a change in loss to a change in the task's score."""
        return 35.0 if self is Measure.ACCURACY else POINTS_PER_NAT

    def units(self, loss: float) -> Units:
        """Return the divisors that normalise a task's loss and score, given that of its loss."""
        return Units(loss, 1.0 if self is Measure.ACCURACY else loss, self is Measure.LOSS)

    @property
    def heading(self) -> str:
        """This is the metric's name for a table's column heading, such as `accuracy`."""
        return "loss (perplexity)" if self is Measure.PERPLEXITY else self.value

    @property
    def axis(self) -> str:
        """This is the metric's label for a plot's axis, such as `accuracy (%)`."""
        units = {Measure.ACCURACY: "accuracy (%)", Measure.PERPLEXITY: "loss (nats a token)"}
        return units.get(self, "loss")

    def plotted(self, quality: float) -> float:
        """Return the accuracy or loss to plot for an internal higher-is-better score."""
        return quality if self is Measure.ACCURACY else -quality / POINTS_PER_NAT

    def readings(self, quality: float) -> dict[str, float]:
        """Return an internal score as a dict of accuracy, of loss, or of loss and perplexity."""
        value = self.plotted(quality)
        if self is Measure.PERPLEXITY:
            return {"loss": value, "perplexity": math.exp(min(value, 700))}
        return {self.value: value}

    def cell(self, quality: float) -> str:
        """Format a score as accuracy or loss for a table's cell, such as `2.303 (10.0)`."""
        first, *others = self._texts(quality).values()
        return " ".join([first, *(f"({other})" for other in others)])

    def describe(self, quality: float) -> str:
        """Format a model's score as text, such as `loss 2.303, perplexity 10.0`."""
        return ", ".join(f"{name} {text}" for name, text in self._texts(quality).items())

    def _texts(self, quality: float) -> dict[str, str]:
        loss = "{:.4g}" if self is Measure.LOSS else "{:.3f}"  # a plain loss has any scale
        formats = {"accuracy": "{:.1f}%", "loss": loss, "perplexity": "{:.1f}"}
        return {name: formats[name].format(v) for name, v in self.readings(quality).items()}


SAME_WITHIN = 0.01  # two amounts of compute this close, relatively, count as equal


def in_flops(flops: float) -> str:
    """Format a number of FLOPs with a metric prefix, such as `1.5 TFLOP`."""
    units = (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6))
    prefix, size = next((unit for unit in units if flops >= unit[1]), ("k", 1e3))
    return f"{flops / size:.3g} {prefix}FLOP".replace("1e+03", "1000")


def extra_compute(factor: float | None) -> str:
    """Return a note such as ` at 1.20× the compute`, or "" if the factor is not above about 1."""
    return f" at {factor:.2f}× the compute" if factor and factor > 1 + SAME_WITHIN else ""


def counted(number: float, one: str, several: str) -> str:
    """Return a number with its noun, as in "1 epoch" or "2.5 epochs"."""
    text = f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
    return f"{text} {one if text == '1' else several}"
