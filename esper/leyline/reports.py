"""What a slot tells the outside about itself."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from esper.leyline.actions import BlendStyle
from esper.leyline.stages import SeedStage
from esper.leyline.structure import Candidate, Surroundings


@dataclass(frozen=True, slots=True)
class Metrics:
    loss: float
    quality: float  # in points; see Measure
    metric: float | None = None  # the user's own


@dataclass(frozen=True, slots=True)
class SeedMetrics:
    """None means not measured yet."""

    host_param_count: int = 0
    seed_param_count: int = 0
    counterfactual_contribution: float | None = None  # quality lost when alpha is forced to 0
    loss_contribution: float | None = None  # loss added by the same
    contribution_change: float = 0.0
    quality_since_germination: float = 0.0
    seed_gradient_norm: float | None = None
    seed_gradient_norm_ratio: float | None = None  # over the host's
    seed_weight_norm: float | None = None


@dataclass(frozen=True, slots=True)
class SeedStateReport:
    """What a slot tells of itself, and of its seed if it has one.

    Attributes:
        slot: Its name.
        stage: Where it is in a seed's life.
        width: Its channels.
        blueprint: The seed's, or None. So is `style`.
        alpha: The seed's weight, which moves towards `alpha_target`.
        age: Steps since germination.
        steps_in_stage: Steps since the stage began.
        metrics: `seed_param_count` and `quality_since_germination`; and, None until measured,
            `counterfactual_contribution`, `loss_contribution`, `seed_gradient_norm` and
            `seed_weight_norm`.
        cost: What the seed adds to training, as a share of the ungrown host's compute.
        prices: What a new one would add, by blueprint.
        barred: The blueprints that may never grow here.
        surroundings: The model around it: `topology`, `positions`, `compression`, `is_frozen`,
            `is_bypassed`, and the paths `before` and `after` it. A path has `layers`,
            `unskipped`, `norms`, `activations`, `reach`, `pooled` and `width`.
        candidates: By blueprint, a new seed's `params`, `initial_change`, and `body`, a path.
    """

    slot: str
    stage: SeedStage = SeedStage.DORMANT
    width: int = 1
    seed_id: str | None = None
    blueprint: str | None = None
    style: BlendStyle | None = None
    alpha: float = 0.0
    alpha_target: float = 0.0
    age: int = 0
    steps_in_stage: int = 0
    gate_open: bool = False  # the gate that leads on from this stage
    metrics: SeedMetrics = field(default_factory=SeedMetrics)
    cost: float = 0.0
    prices: Mapping[str, float] = field(default_factory=dict)
    barred: tuple[str, ...] = ()
    surroundings: Surroundings = field(default_factory=Surroundings)
    candidates: Mapping[str, Candidate] = field(default_factory=dict)


Reports = Mapping[str, SeedStateReport]  # by slot


@dataclass(frozen=True, slots=True)
class StageChange:
    slot: str
    seed_id: str
    blueprint: str
    before: SeedStage
    after: SeedStage


def rent(params: int, host_params: int, weight: float) -> float:
    """What growth costs, in points of quality."""
    return weight * math.log2(params / host_params)
