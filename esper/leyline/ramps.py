"""How a seed's weight, alpha, moves from step to step."""

import math
from dataclasses import dataclass

from esper.leyline.actions import AlphaCurve, BlendStyle


def first_curve(style: BlendStyle) -> AlphaCurve:
    return AlphaCurve.SIGMOID if style is BlendStyle.SIGMOID_ADD else AlphaCurve.LINEAR


@dataclass
class AlphaRamp:
    start: float = 0.0
    target: float = 0.0
    steps: int = 0
    curve: AlphaCurve = AlphaCurve.LINEAR
    elapsed: int = 0

    @property
    def settled(self) -> bool:
        return self.elapsed >= self.steps

    @property
    def alpha(self) -> float:
        if self.settled:
            return self.target
        return self.start + (self.target - self.start) * _ease(
            self.curve, self.elapsed / self.steps
        )


def _ease(curve: AlphaCurve, progress: float) -> float:
    if curve is AlphaCurve.COSINE:
        return (1 - math.cos(math.pi * progress)) / 2
    if curve is AlphaCurve.SIGMOID:  # a logistic curve, stretched to run from 0 to 1
        return (1 + math.tanh(6 * progress - 3) / math.tanh(3)) / 2
    return progress
