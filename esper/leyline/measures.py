"""What a task's quality is, and how people read it."""

import math
from dataclasses import dataclass
from enum import StrEnum

from esper.leyline.reports import Metrics

POINTS_PER_NAT = 100
UNTRAINED_NATS = math.log(10)  # a blind guess among ten classes
POINTS_PER_LOG_LOSS = 10  # a point is a tenth of the loss, as it is of the errors at 90% accuracy


def loss_unit(first_loss: float, nats: float = UNTRAINED_NATS) -> float:
    """The loss that a policy takes for one nat, if it is to take `first_loss` for `nats`."""
    unit = abs(first_loss) / nats
    return unit if 0 < unit < math.inf else 1.0


@dataclass(frozen=True, slots=True)
class Units:
    """What a policy takes for one nat of loss, and for one point of quality."""

    loss: float = 1.0
    quality: float = 1.0
    is_plain_loss: bool = False  # quality is neither an accuracy nor a perplexity

    def gain(self, before: Metrics, after: Metrics) -> float:
        """Return the points by which `after` is better than `before`.

        A plain loss is compared by its ratio. It may end at a thousandth of where it began, so in
        fixed units a doubled error would count for nothing.
        """
        if self.is_plain_loss and 0 < before.loss < math.inf and 0 < after.loss < math.inf:
            return POINTS_PER_LOG_LOSS * math.log(before.loss / after.loss)
        return (after.quality - before.quality) / self.quality


class Measure(StrEnum):
    """Quality is accuracy in points. Without one, it is 100 times the negative loss."""

    ACCURACY = "accuracy"
    PERPLEXITY = "perplexity"  # the loss is in nats a token
    LOSS = "loss"

    @property
    def loss_scale(self) -> float:
        """The points of quality that go with a nat of loss; for accuracy, roughly."""
        return 35.0 if self is Measure.ACCURACY else POINTS_PER_NAT

    def units(self, loss: float) -> Units:
        """Return the units of a task on which `loss` stands for one nat."""
        return Units(loss, 1.0 if self is Measure.ACCURACY else loss, self is Measure.LOSS)

    @property
    def heading(self) -> str:
        return "loss (perplexity)" if self is Measure.PERPLEXITY else self.value

    @property
    def axis(self) -> str:
        """The label for what `plotted` gives."""
        units = {Measure.ACCURACY: "accuracy (%)", Measure.PERPLEXITY: "loss (nats a token)"}
        return units.get(self, "loss")

    def plotted(self, quality: float) -> float:
        return quality if self is Measure.ACCURACY else -quality / POINTS_PER_NAT

    def readings(self, quality: float) -> dict[str, float]:
        value = self.plotted(quality)
        if self is Measure.PERPLEXITY:
            return {"loss": value, "perplexity": math.exp(min(value, 700))}
        return {self.value: value}

    def cell(self, quality: float) -> str:
        """As it stands under `heading`."""
        first, *others = self._texts(quality).values()
        return " ".join([first, *(f"({other})" for other in others)])

    def describe(self, quality: float) -> str:
        return ", ".join(f"{name} {text}" for name, text in self._texts(quality).items())

    def _texts(self, quality: float) -> dict[str, str]:
        loss = "{:.4g}" if self is Measure.LOSS else "{:.3f}"  # the first may be in any units
        formats = {"accuracy": "{:.1f}%", "loss": loss, "perplexity": "{:.1f}"}
        return {name: formats[name].format(v) for name, v in self.readings(quality).items()}


SAME_WITHIN = 0.01


def in_flops(flops: float) -> str:
    units = (("P", 1e15), ("T", 1e12), ("G", 1e9), ("M", 1e6))
    prefix, size = next((unit for unit in units if flops >= unit[1]), ("k", 1e3))
    return f"{flops / size:.3g} {prefix}FLOP".replace("1e+03", "1000")


def extra_compute(factor: float | None) -> str:
    """What stands beside a gain that was made with more compute than the twin had."""
    return f" at {factor:.2f}× the compute" if factor and factor > 1 + SAME_WITHIN else ""
