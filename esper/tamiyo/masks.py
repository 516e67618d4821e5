"""This module computes the action masks, which tell a policy which actions are legal now."""

from collections.abc import Mapping
from dataclasses import dataclass

from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.reports import Reports
from esper.leyline.rules import action_refusal, refusal, size_refusal
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import ordered_slots


@dataclass(frozen=True)
class ActionMasks:
    """These masks tell a policy which actions are legal at this step.

    Attributes:
        slots_for: For each op, the slots where it is legal.
        over_budget: The pairs of a slot and a blueprint that would make the model too large.
        barred: The pairs that are never legal, since the blueprint does not suit the slot.
        can_wake: Whether some of the model's own parts are dormant. No seed is legal until none is.
        adds_modules: Whether the run allows seeds at all.
    """

    slots_for: Mapping[LifecycleOp, tuple[str, ...]]
    over_budget: frozenset[tuple[str, str]] = frozenset()
    barred: frozenset[tuple[str, str]] = frozenset()
    can_wake: bool = False
    adds_modules: bool = True

    def allows(self, action: FactoredAction) -> bool:
        """Tell whether an action is legal."""
        if action.op == LifecycleOp.WAIT:
            return True
        if action.wakes:
            return self.can_wake
        return action.slot in self.slots_for[action.op] and self.affords(
            action.slot, action.blueprint
        )

    def affords(self, slot: str, blueprint: str) -> bool:
        """Tell whether a kind of module may be added after a given layer, within size limits."""
        return (slot, blueprint) not in self.over_budget and (slot, blueprint) not in self.barred


def action_masks(
    reports: Reports,
    max_seeds: int,
    fits: Mapping[str, Mapping[str, bool]] | None = None,
    can_wake: bool = False,
    adds_modules: bool = True,
) -> ActionMasks:
    """Return masks of the legal actions at each layer where a module can be added (a slot).

    Under a limit on size, `fits` says by slot and blueprint whether a new seed stays within it.
    """
    slots, fits = ordered_slots(reports), fits or {}
    slots_for = {
        op: tuple(slot for slot in slots if refusal(op, slot, reports, max_seeds) is None)
        for op in LifecycleOp
    }
    free = slots_for[LifecycleOp.GERMINATE] if adds_modules and not can_wake else ()
    barred = frozenset((slot, name) for slot in slots for name in reports[slot].barred)
    slots_for[LifecycleOp.GERMINATE] = tuple(s for s in free if not fits or any(fits[s].values()))
    too_big = ((slot, name) for slot in fits for name, fit in fits[slot].items() if not fit)
    return ActionMasks(slots_for, frozenset(too_big), barred, can_wake, adds_modules)


def why_illegal(
    action: FactoredAction, signals: TrainingSignals, reports: Reports, masks: ActionMasks
) -> str | None:
    """Return the reason that the masks forbid an action, or None if they allow it."""
    if masks.allows(action):
        return None
    by_rule = size_refusal(action, masks.can_wake, masks.adds_modules)
    by_rule = by_rule or action_refusal(action, reports, signals.metrics.max_seeds)
    return by_rule or f"{action.blueprint} in slot {action.slot} would make the model too large"
