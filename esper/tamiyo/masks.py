"""This module computes the action masks, which tell a policy which actions are legal now."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from esper.leyline.actions import WAKING, FactoredAction, LifecycleOp
from esper.leyline.reports import Reports
from esper.leyline.rules import action_refusal, refusal, size_refusal
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import ordered_slots
from esper.leyline.traces import HostState


@dataclass(frozen=True)
class ActionMasks:
    """These masks tell a policy which actions are legal at this step.

    Attributes:
        slots_for: For each op, the slots where it is legal.
        over_budget: The pairs of a slot and a blueprint that would make the model too large.
        barred: The pairs that are never legal, since the blueprint does not suit the slot.
        can_wake: Whether some of the model's own parts are dormant. No seed is legal until none is.
        adds_modules: Whether the run allows seeds at all.
        is_offer: Whether training has not begun, so that waking accepts a starting size.
    """

    slots_for: Mapping[LifecycleOp, tuple[str, ...]]
    over_budget: frozenset[tuple[str, str]] = frozenset()
    barred: frozenset[tuple[str, str]] = frozenset()
    can_wake: bool = False
    adds_modules: bool = True
    is_offer: bool = False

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
    suited = (slot for slot in free if reports[slot].prices or not reports[slot].barred)
    slots_for[LifecycleOp.GERMINATE] = tuple(s for s in suited if not fits or any(fits[s].values()))
    too_big = ((slot, name) for slot in fits for name, fit in fits[slot].items() if not fit)
    return ActionMasks(slots_for, frozenset(too_big), barred, can_wake, adds_modules)


def masks_of(state: HostState) -> ActionMasks:
    """Return the masks for a state of a run that has no limit on the model's size."""
    now = state.signals.metrics
    masks = action_masks(state.reports, now.max_seeds, can_wake=now.rung > 0)
    if state.recorded is None:
        return replace(masks, is_offer=now.is_offer)
    return limited_to(masks, state.recorded)


def limited_to(masks: ActionMasks, actions: Sequence[FactoredAction]) -> ActionMasks:
    """Return masks that allow only WAIT, and the operations and slots of the given actions."""
    moves = {(each.op, each.slot) for each in actions}
    slots_for = {
        op: tuple(slot for slot in slots if op is LifecycleOp.WAIT or (op, slot) in moves)
        for op, slots in masks.slots_for.items()
    }
    return replace(masks, slots_for=slots_for, can_wake=masks.can_wake and WAKING in actions)


def why_illegal(
    action: FactoredAction, signals: TrainingSignals, reports: Reports, masks: ActionMasks
) -> str | None:
    """Return the reason that the masks forbid an action, or None if they allow it."""
    if masks.allows(action):
        return None
    by_rule = size_refusal(action, masks.can_wake, masks.adds_modules)
    by_rule = by_rule or action_refusal(action, reports, signals.metrics.max_seeds)
    return by_rule or f"{action.blueprint} in slot {action.slot} would make the model too large"
