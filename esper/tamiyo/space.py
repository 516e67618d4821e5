"""This module defines the policy's action space, and converts actions to and from indices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from esper.leyline.actions import (
    ALPHA_SPEEDS,
    ALPHA_TARGETS,
    ARGUMENTS,
    TEMPOS,
    WAKING,
    AlphaCurve,
    BlendStyle,
    FactoredAction,
    LifecycleOp,
)
from esper.tamiyo.masks import ActionMasks

HEADS = (
    "op",
    "slot",
    "blueprint",
    "style",
    "tempo",
    "alpha_target",
    "alpha_speed",
    "alpha_curve",
)
# A network that sizes its model has two more values in its op head: to wake the next rung during
# training, and to start at the rung on offer. Each has its own logit, as each pays at other times.
WAKE_OP, START_OP = len(LifecycleOp), len(LifecycleOp) + 1
# This says whether an op reads a head, indexed by op and then by head.
HEAD_COUNTS = [
    [head in ("op", *arguments) for head in HEADS]
    for arguments in (*map(ARGUMENTS.__getitem__, LifecycleOp), (), ())
]


@dataclass(frozen=True)
class ActionSpace:
    """An action space lists the values of each action head, and maps actions to indices."""

    slots: tuple[str, ...]
    blueprints: tuple[str, ...]
    wakes: bool = False  # whether the actions include choosing a size and waking dormant parts

    @cached_property
    def values(self) -> dict[str, tuple[Any, ...]]:
        """This maps each part of an action to its possible values, in the order of its logits."""
        return {
            "op": tuple(LifecycleOp),
            "slot": self.slots,
            "blueprint": self.blueprints,
            "style": tuple(BlendStyle),
            "tempo": TEMPOS,
            "alpha_target": ALPHA_TARGETS,
            "alpha_speed": ALPHA_SPEEDS,
            "alpha_curve": tuple(AlphaCurve),
        }

    def decode(self, indices: Sequence[int]) -> FactoredAction:
        """Return the action that a list of indices, one per action head, stands for."""
        if indices[0] >= WAKE_OP:
            return WAKING
        heads = zip(HEADS, indices, HEAD_COUNTS[indices[0]], strict=True)
        return FactoredAction(**{head: self.values[head][i] for head, i, counts in heads if counts})

    def encode(self, action: FactoredAction, is_offer: bool = False) -> list[int]:
        """Return an action as a list of indices, one per action head, with 0 for unused heads."""
        if action.wakes:
            return [START_OP if is_offer else WAKE_OP, *[0] * (len(HEADS) - 1)]
        parts = action.to_dict()
        return [self.values[head].index(parts[head]) if head in parts else 0 for head in HEADS]

    def legal(self, masks: ActionMasks) -> list[list[bool]]:
        """Return a boolean table of the legal operations at each layer that a module can follow."""
        table = {op: [slot in masks.slots_for[op] for slot in self.slots] for op in LifecycleOp}
        pairs = zip(table[LifecycleOp.GERMINATE], self.affordable(masks), strict=True)
        table[LifecycleOp.GERMINATE] = [free and any(fits) for free, fits in pairs]
        sizing = (masks.can_wake and not masks.is_offer, masks.is_offer) if self.wakes else ()
        return [*table.values(), *([is_legal] * len(self.slots) for is_legal in sizing)]

    def affordable(self, masks: ActionMasks) -> list[list[bool]]:
        """Return a boolean table of which kinds of module may be added after each layer."""
        return [[masks.affords(slot, name) for name in self.blueprints] for slot in self.slots]
