"""This module computes the policy's inputs for each kind of module and layer it could follow.

Features have no units and counts saturate, so no model is far out of range. docs/features.md lists
them.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from esper.leyline.actions import WAKE
from esper.leyline.layouts import TOPOLOGIES
from esper.leyline.reports import Candidate, PathSummary, Reports, SeedStateReport
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import ordered_slots
from esper.tamiyo.features import (
    BUDGET_FEATURES,
    HOST_FEATURES,
    SIZE_FEATURES,
    SLOT_FEATURES,
    TELEMETRY_FEATURES,
    Feature,
    SlotFeatures,
    finite,
    in_nats,
    observe_offer,
)
from esper.tamiyo.space import ActionSpace
from esper.tamiyo.users import UsersFeature

# Each row begins with two flags: its slot exists, and its pair exists. Both are 0 in padding.
MARKS = 2


class Pair(NamedTuple):
    """This is one option, a kind of module after one layer, from which policy inputs are made."""

    signals: TrainingSignals
    slot: SeedStateReport
    seed: Candidate
    price: float


def _saturate(count: float, half: float) -> float:
    """Map a count to the range 0..1, reaching 0.5 at `half`."""
    return count / (count + half)


def _log_ratio(first: float, second: float) -> float:
    """Return the logarithm of `first / second`, squashed to the range -1..1."""
    return math.tanh((math.log(max(first, 1e-9)) - math.log(max(second, 1e-9))) / 4)


def _examples_left(signals: TrainingSignals, per: float) -> float:
    """Return log(training examples left in the compute budget / `per`), squashed to -1..1.

    It is 0 while the budget is unknown, as it is before the first step of a user's own loop.
    """
    metrics = signals.metrics
    left = (metrics.planned_flops - metrics.twin_flops) / metrics.flops
    return _log_ratio(left, per) if metrics.planned_flops else 0.0


def _generalisation_gap(signals: TrainingSignals, _reports: Reports) -> float:
    return _log_ratio(signals.metrics.val_loss, signals.metrics.train_loss)


def _worth_of_compute(signals: TrainingSignals, reports: Reports) -> float:
    """Estimate how much the validation score would rise if training ran for twice as long."""
    trend = math.sinh(HOST_FEATURES["quality_trend"](signals, reports))
    return math.asinh(trend * signals.metrics.step)


def _select(table: dict[str, Callable[..., float]], names: str) -> dict[str, Callable[..., float]]:
    return {name: table[name] for name in names.split()}


def _path_features(name: str, of: Callable[..., PathSummary]) -> dict[str, Callable[..., float]]:
    return {
        f"{name}.layers": lambda x: _saturate(of(x).layers, 4),
        f"{name}.unskipped": lambda x: of(x).unskipped / max(of(x).layers, 1),
        f"{name}.norms": lambda x: _saturate(of(x).norms, max(of(x).layers, 1)),
        f"{name}.activations": lambda x: _saturate(of(x).activations, max(of(x).layers, 1)),
        f"{name}.reach": lambda x: _saturate(of(x).reach, 0.5),
        f"{name}.pooled": lambda x: _saturate(of(x).pooled, 4),
    }


def _depth(report: SeedStateReport) -> float:
    before, after = report.surroundings.before.layers, report.surroundings.after.layers
    return before / max(before + after, 1)


def _is_topology(name: str) -> Callable[[SeedStateReport], float]:
    return lambda report: report.surroundings.topology == name


HOST: dict[str, Feature] = {
    **_select(HOST_FEATURES, "progress train_loss val_loss loss_trend quality growth"),
    **_select(HOST_FEATURES, "quality_change quality_trend below_best seeds_used"),
    **_select(BUDGET_FEATURES, "slowdown"),
    "gap": _generalisation_gap,
    "plain_loss": lambda s, _: s.metrics.units.is_plain_loss,
    "loss_left": lambda s, _: _log_ratio(s.metrics.val_loss, s.initial_loss),
    "loss_pace": lambda s, _: _log_ratio(s.metrics.val_loss, s.loss_history[-3:][0]),
    "worth_of_compute": _worth_of_compute,
    "examples_left": lambda s, _: _examples_left(s, 30_000),
    "examples_left_per_parameter": lambda s, _: _examples_left(s, s.metrics.params),
}
SLOT: SlotFeatures = {
    **_select(SLOT_FEATURES, "dormant training blending holding fossilized clearing"),
    **_select(SLOT_FEATURES, "alpha contribution"),
    **_select(TELEMETRY_FEATURES, "loss_contribution"),
    "cost": lambda r: _saturate(r.cost, 0.5),
    **{name: _is_topology(name) for name in TOPOLOGIES},
    "depth": _depth,
    "channels": lambda r: _saturate(r.width, 32),
    "channels_per_output": lambda r: _log_ratio(r.width, r.surroundings.after.width or r.width),
    "positions": lambda r: _saturate(math.log2(r.surroundings.positions), 4),
    "compression": lambda r: _log_ratio(r.surroundings.compression, 1),
    "frozen": lambda r: r.surroundings.is_frozen,
    "bypassed": lambda r: r.surroundings.is_bypassed,
    **_path_features("before", lambda r: r.surroundings.before),
    **_path_features("after", lambda r: r.surroundings.after),
}
PAIR: dict[str, Callable[[Pair], float]] = {
    "price": lambda p: _saturate(p.price, 0.5),
    "size": lambda p: _saturate(p.seed.params, p.signals.metrics.params),
    "density": lambda p: _log_ratio(p.seed.params, p.slot.width**2),
    "initial_change": lambda p: _saturate(p.seed.initial_change, 0.5),
    **_path_features("seed", lambda p: p.seed.body),
}
FEATURES = (*HOST, *SLOT, *PAIR)


def space_of(reports: Reports, wakes: bool = False) -> ActionSpace:
    """Return a model's action space: the layers that a module can follow, and the module kinds."""
    names = dict.fromkeys(name for report in reports.values() for name in report.candidates)
    # A model that can take no seed still needs one column, which is never legal.
    return ActionSpace(ordered_slots(reports), tuple(names) or (WAKE,), wakes)


def observe(
    signals: TrainingSignals,
    reports: Reports,
    names: Sequence[str],
    users: Sequence[UsersFeature] = (),
) -> list[list[list[float]]]:
    """Return the policy's input vector for each kind of module at each layer it could follow.

    The shape is (slots, blueprints, MARKS + features). The host's features come first, then the
    slot's, then the user's, then the pair's.
    """
    of_host = HOST | SIZE_FEATURES
    if signals.metrics.is_offer:
        shown = observe_offer(signals, [name for name in names if name in of_host])
        return [[[1.0, 1.0, *shown, *[0.0] * (len(names) + len(users) - len(shown))]]] * len(
            reports
        )
    signals, reports = in_nats(signals, reports)
    host = [of_host[name](signals, reports) for name in names if name in of_host]
    of_pairs, space = [PAIR[name] for name in names if name in PAIR], space_of(reports)

    def rows(report: SeedStateReport) -> list[list[float]]:
        own = [SLOT[name](report) for name in names if name in SLOT]
        own += [each.for_slot(report.slot)(signals, reports) for each in users]
        around = finite([*host, *own])
        return [[1.0, *row(report, name, around)] for name in space.blueprints]

    def row(report: SeedStateReport, name: str, around: list[float]) -> list[float]:
        if name not in report.candidates:
            return [0.0, *around, *[0.0] * len(of_pairs)]
        pair = Pair(signals, report, report.candidates[name], report.prices[name])
        return [1.0, *around, *finite(read(pair) for read in of_pairs)]

    return [rows(reports[slot]) for slot in space.slots]
