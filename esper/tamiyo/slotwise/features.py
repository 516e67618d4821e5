"""What she sees of each pair of a slot and a blueprint. See docs/features.md.

No feature has a unit, and counts level off, so that no model is far out of range.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from esper.leyline.layouts import TOPOLOGIES
from esper.leyline.reports import Candidate, PathSummary, Reports, SeedStateReport
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import ordered_slots
from esper.tamiyo.features import (
    BUDGET_FEATURES,
    HOST_FEATURES,
    SLOT_FEATURES,
    TELEMETRY_FEATURES,
    Feature,
    SlotFeatures,
    finite,
    in_nats,
)
from esper.tamiyo.space import ActionSpace

MARKS = 2  # a row begins with whether there is such a slot, and such a pair; padding has neither


class Pair(NamedTuple):
    signals: TrainingSignals
    slot: SeedStateReport
    seed: Candidate
    price: float


def _level(count: float, half: float) -> float:
    """From 0 towards 1, and halfway at `half`."""
    return count / (count + half)


def _ratio(first: float, second: float) -> float:
    """Its logarithm, from -1 to 1."""
    return math.tanh((math.log(max(first, 1e-9)) - math.log(max(second, 1e-9))) / 4)


def _examples_left(signals: TrainingSignals, per: float) -> float:
    """In a user's own loop, the budget is not known before the first step."""
    metrics = signals.metrics
    left = (metrics.planned_flops - metrics.twin_flops) / metrics.flops
    return _ratio(left, per) if metrics.planned_flops else 0.0


def _gap(signals: TrainingSignals, _reports: Reports) -> float:
    return _ratio(signals.metrics.val_loss, signals.metrics.train_loss)


def _worth_of_compute(signals: TrainingSignals, reports: Reports) -> float:
    """What training for twice as long would add, at the latest pace."""
    trend = math.sinh(HOST_FEATURES["quality_trend"](signals, reports))
    return math.asinh(trend * signals.metrics.step)


def _shared(table: dict[str, Callable[..., float]], names: str) -> dict[str, Callable[..., float]]:
    return {name: table[name] for name in names.split()}


def _path(name: str, of: Callable[..., PathSummary]) -> dict[str, Callable[..., float]]:
    return {
        f"{name}.layers": lambda x: _level(of(x).layers, 4),
        f"{name}.unskipped": lambda x: of(x).unskipped / max(of(x).layers, 1),
        f"{name}.norms": lambda x: _level(of(x).norms, max(of(x).layers, 1)),
        f"{name}.activations": lambda x: _level(of(x).activations, max(of(x).layers, 1)),
        f"{name}.reach": lambda x: _level(of(x).reach, 0.5),
        f"{name}.pooled": lambda x: _level(of(x).pooled, 4),
    }


def _depth(report: SeedStateReport) -> float:
    before, after = report.surroundings.before.layers, report.surroundings.after.layers
    return before / max(before + after, 1)


def _is_topology(name: str) -> Callable[[SeedStateReport], float]:
    return lambda report: report.surroundings.topology == name


HOST: dict[str, Feature] = {
    **_shared(HOST_FEATURES, "progress train_loss val_loss loss_trend quality growth"),
    **_shared(HOST_FEATURES, "quality_change quality_trend below_best seeds_used"),
    **_shared(BUDGET_FEATURES, "slowdown"),
    "gap": _gap,
    "plain_loss": lambda s, _: s.metrics.units.is_plain_loss,
    "loss_left": lambda s, _: _ratio(s.metrics.val_loss, s.initial_loss),
    "loss_pace": lambda s, _: _ratio(s.metrics.val_loss, s.loss_history[-3:][0]),
    "worth_of_compute": _worth_of_compute,
    "examples_left": lambda s, _: _examples_left(s, 30_000),
    "examples_left_per_parameter": lambda s, _: _examples_left(s, s.metrics.params),
}
SLOT: SlotFeatures = {
    **_shared(SLOT_FEATURES, "dormant training blending holding fossilized clearing"),
    **_shared(SLOT_FEATURES, "alpha contribution"),
    **_shared(TELEMETRY_FEATURES, "loss_contribution"),
    "cost": lambda r: _level(r.cost, 0.5),
    **{name: _is_topology(name) for name in TOPOLOGIES},
    "depth": _depth,
    "channels": lambda r: _level(r.width, 32),
    "channels_per_output": lambda r: _ratio(r.width, r.surroundings.after.width or r.width),
    "positions": lambda r: _level(math.log2(r.surroundings.positions), 4),
    "compression": lambda r: _ratio(r.surroundings.compression, 1),
    "frozen": lambda r: r.surroundings.is_frozen,
    "bypassed": lambda r: r.surroundings.is_bypassed,
    **_path("before", lambda r: r.surroundings.before),
    **_path("after", lambda r: r.surroundings.after),
}
PAIR: dict[str, Callable[[Pair], float]] = {
    "price": lambda p: _level(p.price, 0.5),
    "size": lambda p: _level(p.seed.params, p.signals.metrics.params),
    "density": lambda p: _ratio(p.seed.params, p.slot.width**2),
    "initial_change": lambda p: _level(p.seed.initial_change, 0.5),
    **_path("seed", lambda p: p.seed.body),
}
FEATURES = (*HOST, *SLOT, *PAIR)


def space_of(reports: Reports) -> ActionSpace:
    names = dict.fromkeys(name for report in reports.values() for name in report.candidates)
    return ActionSpace(ordered_slots(reports), tuple(names))


def observe(
    signals: TrainingSignals, reports: Reports, names: Sequence[str]
) -> list[list[list[float]]]:
    """(slots, blueprints, MARKS + features). The host's come first, and the pair's last."""
    signals, reports = in_nats(signals, reports)
    host = [HOST[name](signals, reports) for name in names if name in HOST]
    of_pairs, space = [PAIR[name] for name in names if name in PAIR], space_of(reports)

    def rows(report: SeedStateReport) -> list[list[float]]:
        around = finite([*host, *(SLOT[name](report) for name in names if name in SLOT)])
        return [[1.0, *row(report, name, around)] for name in space.blueprints]

    def row(report: SeedStateReport, name: str, around: list[float]) -> list[float]:
        if name not in report.candidates:
            return [0.0, *around, *[0.0] * len(of_pairs)]
        pair = Pair(signals, report, report.candidates[name], report.prices[name])
        return [1.0, *around, *finite(read(pair) for read in of_pairs)]

    return [rows(reports[slot]) for slot in space.slots]
