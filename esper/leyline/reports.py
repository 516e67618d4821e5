"""This module defines the snapshots of a model's added modules that policies and rewards read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from esper.leyline.actions import BlendStyle
from esper.leyline.stages import SeedStage


@dataclass(frozen=True, slots=True)
class PathSummary:
    """This summarises, for a policy, the layers between two points of a model, mainly as counts."""

    layers: int = 0  # convolutions and linear maps, on the longest path
    unskipped: int = 0  # the same on the shortest path, which takes every skip connection
    norms: int = 0
    activations: int = 0
    reach: float = 0.0  # what it adds to the receptive field, as a share of the input's side
    pooled: float = 0.0  # log2 of the number of values that its pooling merges into one
    width: int = 0  # of its last layer


@dataclass(frozen=True, slots=True)
class Surroundings:
    """This tells a policy about the layers before and after a place where a module can be added."""

    topology: str = "cnn"
    positions: int = 1  # pixels or tokens
    compression: float = 1.0  # the size of an input, divided by that of the features at the slot
    is_frozen: bool = False  # no layer before the slot is trained
    is_bypassed: bool = False  # a skip connection goes around the slot
    before: PathSummary = PathSummary()
    after: PathSummary = PathSummary()


@dataclass(frozen=True, slots=True)
class Candidate:
    """This tells a policy the size, layers and initial effect of a module that it could add."""

    params: int
    body: PathSummary
    initial_change: float  # the relative change that the untrained seed makes to the features


@dataclass(frozen=True, slots=True)
class Rung:
    """This tells a policy about one size of the model, and how much training the budget buys it.

    Attributes:
        description: The size in words, such as "half the channels".
        params: Its number of parameters.
        cost: The FLOPs of one of its batches, as a share of the whole model's.
        time: An estimate of that batch's time, as a share of the whole model's.
        batches: How many batches the whole budget buys it.
        examples: How many examples those batches hold.
        targets: How many predictions they ask for. A language model makes one for each token.
        epochs: How many passes over the training data they make, or None if that is not known.
    """

    description: str
    params: int
    cost: float
    time: float
    batches: float
    examples: float
    targets: float
    epochs: float | None


@dataclass(frozen=True, slots=True)
class Metrics:
    """These are the results of evaluating a model on one split of the data."""

    loss: float
    quality: float  # in points; see Measure
    metric: float | None = None  # the value of the user's `metric` function


@dataclass(frozen=True, slots=True)
class SeedMetrics:
    """These measure one seed (added module): its size, gradients and effect when ablated."""

    host_param_count: int = 0
    seed_param_count: int = 0
    counterfactual_contribution: float | None = None  # quality lost when alpha is forced to 0
    loss_contribution: float | None = None  # loss added when alpha is forced to 0
    contribution_change: float = 0.0
    quality_since_germination: float = 0.0
    seed_gradient_norm: float | None = None
    seed_gradient_norm_ratio: float | None = None  # divided by the host's gradient norm
    seed_weight_norm: float | None = None


@dataclass(frozen=True, slots=True)
class SeedStateReport:
    """This is a policy's snapshot of a layer that can take a module (a slot), and of that module.

    Attributes:
        slot: The slot's name.
        stage: Its stage in the lifecycle.
        width: The number of channels at the slot.
        blueprint: The seed's blueprint. Like `style`, it is None in an empty slot.
        alpha: The seed's weight, which moves towards `alpha_target`.
        age: Steps since germination.
        steps_in_stage: Steps since the stage began.
        metrics: `seed_param_count` and `quality_since_germination`; and, None until measured,
            `counterfactual_contribution`, `loss_contribution`, `seed_gradient_norm` and
            `seed_weight_norm`.
        cost: What the seed adds to training, as a share of the ungrown host's compute.
        prices: What a new seed would add to that compute, by blueprint.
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
    gate_open: bool = False  # whether the seed may move on to its next stage
    metrics: SeedMetrics = field(default_factory=SeedMetrics)
    cost: float = 0.0
    prices: Mapping[str, float] = field(default_factory=dict)
    barred: tuple[str, ...] = ()
    surroundings: Surroundings = field(default_factory=Surroundings)
    candidates: Mapping[str, Candidate] = field(default_factory=dict)


Reports = Mapping[str, SeedStateReport]  # by slot


@dataclass(frozen=True, slots=True)
class StageChange:
    """This records that an added module changed stage, such as from training to blending."""

    slot: str
    seed_id: str
    blueprint: str
    before: SeedStage
    after: SeedStage


def rent(params: int, host_params: int, weight: float) -> float:
    """Return the score penalty for added parameters: `weight` for each doubling of model size."""
    return weight * math.log2(max(params / host_params, 1))
