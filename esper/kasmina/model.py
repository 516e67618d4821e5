"""A host with slots: it keeps the host's seeds as the slots' lifecycle says they are."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from esper.errors import ConfigError
from esper.kasmina.blending import SampleGate
from esper.kasmina.calls import Inputs, call
from esper.kasmina.grown import bare_host
from esper.kasmina.hosts import SegmentedHost
from esper.kasmina.layers import Blueprint
from esper.kasmina.loading import new_seed, replace_seeds
from esper.kasmina.matching import match_host
from esper.kasmina.ownership import (
    ATTACHED,
    close_if_empty,
    numbered_seeds,
    open_site,
    put_seeds,
    seeds_at,
    sites_in,
)
from esper.kasmina.seed import DESCRIPTION_KEY, Seed, read_description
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
    """Seeds that the host had before count as its own. The host's code is untouched."""

    def __init__(
        self,
        host: nn.Module,
        sites: Sites,
        blueprints: Mapping[str, Blueprint],
        rules: LifecycleRules,
        rng_seeds: RngSeeds,
    ) -> None:
        self.host, self.sites, self.blueprints = host, dict(sites), blueprints
        self.reference_params = count_params(host)
        if rules.max_params and rules.max_params < self.reference_params:
            raise ConfigError(
                f"max_params counts the whole model, which already has {self.reference_params:,} "
                f"parameters; got {rules.max_params:,}."
            )
        self.lifecycle = Lifecycle.dormant(sites, rules)
        self.seeds: dict[str, Seed] = {}  # by slot
        self._shown: dict[str, Seed] = {}  # for now, the host holds these in their place
        self._expected: dict[str, object] = {}  # the style and alpha of each seed that it holds
        self.draw_seeds_from(rng_seeds)
        self._segmented = isinstance(host, SegmentedHost) and sites.items() <= host.sites.items()
        self._costs: dict[tuple[str, str], int] = {}
        self._first_number = max((n for n, _ in numbered_seeds(host)), default=-1) + 1
        # By slot, the submodule that holds its seed, for as long as the host is growing.
        self._open = {s: open_site(bare_host(host), site.submodule) for s, site in sites.items()}
        for seeds in filter(None, map(seeds_at, self._open.values())):
            seeds.growing_in = (bare_host(host),)
            ATTACHED.add(seeds)

    @property
    def is_attached(self) -> bool:
        return bool(self._open)

    @property
    def holds_its_seeds(self) -> bool:
        """False once a `state_dict` from another moment has been loaded into the host."""
        numbers, seeds = self._numbers(), self.held_seeds
        for name, site in self._open.items():
            held, seed = seeds_at(site), seeds.get(name)
            if not held or held.by_number.get(numbers[name]) is not seed:
                return False
            if seed and (seed.style, seed.alpha) != self._expected[name]:
                return False
        return True

    @property
    def held_seeds(self) -> dict[str, Seed]:
        return self.seeds | self._shown

    def show_until_training(self, seeds: Mapping[str, Seed]) -> None:
        """The host holds these in place of the growing ones, until it runs in training mode."""
        self._shown = {slot: match_host(seed, self.host) for slot, seed in seeds.items()}
        self._hold()

    def stop_showing(self) -> None:
        if self._shown and self.holds_its_seeds:
            for slot in self._shown.keys() & self.seeds.keys():
                match_host(self.seeds[slot], self.host)  # the host may have moved meanwhile
            self.show_until_training({})

    def host_parameters(self) -> list[nn.Parameter]:
        grown = {parameter for seed in self.held_seeds.values() for parameter in seed.parameters()}
        return [parameter for parameter in self.host.parameters() if parameter not in grown]

    def active_params(self) -> int:
        """The parameters that pay rent: the host's, and those of seeds with alpha above 0."""
        return self.reference_params + sum(
            count_params(s) for s in self.seeds.values() if s.alpha > 0
        )

    def reports(self, measured: Measured = UNMEASURED) -> dict[str, SeedStateReport]:
        reports = self.lifecycle.reports(measured)
        for slot, report in reports.items():
            size = count_params(self.seeds[slot]) if slot in self.seeds else 0
            sized = replace(
                report.metrics, host_param_count=self.reference_params, seed_param_count=size
            )
            reports[slot] = replace(report, metrics=sized)
        return reports

    def within_budget(self, reports: Reports) -> dict[str, dict[str, bool]] | None:
        """By slot and blueprint, whether a new seed would leave the model within `max_params`.

        Room is kept for a sample gate beside every seed, since its style may change.
        """
        if (most := self.lifecycle.rules.max_params) is None:
            return None
        spent = sum(self._cost(r.slot, r.blueprint) for r in reports.values() if r.blueprint)
        room = most - self.reference_params - spent
        return {
            slot: {
                b: self._cost(slot, b) <= room for b in self.blueprints if b not in report.barred
            }
            for slot, report in reports.items()
        }

    def act(self, action: FactoredAction, measured: Measured = UNMEASURED) -> None:
        if action.op is LifecycleOp.WAIT:
            return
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
        self._generators = rng_seeds.seed_weights(list(self.sites))

    def latest_traffic(self) -> tuple[str, int]:
        """A slot, and how many values passed there in the latest forward pass."""
        slot, site = next(iter(self._open.items()))
        return slot, held.latest_size if (held := seeds_at(site)) else 0

    def begin_step(self) -> None:
        self.lifecycle.begin_step()
        self._follow_lifecycle()

    def end_step(self, measured: Measured = UNMEASURED) -> None:
        self.lifecycle.end_step(measured)
        self._follow_lifecycle()

    def add_fossil(self, germination: FactoredAction) -> None:
        """As if the seed had been part of the host from the start."""
        self.act(germination)
        self.lifecycle.slots[germination.slot].fossilize_at_once()
        self._follow_lifecycle()

    def prune_all_but_fossils(self) -> None:
        for slot in self.lifecycle.slots.values():
            if slot.stage.has_seed and slot.stage is not SeedStage.FOSSILIZED:
                slot.prune()
        self._follow_lifecycle()

    @contextmanager
    def without(self, slot: str) -> Iterator[None]:
        """At alpha 0 for a while, with the seed's state unchanged."""
        self.seeds[slot].ablated = True
        try:
            yield
        finally:
            self.seeds[slot].ablated = False

    def with_ablations(self, run: Callable[[], T], slots: Sequence[str]) -> list[T]:
        """What `run` gives, and then what it gives without each of `slots` in turn."""
        results = [run()]
        for slot in slots:
            with self.without(slot):
                results.append(run())
        return results

    def forward_with_ablations(self, x: Inputs, slots: Sequence[str]) -> list[Any]:
        if not (self._segmented and isinstance(self.host, SegmentedHost)):
            return self.with_ablations(partial(call, self.host, x), slots)
        inputs: dict[str, Tensor] = {}  # all that comes before a slot is unchanged

        def keep(slot: str, _seed: nn.Module, arguments: tuple[Tensor]) -> None:
            (inputs[slot],) = arguments

        with ExitStack() as hooks:
            for slot in slots:
                hooks.enter_context(self.seeds[slot].register_forward_pre_hook(partial(keep, slot)))
            output = call(self.host, x)
        return [output, *(self.host.forward_from_segment(slot, inputs[slot]) for slot in slots)]

    def stop_growing(self, keep_seeds: bool = True) -> None:
        """Without its seeds, the host is left as it was before."""
        for slot, site in self._open.items():
            seeds = sites_in(site)[site]
            seeds.growing_in, seeds.on_training = (), None
            ATTACHED.discard(seeds)
            put_seeds(site, {} if keep_seeds else {self._numbers()[slot]: None})
            close_if_empty(site)
        self._open = {}

    def plant(self, seeds: Mapping[str, Seed], host: nn.Module) -> dict[str, Seed]:
        """Make these, by slot, the seeds of `host`, which is this model's or a copy of it."""
        planted = {}
        for slot, number in self._numbers().items():
            wanted = {number: seeds[slot]} if slot in seeds else {}
            submodule = self.sites[slot].submodule
            if placed := replace_seeds(bare_host(host), submodule, wanted, self._first_number):
                planted[slot] = placed[number]
                planted[slot].load_state_dict(seeds[slot].state_dict())
        return planted

    def state_dict(self) -> dict[str, Any]:
        """All but the host's weights, and the lifecycle, which is plain data."""
        return {
            "host_params": self.reference_params,
            "first_number": self._first_number,
            "seeds": save_seeds(self.seeds),
            "random": {slot: each.get_state() for slot, each in self._generators.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        seeds = load_seeds(state["seeds"])
        self.reference_params, self._first_number = state["host_params"], state["first_number"]
        self.seeds = self.plant(seeds, self.host)
        self.show_until_training({})
        for slot, generator in self._generators.items():
            generator.set_state(state["random"][slot].cpu())

    @torch.inference_mode(False)  # a seed that was made during a validation could never learn
    def _follow_lifecycle(self) -> None:
        for name, slot in self.lifecycle.slots.items():
            if not slot.stage.has_seed:
                self.seeds.pop(name, None)
                continue
            if name not in self.seeds:
                blueprint = slot.plan.blueprint
                self.seeds[name] = Seed.new(self.sites[name], blueprint, self.blueprints[blueprint])
            self.seeds[name].set(slot.style, slot.alpha, slot.stage)
        self._hold()

    def _hold(self) -> None:
        numbers, seeds = self._numbers(), self.held_seeds
        self._expected = {name: (seed.style, seed.alpha) for name, seed in seeds.items()}
        for name, site in self._open.items():
            put_seeds(site, {numbers[name]: seeds.get(name)})
            if held := seeds_at(site):
                held.on_training = self.stop_showing if self._shown else None

    def _numbers(self) -> dict[str, int]:
        return {slot: n for n, slot in enumerate(self.lifecycle.slots, self._first_number)}

    def _cost(self, slot: str, blueprint: str) -> int:
        if (slot, blueprint) not in self._costs:
            site = self.sites[slot]
            with seeded(0):
                parts = (
                    Seed.new(site, blueprint, self.blueprints[blueprint]),
                    SampleGate(site.width),
                )
            self._costs[slot, blueprint] = sum(map(count_params, parts))
        return self._costs[slot, blueprint]


def save_seeds(seeds: Mapping[str, Seed]) -> dict[str, dict[str, Tensor]]:
    return {slot: seed.state_dict() for slot, seed in seeds.items()}


def load_seeds(states: Mapping[str, Mapping[str, Tensor]]) -> dict[str, Seed]:
    seeds = {slot: new_seed(read_description(s[DESCRIPTION_KEY])) for slot, s in states.items()}
    for slot, seed in seeds.items():
        seed.load_state_dict({key: each.clone() for key, each in states[slot].items()}, assign=True)
    return seeds


def count_params(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def check_host(host: object) -> None:
    if not isinstance(host, nn.Module):
        raise ConfigError(f"The model must be a torch.nn.Module; got {type(host).__name__}.")
    check_wrappers(host)
    if next(host.parameters(), None) is None:
        raise ConfigError("The model has no parameters.")
    if any(seeds in ATTACHED for seeds in sites_in(host).values()):
        raise ConfigError("This model is already attached. Call its controller's detach().")
