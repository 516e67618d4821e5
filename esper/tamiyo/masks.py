"""Which actions are possible now."""

from collections.abc import Mapping
from dataclasses import dataclass

from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.reports import Reports
from esper.leyline.rules import refusal
from esper.leyline.slots import ordered_slots


@dataclass(frozen=True)
class ActionMasks:
    slots_for: Mapping[LifecycleOp, tuple[str, ...]]  # where each op is possible; WAIT, anywhere
    over_budget: frozenset[tuple[str, str]] = frozenset()  # slots and blueprints

    def allows(self, action: FactoredAction) -> bool:
        if action.op is LifecycleOp.WAIT:
            return True
        return action.slot in self.slots_for[action.op] and self.affords(
            action.slot, action.blueprint
        )

    def affords(self, slot: str, blueprint: str) -> bool:
        return (slot, blueprint) not in self.over_budget


def action_masks(
    reports: Reports, max_seeds: int, fits: Mapping[str, Mapping[str, bool]] | None = None
) -> ActionMasks:
    """With a parameter budget, `fits` says by slot and blueprint whether a seed is within it."""
    slots, fits = ordered_slots(reports), fits or {}
    slots_for = {
        op: tuple(slot for slot in slots if refusal(op, slot, reports, max_seeds) is None)
        for op in LifecycleOp
    }
    free = slots_for[LifecycleOp.GERMINATE]
    slots_for[LifecycleOp.GERMINATE] = tuple(s for s in free if not fits or any(fits[s].values()))
    too_big = ((slot, name) for slot in fits for name, fit in fits[slot].items() if not fit)
    return ActionMasks(slots_for, frozenset(too_big))
