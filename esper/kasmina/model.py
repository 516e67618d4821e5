"""A host with slots attached, and the actions that change them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from esper.kasmina.blueprints import Blueprint
from esper.kasmina.hosts import Segmented, SlotSite
from esper.kasmina.slot import SeedSlot, count_params
from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.reports import SeedStateReport, StageChange
from esper.leyline.rules import refusal
from esper.leyline.slots import ordered_slots
from esper.leyline.stages import InvalidStateMachineError, SeedStage


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Draw initial weights from a stream of their own, and leave the global one as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@dataclass(frozen=True)
class LifecycleRules:
    max_seeds: int | None = None
    auto_advance: bool = True
    strict_gates: bool = False


class MorphogeneticModel(nn.Module):
    """Hooks a slot onto the output of each named submodule; the host's own code is untouched."""

    def __init__(
        self,
        host: nn.Module,
        sites: Mapping[str, SlotSite],
        blueprints: Mapping[str, Blueprint],
        rules: LifecycleRules | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.host = host
        self.host_params = count_params(host)
        self.blueprints = blueprints
        self.rules = rules or LifecycleRules()
        self.max_seeds = self.rules.max_seeds or len(sites)
        self.slots = {
            name: SeedSlot(name, sites[name].width, self.host_params, self.rules.strict_gates)
            for name in ordered_slots(sites)
        }
        self.slot_modules = nn.ModuleList(self.slots.values())
        self._stream = torch.Generator().manual_seed(seed)
        self._slot_inputs: dict[str, Tensor] | None = None
        for name, site in sites.items():
            host.get_submodule(site.submodule).register_forward_hook(partial(self._grow, name))

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.host(x)
        return output

    def forward_with_ablations(self, x: Tensor, slots: Sequence[str]) -> list[Tensor]:
        """The output, and then the output with each of `slots` in turn at alpha 0."""
        inputs: dict[str, Tensor] = {}
        self._slot_inputs = inputs
        try:
            outputs = [self(x)]
        finally:
            self._slot_inputs = None
        for name in slots:
            if isinstance(self.host, Segmented):  # all that comes before the slot is unchanged
                outputs.append(self.host.forward_from_segment(name, inputs[name]))
            else:
                with self.force_alpha(name, 0.0):
                    outputs.append(self(x))
        return outputs

    def force_alpha(self, slot: str, alpha: float) -> AbstractContextManager[None]:
        return self.slots[slot].force_alpha(alpha)

    def get_slot_reports(self) -> dict[str, SeedStateReport]:
        return {name: slot.report() for name, slot in self.slots.items()}

    def active_params(self) -> int:
        """The parameters that pay rent: the host's, and those of seeds with alpha above 0."""
        blended = (slot for slot in self.slots.values() if slot.alpha > 0)
        return self.host_params + sum(slot.metrics.seed_param_count for slot in blended)

    def trainable_parts(self) -> list[nn.Module]:
        """The host, then every seed and sample gate. Each gets an optimizer of its own."""
        return [self.host, *(part for slot in self.slots.values() for part in slot.children())]

    def act(self, action: FactoredAction) -> None:
        if action.op is LifecycleOp.WAIT:
            return
        if reason := refusal(action.op, action.slot, self.get_slot_reports(), self.max_seeds):
            raise InvalidStateMachineError(f"Cannot {action.op}: {reason}.")
        slot = self.slots[action.slot]
        with seeded(int(torch.randint(2**62, (), generator=self._stream))):
            match action.op:
                case LifecycleOp.GERMINATE:
                    slot.germinate(self._build_seed(action.blueprint, slot.width), action)
                case LifecycleOp.ADVANCE | LifecycleOp.FOSSILIZE:
                    slot.advance()
                case LifecycleOp.SET_ALPHA_TARGET:
                    slot.set_alpha_target(action)
                case LifecycleOp.PRUNE:
                    slot.prune(action.alpha_speed, action.alpha_curve)
        device = next(self.host.parameters()).device
        slot.to(device, memory_format=torch.channels_last).train(self.training)  # type: ignore[call-overload]
        self.pass_open_gates()

    def begin_step(self) -> None:
        for slot in self.slots.values():
            slot.begin_step()

    def end_step(self) -> None:
        for slot in self.slots.values():
            slot.end_step()
        self.pass_open_gates()

    def pass_open_gates(self) -> None:
        if self.rules.auto_advance:
            for slot in self.slots.values():
                while slot.stage < SeedStage.HOLDING and slot.gate_open:
                    slot.advance()

    def take_stage_changes(self) -> tuple[StageChange, ...]:
        """The stage changes since the last call."""
        changes = tuple(change for slot in self.slots.values() for change in slot.stage_changes)
        for slot in self.slots.values():
            slot.stage_changes.clear()
        return changes

    def _build_seed(self, blueprint: str, width: int) -> nn.Module:
        if blueprint not in self.blueprints:
            known = ", ".join(self.blueprints)
            raise InvalidStateMachineError(f"No blueprint is named {blueprint!r}; use {known}.")
        return self.blueprints[blueprint](width)

    def _grow(self, name: str, _submodule: nn.Module, _inputs: object, h: Tensor) -> Tensor:
        if self._slot_inputs is not None:
            self._slot_inputs[name] = h
        return self.slots[name].forward(h)
