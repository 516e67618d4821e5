"""This module computes a policy's input features: losses, progress and added modules' state.

docs/features.md lists them.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from esper.leyline.actions import BlendStyle
from esper.leyline.measures import POINTS_PER_NAT, Units
from esper.leyline.reports import Reports, Rung, SeedMetrics, SeedStateReport
from esper.leyline.rules import seed_count
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import SLOT_ORDER, ordered_slots
from esper.leyline.stages import SeedStage

Feature = Callable[[TrainingSignals, Reports], float]
Features = Sequence[str | Feature]  # a built-in feature is given by its name
SlotFeatures = dict[str, Callable[[SeedStateReport], float]]

_SLOTS = ordered_slots(SLOT_ORDER)  # all three, enabled or not, in the order of the masks


def _squash(value: float | None) -> float:
    """Compress a value with asinh, which is linear near 0 and logarithmic beyond. None gives 0."""
    return math.asinh(value or 0.0)


def _log(value: float | None) -> float:
    return 0.0 if value is None else math.log10(max(value, 1e-6))


def _mean_change(history: Sequence[float], steps: int) -> float:
    """Return the mean change per step over the last `steps` values of a metric's history."""
    steps = min(steps, len(history) - 1)
    return (history[-1] - history[-1 - steps]) / steps if steps else 0.0


def _quality_as_probability(quality: float) -> float:
    """Map a model's score to 0..1: its accuracy as a fraction or, for a loss, exp(-loss)."""
    return quality / 100 if quality >= 0 else math.exp(quality / POINTS_PER_NAT)


def _relative_to_initial_loss(value: float, signals: TrainingSignals) -> float:
    return value / max(abs(signals.initial_loss), 1e-8)


def _planned_examples(signals: TrainingSignals) -> float:
    """Return how many examples the model would see in its whole run if nothing were added."""
    return signals.metrics.planned_flops / signals.metrics.host_flops


HOST_FEATURES: dict[str, Feature] = {
    "progress": lambda s, _: s.metrics.step / s.metrics.episode_length,
    "steps_left": lambda s, _: math.log1p(s.metrics.episode_length - s.metrics.step),
    "train_loss": lambda s, _: _squash(_relative_to_initial_loss(s.metrics.train_loss, s)),
    "val_loss": lambda s, _: _squash(_relative_to_initial_loss(s.metrics.val_loss, s)),
    "loss_trend": lambda s, _: _squash(
        10 * _relative_to_initial_loss(_mean_change(s.loss_history, 5), s)
    ),
    "quality": lambda s, _: _quality_as_probability(s.metrics.val_quality),
    "quality_change": lambda s, _: _squash(_mean_change(s.quality_history, 1)),
    "quality_trend": lambda s, _: _squash(_mean_change(s.quality_history, 5)),
    "below_best": lambda s, _: _squash(s.best_quality - s.metrics.val_quality),
    "plateau_steps": lambda s, _: math.log1p(s.plateau_steps),
    "stable": lambda s, _: s.is_stable,
    "host_size": lambda s, _: math.log10(s.metrics.host_params) / 4,
    "growth": lambda s, _: math.log2(s.metrics.params / s.metrics.host_params),
    "seeds_used": lambda s, reports: seed_count(reports) / s.metrics.max_seeds,
}

SLOT_FEATURES: SlotFeatures = {
    "dormant": lambda r: r.stage is SeedStage.DORMANT,
    "germinated": lambda r: r.stage is SeedStage.GERMINATED,
    "training": lambda r: r.stage is SeedStage.TRAINING,
    "blending": lambda r: r.stage is SeedStage.BLENDING,
    "holding": lambda r: r.stage is SeedStage.HOLDING,
    "fossilized": lambda r: r.stage is SeedStage.FOSSILIZED,
    "clearing": lambda r: r.stage >= SeedStage.PRUNED,
    "width": lambda r: math.log2(r.width) / 5,
    "alpha": lambda r: r.alpha,
    "alpha_target": lambda r: r.alpha_target,
    "seed_size": lambda r: math.log1p(r.metrics.seed_param_count / r.width) / 3,
    "contribution": lambda r: _squash(r.metrics.counterfactual_contribution),
}

TELEMETRY_FEATURES: SlotFeatures = {
    "gradient_norm": lambda r: _log(r.metrics.seed_gradient_norm),
    "gradient_ratio": lambda r: _log(r.metrics.seed_gradient_norm_ratio),
    "weight_norm": lambda r: _log(r.metrics.seed_weight_norm),
    "age": lambda r: math.log1p(r.age),
    "steps_in_stage": lambda r: math.log1p(r.steps_in_stage),
    "quality_since_germination": lambda r: _squash(r.metrics.quality_since_germination),
    "contribution_change": lambda r: _squash(r.metrics.contribution_change),
    "loss_contribution": lambda r: _squash(r.metrics.loss_contribution),
    "multiplies": lambda r: r.style is BlendStyle.LINEAR_MULTIPLY,
    "gated": lambda r: r.style is BlendStyle.GATED_GATE,
}


# A compute budget adds these features and, for each slot, `cost` and each blueprint's `price`.
BUDGET_FEATURES: dict[str, Feature] = {
    "budget": lambda s, _: math.log1p(s.metrics.planned_flops / 1e9) / 5,
    "budget_in_examples": lambda s, _: math.log1p(_planned_examples(s) / 1e3) / 5,
    "examples_per_parameter": lambda s, _: math.log1p(_planned_examples(s) / s.metrics.host_params),
    "slowdown": lambda s, _: math.log2(s.metrics.flops / s.metrics.host_flops),
}


def _of_next_rung(read: Callable[[Rung, float], float]) -> Feature:
    """Make a feature of the size that waking would give, from it and the share of budget left."""

    def feature(signals: TrainingSignals, _reports: Reports) -> float:
        now = signals.metrics
        left = max(1 - now.step / now.episode_length, 0.01)
        return read(now.ladder[now.rung - 1], left) if now.rung else 0.0

    return feature


# A model that may start small adds these. They are all that an offer of a starting size shows.
# They come first in an observation, in this order, which its normaliser relies on.
SIZE_FEATURES: dict[str, Feature] = {
    "size.is_offer": lambda s, _: s.metrics.is_offer,
    "size.is_whole": lambda s, _: s.metrics.rung == 0,
    "size.cost": _of_next_rung(lambda rung, _: math.log10(rung.cost)),
    "size.params": _of_next_rung(lambda rung, _: math.log10(rung.params / 1e4)),
    "size.batches": _of_next_rung(lambda rung, left: _log(left * rung.batches / 1e3)),
    "size.epochs": _of_next_rung(lambda rung, left: math.log1p(left * (rung.epochs or 0))),
    "size.targets_per_parameter": _of_next_rung(lambda r, left: _log(left * r.targets / r.params)),
    "size.targets_per_example": _of_next_rung(lambda r, _: math.log10(r.targets / r.examples)),
}


def feature_names(
    use_telemetry: bool = True, priced: Sequence[str] = (), wakes: bool = False
) -> list[str]:
    """Return the names of the LSTM policy's built-in input features, in observation order.

    Under a compute budget, `priced` names the blueprints whose costs the policy also observes.
    """
    tables = (SLOT_FEATURES, TELEMETRY_FEATURES) if use_telemetry else (SLOT_FEATURES,)
    names = [*HOST_FEATURES, *(f"{s}.{name}" for table in tables for s in _SLOTS for name in table)]
    if priced:
        costs = ["cost", *(f"price.{blueprint}" for blueprint in priced)]
        names += [*BUDGET_FEATURES, *(f"{slot}.{name}" for slot in _SLOTS for name in costs)]
    return [*SIZE_FEATURES, *names] if wakes else names


def without_costs(names: Sequence[str]) -> list[str]:
    """Return the names of a policy's features, without those about the budget, costs or sizes."""
    of_slots = tuple(f"{slot}.{name}" for slot in _SLOTS for name in ("cost", "price."))
    of_host = BUDGET_FEATURES | SIZE_FEATURES
    return [name for name in names if name not in of_host and not name.startswith(of_slots)]


def observe(signals: TrainingSignals, reports: Reports, features: Features) -> list[float]:
    """Return a policy's input vector: each named feature, computed from a model's training."""
    if signals.metrics.is_offer:
        return observe_offer(signals, features)
    signals, reports = in_nats(signals, reports)
    readers = [_feature(each) if isinstance(each, str) else each for each in features]
    return finite([read(signals, reports) for read in readers])


def observe_offer(signals: TrainingSignals, features: Features) -> list[float]:
    """Return the input vector for an offer of a starting size, with 0 for what is not measured."""
    readers = (SIZE_FEATURES.get(each) if isinstance(each, str) else None for each in features)
    return finite(read(signals, {}) if read else 0.0 for read in readers)


def reads_sizes(names: Features) -> bool:
    """Tell whether a network with these features chooses its model's size."""
    return any(isinstance(name, str) and name in SIZE_FEATURES for name in names)


def finite(values: Iterable[float]) -> list[float]:
    """Return the values with 0 for NaN and infinity, which a newly added module can produce."""
    return [value if math.isfinite(value) else 0.0 for value in map(float, values)]


@cache
def _feature(name: str) -> Feature:
    if of_host := (HOST_FEATURES | BUDGET_FEATURES | SIZE_FEATURES).get(name):
        return of_host
    slot, _, name = name.partition(".")
    read = _slot_feature(name)
    return lambda _, reports: read(reports[slot]) if slot in reports else 0.0


def _slot_feature(name: str) -> Callable[[SeedStateReport], float]:
    if name == "cost":
        return lambda r: math.log1p(r.cost)
    if name.startswith("price."):
        return lambda r: math.log1p(r.prices.get(name.removeprefix("price."), 0.0))
    if of_seed := TELEMETRY_FEATURES.get(name):
        return lambda r: of_seed(r) if r.seed_id else 0.0
    return SLOT_FEATURES[name]


def in_nats(signals: TrainingSignals, reports: Reports) -> tuple[TrainingSignals, Reports]:
    """Return copies of the training metrics, with losses and scores on a cross-entropy's scale."""
    metrics, units = signals.metrics, signals.metrics.units
    if units == Units():
        return signals, reports
    metrics = replace(
        metrics,
        train_loss=metrics.train_loss / units.loss,
        val_loss=metrics.val_loss / units.loss,
        val_quality=metrics.val_quality / units.quality,
        units=Units(is_plain_loss=units.is_plain_loss),
    )
    signals = replace(
        signals,
        metrics=metrics,
        loss_history=tuple(each / units.loss for each in signals.loss_history),
        quality_history=tuple(each / units.quality for each in signals.quality_history),
        initial_loss=signals.initial_loss / units.loss,
        best_quality=signals.best_quality / units.quality,
    )
    return signals, {
        slot: replace(report, metrics=_rescaled_seed_metrics(report.metrics, units))
        for slot, report in reports.items()
    }


def _rescaled_seed_metrics(seed: SeedMetrics, units: Units) -> SeedMetrics:
    def per(value: float | None, unit: float) -> float | None:
        return None if value is None else value / unit

    return replace(
        seed,
        counterfactual_contribution=per(seed.counterfactual_contribution, units.quality),
        contribution_change=seed.contribution_change / units.quality,
        quality_since_germination=seed.quality_since_germination / units.quality,
        loss_contribution=per(seed.loss_contribution, units.loss),
        seed_gradient_norm=per(seed.seed_gradient_norm, units.loss),
    )
