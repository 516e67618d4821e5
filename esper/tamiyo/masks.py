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

    def allows(self, action: FactoredAction) -> bool:
        return action.op is LifecycleOp.WAIT or action.slot in self.slots_for[action.op]


def action_masks(reports: Reports, max_seeds: int) -> ActionMasks:
    slots = ordered_slots(reports)
    return ActionMasks(
        {
            op: tuple(slot for slot in slots if refusal(op, slot, reports, max_seeds) is None)
            for op in LifecycleOp
        }
    )
