"""A host's state as it would read if its loss were a cross-entropy, whatever its real units."""

from dataclasses import replace

from esper.leyline.measures import Units
from esper.leyline.reports import Reports, SeedMetrics
from esper.leyline.signals import TrainingSignals


def in_nats(signals: TrainingSignals, reports: Reports) -> tuple[TrainingSignals, Reports]:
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
        slot: replace(report, metrics=_seeds(report.metrics, units))
        for slot, report in reports.items()
    }


def _seeds(seed: SeedMetrics, units: Units) -> SeedMetrics:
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
