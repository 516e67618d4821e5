"""A host with slots attached, and the actions that change them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from esper.errors import ConfigError
from esper.kasmina.blending import SampleGate
from esper.kasmina.calls import Inputs, call, features_of, map_tensors, with_features
from esper.kasmina.grown import Graft, GrownModel, bare_host
from esper.kasmina.hosts import CNNHost, SegmentedHost
from esper.kasmina.layers import Blueprint
from esper.kasmina.sites import SlotSite
from esper.kasmina.slot import SeedSlot, count_params
from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.reports import SeedStateReport, StageChange
from esper.leyline.rules import refusal
from esper.leyline.slots import ordered_slots
from esper.leyline.stages import InvalidStateMachineError, SeedStage

M = TypeVar("M", bound=nn.Module)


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
    max_params: int | None = None  # the host's and every seed's together


class MorphogeneticModel(nn.Module):
    """Hooks a slot onto the output of each named submodule; the host's own code is untouched."""

    def __init__(
        self,
        host: nn.Module,
        sites: Mapping[str, SlotSite],
        blueprints: Mapping[str, Blueprint],
        rules: LifecycleRules | None = None,
        seed: int | Mapping[str, int] = 0,
    ) -> None:
        """`seed` fixes new seeds' weights. Given by slot, no slot's depend on another's actions."""
        super().__init__()
        self.host, self.sites = host, dict(sites)
        self.host_params = count_params(host)
        self.blueprints = blueprints
        self.rules = rules or LifecycleRules()
        if self.rules.max_params and self.rules.max_params < self.host_params:
            raise ConfigError(
                f"max_params counts the whole model, which already has {self.host_params:,} "
                f"parameters; got {self.rules.max_params:,}."
            )
        self.max_seeds = self.rules.max_seeds or len(sites)
        self.slots = {
            name: SeedSlot(name, sites[name].width, self.host_params, self.rules.strict_gates)
            for name in ordered_slots(sites)
        }
        self.slot_modules = nn.ModuleList(self.slots.values())
        if isinstance(seed, Mapping):
            self._streams = {slot: torch.Generator().manual_seed(seed[slot]) for slot in sites}
        else:
            self._streams = dict.fromkeys(sites, torch.Generator().manual_seed(seed))
        self._slot_inputs: dict[str, Tensor] | None = None
        self._segmented = isinstance(host, SegmentedHost) and sites.items() <= host.sites.items()
        self._costs: dict[tuple[str, str], int] = {}
        submodule = bare_host(host).get_submodule
        self._hooks = [
            submodule(site.submodule).register_forward_hook(partial(self._grow, name))
            for name, site in sites.items()
        ]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.host(*args, **kwargs)

    def forward_with_ablations(self, x: Inputs, slots: Sequence[str]) -> list[Any]:
        """The output, and then the output with each of `slots` in turn at alpha 0."""
        inputs: dict[str, Tensor] = {}
        self._slot_inputs = inputs
        try:
            outputs = [call(self, x)]
        finally:
            self._slot_inputs = None
        for name in slots:
            if self._segmented:  # all that comes before the slot is unchanged
                assert isinstance(self.host, SegmentedHost)
                outputs.append(self.host.forward_from_segment(name, inputs[name]))
            else:
                with self.force_alpha(name, 0.0):
                    outputs.append(call(self, x))
        return outputs

    def force_alpha(self, slot: str, alpha: float) -> AbstractContextManager[None]:
        return self.slots[slot].force_alpha(alpha)

    def get_slot_reports(self) -> dict[str, SeedStateReport]:
        return {name: slot.report() for name, slot in self.slots.items()}

    def active_params(self) -> int:
        """The parameters that pay rent: the host's, and those of seeds with alpha above 0."""
        blended = (slot for slot in self.slots.values() if slot.alpha > 0)
        return self.host_params + sum(slot.metrics.seed_param_count for slot in blended)

    def within_budget(self) -> dict[str, dict[str, bool]] | None:
        """By slot and blueprint, whether a new seed would leave the model within `max_params`.

        Room is kept for a sample gate beside every seed, since its style may change.
        """
        if self.rules.max_params is None:
            return None
        reports = self.get_slot_reports().values()
        spent = sum(self._cost(each.slot, each.blueprint) for each in reports if each.blueprint)
        room = self.rules.max_params - self.host_params - spent
        return {s: {b: self._cost(s, b) <= room for b in self.blueprints} for s in self.slots}

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def harvest(self) -> GrownModel:
        """Turn into a plain model, with the seeds whose alpha is above 0. This one is used up."""
        self.detach()
        grown = self.host if isinstance(self.host, GrownModel) else GrownModel(self.host)
        for name, slot in self.slots.items():
            seed = slot.report()
            if seed.alpha > 0 and seed.blueprint and seed.style and slot.seed is not None:
                site, gate = self.sites[name], slot.sample_gate
                grown.add(Graft(site, seed.blueprint, seed.style, seed.alpha, slot.seed, gate))
        return grown

    @torch.inference_mode(False)  # a seed that was made during a validation could never learn
    def act(self, action: FactoredAction) -> None:
        if action.op is LifecycleOp.WAIT:
            return
        if reason := refusal(action.op, action.slot, self.get_slot_reports(), self.max_seeds):
            raise InvalidStateMachineError(f"Cannot {action.op}: {reason}.")
        slot = self.slots[action.slot]
        with seeded(int(torch.randint(2**62, (), generator=self._streams[action.slot]))):
            match action.op:
                case LifecycleOp.GERMINATE:
                    slot.germinate(self._build_seed(action.blueprint, slot.width), action)
                case LifecycleOp.ADVANCE | LifecycleOp.FOSSILIZE:
                    slot.advance()
                case LifecycleOp.SET_ALPHA_TARGET:
                    slot.set_alpha_target(action)
                case LifecycleOp.PRUNE:
                    slot.prune(action.alpha_speed, action.alpha_curve)
        match_host(slot, self.host)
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

    def _cost(self, slot: str, blueprint: str) -> int:
        if (slot, blueprint) not in self._costs:
            width = self.slots[slot].width
            with seeded(0):
                parts = self._build_seed(blueprint, width), SampleGate(width)
            self._costs[slot, blueprint] = sum(map(count_params, parts))
        return self._costs[slot, blueprint]

    def _grow(self, name: str, _submodule: nn.Module, _inputs: object, output: Any) -> Any:
        slot, h = self.slots[name], features_of(output)
        if slot.training != self.host.training:  # a user's own loop sets the mode of the host only
            slot.train(self.host.training)
        if self._slot_inputs is not None:
            self._slot_inputs[name] = h
        return with_features(output, slot.forward(h))


def match_host(part: nn.Module, host: nn.Module) -> None:
    """Give a new part the host's device, precision, layout and mode."""
    weight = next(host.parameters())
    part.to(weight.device, weight.dtype).train(host.training)
    if isinstance(host, CNNHost):  # other hosts may rely on `view`, which needs the usual layout
        part.to(memory_format=torch.channels_last)


def check_host(host: object) -> None:
    if not isinstance(host, nn.Module):
        raise ConfigError(f"The model must be a torch.nn.Module; got {type(host).__name__}.")
    if next(host.parameters(), None) is None:
        raise ConfigError("The model has no parameters.")
    modules = set(host.modules())
    for hook in (hook for module in modules for hook in module._forward_hooks.values()):
        owner = getattr(getattr(hook, "func", hook), "__self__", None)
        if isinstance(owner, MorphogeneticModel):
            raise ConfigError("This model is already attached. Call its controller's detach().")
        if isinstance(owner, Graft) and owner not in modules:
            raise ConfigError(
                "This is the host of a grown model, and needs seeds that it does not hold. "
                "Give the grown model itself, or one that has never grown."
            )


def copy_of(model: M) -> M:
    """`deepcopy`, which by itself refuses a model that has kept an activation with its graph."""
    detached: dict[int, Tensor] = {}

    def note(tensor: Tensor) -> None:
        if not tensor.is_leaf:
            detached[id(tensor)] = tensor.detach().clone()

    for module in model.modules():
        map_tensors(note, vars(module))
    return deepcopy(model, detached)
