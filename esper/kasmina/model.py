"""This module has the class that adds, blends in and removes modules as a network trains."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from esper.errors import ConfigError
from esper.kasmina.analysis.costs import Costs
from esper.kasmina.calls import Inputs, call
from esper.kasmina.hosts import SegmentedHost
from esper.kasmina.hosts.layers import Blueprint
from esper.kasmina.parts import GrowablePart, Limit, SeedSlot
from esper.kasmina.saving.grown import bare_host
from esper.kasmina.saving.loading import match_host, new_seed, replace_seeds
from esper.kasmina.seeds.ownership import (
    ATTACHED,
    numbered_seeds,
    open_sites,
    sites_in,
)
from esper.kasmina.seeds.seed import DESCRIPTION_KEY, Seed, read_description
from esper.kasmina.subnetwork.parts import Climb
from esper.kasmina.subnetwork.resizing import ResizableModel, Widen
from esper.kasmina.wrappers import check_wrappers
from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.lifecycle import UNMEASURED, Lifecycle, Measured
from esper.leyline.reports import Reports, SeedStateReport
from esper.leyline.rules import LifecycleRules
from esper.leyline.slots import Sites
from esper.leyline.stages import InvalidStateMachineError, SeedStage
from esper.seeding import RngSeeds, draw, seeded

T = TypeVar("T")


class MorphogeneticModel:
    """This grows a network in training: it adds, fades in and removes modules (seeds) on request.

    The *host* is the network that is running now, with all that has grown in it. The *reference* is
    the model as the user gave it, with any seeds that it already had. Budgets and the parameter
    penalty are measured against the reference. With a `climb`, the host starts as a subnetwork of
    the reference, and wakes one rung at a time.
    """

    def __init__(
        self,
        host: nn.Module,
        sites: Sites,
        blueprints: Mapping[str, Blueprint],
        rules: LifecycleRules,
        rng_seeds: RngSeeds,
        climb: Climb | None = None,
    ) -> None:
        self.host, self.sites, self.blueprints = host, dict(sites), blueprints
        self.reference_params = count_params(host)
        if rules.max_params and rules.max_params < self.reference_params:
            raise ConfigError(
                f"max_params counts the whole model, which already has {self.reference_params:,} "
                f"parameters; got {rules.max_params:,}."
            )
        self.lifecycle, self.is_attached = Lifecycle.dormant(sites, rules), True
        self.seeds: dict[str, Seed] = {}  # by slot, in the order in which they germinated
        self.draw_seeds_from(rng_seeds)
        self._segmented = isinstance(host, SegmentedHost) and sites.items() <= host.sites.items()
        self._first_number = max((n for n, _ in numbered_seeds(host)), default=-1) + 1
        open_sites(bare_host(host), (site.submodule for site in sites.values()))
        self._slots = {
            name: SeedSlot(name, bare_host(host), sites[name], blueprints, number)
            for number, name in enumerate(self.lifecycle.slots, self._first_number)
        }
        self.parts: Mapping[str, GrowablePart] = self._slots
        self.sizes, self.rungs = climb or Climb((), ())
        self.resizable = ResizableModel(bare_host(host)) if climb else None
        self.on_waking: Callable[[list[Tensor], Widen], None] | None = None
        if self.resizable:
            self.lifecycle.rung = len(self.sizes) - 1
            self.resizable.start_at(self.sizes[-1])
            self.resizable.keep_state_whole()

    @property
    def holds_its_seeds(self) -> bool:
        """This tells whether the network still has the added modules that this object put in it.

        It is false once a `state_dict` from another moment has been loaded into the host.
        """
        return not self.is_attached or all(slot.is_installed for slot in self._slots.values())

    @property
    def held_seeds(self) -> dict[str, Seed]:
        """These are the added modules now in the network, by the layer that each follows."""
        return self.seeds | {name: slot.shown for name, slot in self._slots.items() if slot.shown}

    def show_until_training(self, seeds: Mapping[str, Seed]) -> None:
        """Make the network run `seeds` in place of its added modules until it next trains."""
        for name, slot in self._slots.items():
            slot.shown = match_host(seeds[name], self.host) if name in seeds else None
            if self.is_attached:
                slot.install()
                slot.held.on_training = self.stop_showing if seeds else None

    def stop_showing(self) -> None:
        """Put the network's own added modules back, in place of any temporary stand-ins."""
        shown = [slot for slot in self._slots.values() if slot.shown]
        if shown and self.holds_its_seeds:
            for seed in (slot.seed for slot in shown if slot.seed):
                match_host(seed, self.host)  # the host may have changed its device meanwhile
            self.show_until_training({})

    def host_parameters(self) -> list[nn.Parameter]:
        """Return the network's parameters, without those of the modules added in this run."""
        grown = {parameter for seed in self.held_seeds.values() for parameter in seed.parameters()}
        return [parameter for parameter in self.host.parameters() if parameter not in grown]

    def named_host_parameters(self) -> dict[str, nn.Parameter]:
        """Return by name the network's own parameters, awake or dormant."""
        if self.resizable:
            return dict(self.resizable.parameters)
        own = set(self.host_parameters())
        return {key: each for key, each in bare_host(self.host).named_parameters() if each in own}

    def active_params(self) -> int:
        """Count the model's awake parameters plus those of added modules now in effect."""
        own = self.rungs[self.lifecycle.rung].params if self.rungs else self.reference_params
        return own + sum(count_params(s) for s in self.seeds.values() if s.alpha > 0)

    def reports(self, measured: Measured = UNMEASURED) -> dict[str, SeedStateReport]:
        """Return the training stage, size and metrics of each module added to the network."""
        reports = self.lifecycle.reports(measured)
        for slot, report in reports.items():
            size = count_params(self.seeds[slot]) if slot in self.seeds else 0
            sized = replace(
                report.metrics, host_param_count=self.reference_params, seed_param_count=size
            )
            reports[slot] = replace(report, metrics=sized)
        return reports

    def training_flops(self, reports: Reports, costs: Costs) -> float:
        """Return the training FLOPs per example of the network and its running added modules."""
        parts = [self.parts[slot].cost(report, costs) for slot, report in reports.items()]
        backprop = max((each.backprop_flops for each in parts), default=0)
        share = self.rungs[self.lifecycle.rung].cost if self.rungs else 1
        return (
            share * costs.reference.training + backprop + sum(each.flops.training for each in parts)
        )

    def within_limits(self, reports: Reports, costs: Costs) -> dict[str, dict[str, bool]]:
        """Tell, for each layer, which kinds of new module fit the parameter and FLOP limits."""
        rules, room = self.lifecycle.rules, dict[Limit, float]()
        if rules.max_params:
            room["params"] = rules.max_params - self.reference_params
        if rules.max_flops:
            room["flops"] = rules.max_flops - costs.reference.inference
        grown = [(self.parts[slot], r.blueprint) for slot, r in reports.items() if r.blueprint]
        for limit in room:
            room[limit] -= sum(part.peak_cost(name, limit, costs) for part, name in grown)
        return {
            slot: {
                name: all(part.peak_cost(name, limit, costs) <= room[limit] for limit in room)
                for name in part.legal_blueprints(costs)
            }
            for slot, part in self.parts.items()
            if room
        }

    def act(self, action: FactoredAction, measured: Measured = UNMEASURED) -> None:
        """Apply a policy's action, such as adding or removing a module; raise if it is illegal."""
        if action.op is LifecycleOp.WAIT:
            return
        if action.wakes:
            self.lifecycle.act(action, measured)
            assert self.resizable
            changed = self.resizable.wake(self.sizes[self.lifecycle.rung])
            return self.on_waking(*changed) if self.on_waking else None
        if action.op is LifecycleOp.GERMINATE and action.blueprint not in self.blueprints:
            raise InvalidStateMachineError(
                f"No blueprint is named {action.blueprint!r}; use {', '.join(self.blueprints)}."
            )
        self.lifecycle.act(action, measured)
        with seeded(draw(self._generators[action.slot])):
            self._follow_lifecycle()
        if action.slot in self.seeds:
            match_host(self.seeds[action.slot], self.host)

    def draw_seeds_from(self, rng_seeds: RngSeeds) -> None:
        """Restart the random generators that initialise the weights of newly added modules."""
        self._generators = rng_seeds.seed_weights(list(self.sites))

    def latest_traffic(self) -> tuple[str, int]:
        """Return the first growth point's name, and how many values its layer last put out."""
        name, slot = next(iter(self._slots.items()))
        return name, slot.held.latest_size

    def begin_step(self) -> None:
        """Set the weight with which each added module's output is mixed in for the next step."""
        self.lifecycle.begin_step()
        self._follow_lifecycle()

    def end_step(self, measured: Measured = UNMEASURED) -> None:
        """Count a training step, and advance added modules, as from fading in to fully on."""
        self.lifecycle.end_step(measured)
        self._follow_lifecycle()

    def add_fossil(self, germination: FactoredAction) -> None:
        """Add a module to the network permanently and at full strength, with no fading in."""
        self.act(germination)
        self.lifecycle.slots[germination.slot].fossilize_at_once()
        self._follow_lifecycle()

    def prune_all_but_fossils(self) -> None:
        """Remove at once every added module that has not been made permanent."""
        for slot in self.lifecycle.slots.values():
            if slot.stage.has_seed and slot.stage is not SeedStage.FOSSILIZED:
                slot.prune()
        self._follow_lifecycle()

    @contextmanager
    def without(self, slot: str) -> Iterator[None]:
        """Switch off one of the modules added to the network, inside a `with` block."""
        self.seeds[slot].ablated = True
        try:
            yield
        finally:
            self.seeds[slot].ablated = False

    def with_ablations(self, run: Callable[[], T], slots: Sequence[str]) -> list[T]:
        """Return `run()` for the whole model, then with each listed added module off in turn."""
        results = [run()]
        for slot in slots:
            with self.without(slot):
                results.append(run())
        return results

    def forward_with_ablations(self, x: Inputs, slots: Sequence[str]) -> list[Any]:
        """Return the model's output, then its output with each listed added module off in turn."""
        if not (self._segmented and isinstance(self.host, SegmentedHost)):
            return self.with_ablations(partial(call, self.host, x), slots)
        inputs: dict[str, Tensor] = {}  # an ablation reruns only the layers after its slot

        def keep(slot: str, _seed: nn.Module, arguments: tuple[Tensor]) -> None:
            (inputs[slot],) = arguments

        with ExitStack() as hooks:
            for slot in slots:
                hooks.enter_context(self.seeds[slot].register_forward_pre_hook(partial(keep, slot)))
            output = call(self.host, x)
        return [output, *(self.host.forward_from_segment(slot, inputs[slot]) for slot in slots)]

    def stop_growing(self, keep_seeds: bool = True) -> None:
        """Stop growing the network, and remove the added modules unless `keep_seeds` is true."""
        for part in self.parts.values() if self.is_attached else ():
            part.end(keep_seeds)
        self.is_attached, self.on_waking = False, None

    def run_at(self, rung: int) -> None:
        """Give the network one of its sizes, as when a checkpoint or earlier weights are loaded."""
        if self.resizable:
            self.resizable.resize(self.sizes[rung])

    def make_whole(self) -> None:
        """Give the network its own architecture for good, with the dormant parts silent in it."""
        self.run_at(0)
        if self.resizable:
            self.resizable.keep_state_whole(False)

    def state_dict(self) -> dict[str, Any]:
        """Return the added modules' weights and the random generators' states, for a checkpoint.

        The host's weights and the lifecycle are not included.
        """
        return {
            "host_params": self.reference_params,
            "first_number": self._first_number,
            "seeds": save_seeds(self.seeds),
            "random": {slot: each.get_state() for slot, each in self._generators.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the added modules and the random generators' states from a checkpoint."""
        self.run_at(0)  # since a slot may lie in a dormant block
        saved, host, self.seeds = load_seeds(state["seeds"]), bare_host(self.host), {}
        self.reference_params, self._first_number = state["host_params"], state["first_number"]
        for number, (name, slot) in enumerate(self._slots.items(), self._first_number):
            wanted = {number: saved[name]} if name in saved else {}
            placed = replace_seeds(host, slot.site.submodule, wanted, self._first_number)
            slot.number, slot.seed = number, placed.get(number)
            if slot.seed:
                slot.seed.load_state_dict(saved[name].state_dict())
                self.seeds[name] = slot.seed
        # Keep the order of germination, in which the norm for clipping gradients is summed.
        self.seeds = {name: self.seeds[name] for name in saved if name in self.seeds}
        self.show_until_training({})
        for name, generator in self._generators.items():
            generator.set_state(state["random"][name].cpu())

    @torch.inference_mode(False)  # a seed that was made in inference mode could never learn
    def _follow_lifecycle(self) -> None:
        for name, part in self.parts.items():
            part.set(self.lifecycle.slots[name])
        seeds = ((name, self._slots[name].seed) for name in (*self.seeds, *self._slots))
        self.seeds = {name: seed for name, seed in seeds if seed}


def save_seeds(seeds: Mapping[str, Seed]) -> dict[str, dict[str, Tensor]]:
    """Return the `state_dict` of each module added to a model, keyed by where it was added."""
    return {slot: seed.state_dict() for slot, seed in seeds.items()}


def load_seeds(states: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Seed]:
    """Return the modules that were added to a model, rebuilt from their saved `state_dict`s."""
    seeds = {slot: new_seed(read_description(s[DESCRIPTION_KEY])) for slot, s in states.items()}
    for slot, seed in seeds.items():
        seed.load_state_dict({key: each.clone() for key, each in states[slot].items()}, assign=True)
    return seeds


def count_params(module: nn.Module) -> int:
    """Return the number of values in a module's parameters."""
    return sum(parameter.numel() for parameter in module.parameters())


def check_host(host: object) -> None:
    """Raise `ConfigError` unless the argument is a PyTorch model that modules can be added to."""
    if not isinstance(host, nn.Module):
        raise ConfigError(f"The model must be a torch.nn.Module; got {type(host).__name__}.")
    check_wrappers(host)
    if next(host.parameters(), None) is None:
        raise ConfigError("The model has no parameters.")
    if any(seeds in ATTACHED for seeds in sites_in(host).values()):
        raise ConfigError("This model is already attached. Call its controller's detach().")
