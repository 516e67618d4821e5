"""One model's growth, step by step, as its owner is told of it."""

from dataclasses import dataclass

from esper.leyline.traces import HostState, Step


@dataclass(frozen=True)
class StepRecord:
    """A step's decision, and how things stood when the step was over.

    Attributes:
        step: From 0, as in a recipe.
        action: The op, and the heads that count for it.
        reason: Why the policy chose it.
        confidence: The chance that the policy gave its op.
        train_loss: The mean over the step's batches.
        val_loss: The mean over the validation data.
        val_quality: Accuracy from 0 to 100, or else 100 times the negative loss.
        params: The host's parameters, and those of seeds with alpha above 0.
        seeds: By slot, its seed's `blueprint`, `stage` and `alpha`.
        rolled_back: Whether the step diverged, and was undone.
        train_flops: What training has cost so far, with every seed that ran.
        twin_flops: What the ungrown model would have spent by then.
        val_metric: Your `metric`, over all the validation data, if you gave one.
    """

    step: int
    action: dict[str, str | float]
    reason: str
    confidence: float
    train_loss: float
    val_loss: float
    val_quality: float
    params: int
    seeds: dict[str, dict[str, str | float]]
    rolled_back: bool
    train_flops: float | None = None  # None in a model that was saved in format 1
    twin_flops: float | None = None
    val_metric: float | None = None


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
        train_flops=metrics.train_flops,
        twin_flops=metrics.twin_flops,
        val_metric=metrics.val_metric,
    )
