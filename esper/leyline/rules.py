"""This module decides which actions are legal, for both the action masks and the model."""

from dataclasses import dataclass, field
from typing import Any

from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.reports import Reports
from esper.leyline.stages import MIN_PRUNE_AGE, SeedStage

_STAGES_FOR = {
    LifecycleOp.GERMINATE: (SeedStage.DORMANT,),
    LifecycleOp.ADVANCE: (SeedStage.GERMINATED, SeedStage.TRAINING, SeedStage.BLENDING),
    LifecycleOp.SET_ALPHA_TARGET: (SeedStage.BLENDING, SeedStage.HOLDING),
    LifecycleOp.FOSSILIZE: (SeedStage.HOLDING,),
    LifecycleOp.PRUNE: tuple(stage for stage in SeedStage if stage.is_live),
}


@dataclass(frozen=True)
class LifecycleRules:
    """These rules limit how many modules a model may gain, and say how they change stage."""

    max_seeds: int | None = None
    auto_advance: bool = True
    strict_gates: bool = False
    max_params: int | None = None  # of the host and all its seeds together
    max_flops: float | None = None  # of the host and all its seeds, for one example at inference
    blueprint_kwargs: dict[str, dict[str, Any]] = field(default_factory=dict)  # by blueprint
    unseen_rate: float | None = None  # a factor on the learning rate; see unseen_rate_under
    adds_modules: bool = True


def unseen_rate_under(budget: str, chosen: float | None = None) -> float:
    """Return the multiplier on a new module's learning rate while the model ignores its output.

    In that stage the seed is unseen: its output does not reach the loss, so it repeats the same
    correction at every batch. At the full learning rate it overshoots, and the host spends compute
    on recovering. Policies trained under `budget=batches` expect the full learning rate.
    """
    usual = 0.02 if budget == "compute" else 1.0
    return usual if chosen is None else chosen


def refusal(op: LifecycleOp, slot: str, reports: Reports, max_seeds: int) -> str | None:
    """Return why an operation, such as adding a module, is illegal at a layer now, or None."""
    if op is LifecycleOp.WAIT:
        return None
    if slot not in reports:
        return f"there is no slot {slot!r}; the slots are {', '.join(reports)}"
    report = reports[slot]
    if report.stage not in _STAGES_FOR[op]:
        needed = " or ".join(stage.name for stage in _STAGES_FOR[op])
        return f"slot {slot} is {report.stage.name}, and {op} needs {needed}"
    if op is LifecycleOp.GERMINATE and seed_count(reports) >= max_seeds:
        return f"the host has reached max_seeds={max_seeds}"
    # With advance=auto a seed has already gone through any open gate, so ADVANCE is never legal.
    if op in (LifecycleOp.ADVANCE, LifecycleOp.FOSSILIZE) and not report.gate_open:
        return f"the gate out of {report.stage.name} in slot {slot} is closed"
    if op is LifecycleOp.PRUNE and report.age < MIN_PRUNE_AGE:
        return f"the seed in slot {slot} is too young to prune"
    return None


def action_refusal(action: FactoredAction, reports: Reports, max_seeds: int) -> str | None:
    """Return why an action's operation or kind of module is illegal now, or None if legal."""
    if action.wakes:  # which takes no slot
        return None
    if reason := refusal(action.op, action.slot, reports, max_seeds):
        return reason
    barred = reports[action.slot].barred if action.op is LifecycleOp.GERMINATE else ()
    if action.blueprint not in barred:
        return None
    return (
        f"{action.blueprint} is for another layout than slot {action.slot}'s, would read across "
        "padding or a cache that it has no access to, or was not recorded there. "
        f"That slot bars {', '.join(barred)}"
    )


def size_refusal(action: FactoredAction, can_wake: bool, adds_modules: bool) -> str | None:
    """Return why waking, or adding a module, is illegal at the model's size, or None if it is not.

    Seeds go on only once all of the model's own parts are awake.
    """
    if action.wakes:
        return None if can_wake else "no part of the model is dormant"
    if action.op is not LifecycleOp.GERMINATE:
        return None
    if not adds_modules:
        return "add_modules is false"
    return "a seed must wait until the whole model is awake" if can_wake else None


def seed_count(reports: Reports) -> int:
    """Count the added modules (seeds) that the model currently holds."""
    return sum(report.stage.has_seed for report in reports.values())
