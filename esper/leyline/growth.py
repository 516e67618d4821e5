"""One model's growth, step by step, as its owner is told of it."""

from dataclasses import dataclass

from esper.leyline.traces import HostState, Step


@dataclass(frozen=True)
class StepRecord:
    """A step's decision, and how things stood when the step was over."""

    step: int
    action: dict[str, str | float]
    reason: str
    confidence: float
    train_loss: float
    val_loss: float
    val_quality: float
    params: int
    seeds: dict[str, dict[str, str | float]]  # by slot: blueprint, stage and alpha
    rolled_back: bool


def step_record(step: Step, after: HostState) -> StepRecord:
    decision, metrics = step.decision, after.signals.metrics
    return StepRecord(
        step=metrics.step - 1,
        action=decision.action.to_dict(),
        reason=decision.reason,
        confidence=decision.confidence,
        train_loss=metrics.train_loss,
        val_loss=metrics.val_loss,
        val_quality=metrics.val_quality,
        params=metrics.params,
        seeds={
            slot: {"blueprint": seed.blueprint, "stage": seed.stage.name, "alpha": seed.alpha}
            for slot, seed in after.reports.items()
            if seed.blueprint
        },
        rolled_back=step.rolled_back,
    )
