"""This module tracks a model's validation metrics, to tell a policy when training plateaus."""

from dataclasses import dataclass, field

from esper.leyline.reports import Reports
from esper.leyline.signals import StepMetrics, TrainingSignals
from esper.leyline.slots import ordered_slots
from esper.leyline.stages import InvalidStateMachineError

HISTORY = 6


@dataclass
class SignalTracker:
    """A tracker follows a model's metrics, and detects when its training plateaus or is stable."""

    plateau_threshold: float = 0.5  # a step that adds fewer points than this is on a plateau
    stable_threshold: float = 0.03  # a step that cuts the loss by less than this share is calm
    stable_steps: int = 2  # after this many calm steps in a row, `is_stable` stays true
    _last: TrainingSignals | None = field(default=None, init=False)
    _calm_steps: int = field(default=0, init=False)

    def update(self, metrics: StepMetrics, reports: Reports) -> TrainingSignals:
        """Record a step's metrics, and return their history, plateau length and stability."""
        signals = self.peek(metrics, reports)
        self._calm_steps = self._calm_steps_after(metrics)
        self._last = signals
        return signals

    def peek(self, metrics: StepMetrics, reports: Reports) -> TrainingSignals:
        """Return the loss history and plateau status given a new step, without recording it."""
        loss, quality, last = metrics.val_loss, metrics.val_quality, self._last
        live = rank_live_slots(reports)
        if last is None:
            return TrainingSignals(metrics, (loss,), (quality,), loss, quality, 0, False, live)
        flat = quality - last.metrics.val_quality < self.plateau_threshold * metrics.units.quality
        return TrainingSignals(
            metrics,
            loss_history=(*last.loss_history, loss)[-HISTORY:],
            quality_history=(*last.quality_history, quality)[-HISTORY:],
            initial_loss=last.initial_loss,
            best_quality=max(last.best_quality, quality),
            plateau_steps=last.plateau_steps + 1 if flat else 0,
            is_stable=last.is_stable or self._calm_steps_after(metrics) >= self.stable_steps,
            live_slots=live,
        )

    def _calm_steps_after(self, metrics: StepMetrics) -> int:
        if self._last is None:
            return 0
        before = self._last.metrics.val_loss
        calm = 0 <= before - metrics.val_loss <= self.stable_threshold * abs(before)
        return self._calm_steps + 1 if calm else 0


def rank_live_slots(reports: Reports) -> tuple[str, ...]:
    """Return the layers whose added module is not yet kept or removed, latest stage first.

    The order is by latest stage, then highest alpha, then lowest contribution.
    """
    ids = [report.seed_id for report in reports.values() if report.seed_id is not None]
    if len(set(ids)) < len(ids):
        raise InvalidStateMachineError(f"Duplicate seed id among {ids}.")

    def rank(slot: str) -> tuple[float, ...]:
        report = reports[slot]
        return -report.stage, -report.alpha, report.metrics.counterfactual_contribution or 0.0

    live = (slot for slot in ordered_slots(reports) if reports[slot].stage.is_live)
    return tuple(sorted(live, key=rank))
