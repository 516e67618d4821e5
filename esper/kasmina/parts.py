"""This module manages the places in a model (slots) where a module can be added in training."""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple, Protocol, cast

from torch import nn

from esper.kasmina.analysis.costs import Costs
from esper.kasmina.analysis.flops import Flops
from esper.kasmina.hosts.layers import Blueprint
from esper.kasmina.seeds.ownership import (
    ATTACHED,
    Seeds,
    close_if_empty,
    put_seeds,
    seeds_at,
)
from esper.kasmina.seeds.seed import Seed
from esper.leyline.actions import BlendStyle
from esper.leyline.lifecycle import Slot
from esper.leyline.reports import SeedStateReport
from esper.leyline.slots import SlotSite
from esper.leyline.stages import SeedStage

Limit = Literal["params", "flops"]  # what `max_params` and `max_flops` count


class PartCost(NamedTuple):
    """This gives the extra FLOPs per example that a module added to a model costs."""

    flops: Flops = Flops()
    backprop_flops: float = 0.0  # through frozen layers; parts share it, so the largest counts


class GrowablePart(Protocol):
    """This is the interface of any part of a model that a policy can enlarge during training.

    Its state is a `Slot` of plain data, which actions change. The part makes the running model
    follow that state. Its reports, and not its modules, fix its costs and its legal actions, so
    that both can be worked out for any earlier step.
    """

    def cost(self, report: SeedStateReport, costs: Costs) -> PartCost:
        """Return the extra FLOPs per example of what was added here, as `report` describes it."""

    def peak_cost(self, blueprint: str, limit: Limit, costs: Costs) -> float:
        """Return the most parameters or FLOPs that one kind of module could add to the model."""

    def legal_blueprints(self, costs: Costs) -> Collection[str]:
        """Return the names of the kinds of module that may be added here, size limits aside."""

    def set(self, state: Slot) -> None:
        """Create or delete the modules added here, and set their strength, to match `state`."""

    def end(self, keep: bool) -> None:
        """Stop adding modules here, and keep or remove those already added to the model."""


class SeedSlot:
    """This adds, updates and removes the new module (seed) that follows one layer of a model.

    Attributes:
        number: The seed's number among all of the host's, which fixes its `state_dict` keys.
        seed: The seed that is growing.
        shown: A seed that the host runs in its place for now.
    """

    def __init__(
        self,
        name: str,
        host: nn.Module,
        site: SlotSite,
        blueprints: Mapping[str, Blueprint],
        number: int,
    ) -> None:
        self.name, self.site, self.blueprints, self.number = name, site, blueprints, number
        self.seed: Seed | None = None
        self.shown: Seed | None = None
        self.submodule = host.get_submodule(site.submodule)  # which `open_sites` has hooked
        self.held.growing_in = (host,)
        ATTACHED.add(self.held)
        self._expected: object = None  # the style and alpha of the seed that the host holds

    @property
    def held(self) -> Seeds:
        """This is the container that stores and runs the modules added after this layer."""
        return cast(Seeds, seeds_at(self.submodule))

    def cost(self, report: SeedStateReport, costs: Costs) -> PartCost:
        """Return the FLOPs per example of the module added after this layer, or 0 if unused."""
        runs = report.alpha > 0 or report.stage is SeedStage.TRAINING
        if not (runs and report.blueprint and report.style):
            return PartCost()
        alpha = report.alpha if report.alpha in (0, 1) else 0.5  # any other costs the same
        flops = costs.seed(self.name, report.blueprint, report.style, alpha)
        return PartCost(flops, costs.profiles[self.name].backprop_flops)

    def peak_cost(self, blueprint: str, limit: Limit, costs: Costs) -> float:
        """Return the most parameters or inference FLOPs that one kind of module could add here."""
        if limit == "flops":
            return max(costs.seed(self.name, blueprint, s, 0.5).inference for s in BlendStyle)
        gate = self.site.width + 1  # the parameters of a `SampleGate`
        return costs.candidates[self.name][blueprint].params + gate

    def legal_blueprints(self, costs: Costs) -> Collection[str]:
        """Return the names of the kinds of module that can be added after this layer."""
        return costs.candidates[self.name]

    def set(self, state: Slot) -> None:
        """Create or delete the module added after this layer, and set its mixing weight."""
        if not state.stage.has_seed:
            self.seed = None
        else:
            name = state.plan.blueprint
            self.seed = self.seed or Seed.new(self.site, name, self.blueprints[name])
            self.seed.set(state.style, state.alpha, state.stage)
        self.install()

    def end(self, keep: bool) -> None:
        """Stop growth after this layer, and remove the module added there unless `keep`."""
        self.held.growing_in, self.held.on_training = (), None
        ATTACHED.discard(self.held)
        put_seeds(self.submodule, {} if keep else {self.number: None})
        close_if_empty(self.submodule)

    def install(self) -> None:
        """Insert the added module, or its temporary stand-in, after this layer of the network."""
        seed = self.shown or self.seed
        self._expected = seed and (seed.style, seed.alpha)
        put_seeds(self.submodule, {self.number: seed})

    @property
    def is_installed(self) -> bool:
        """This tells whether the module added after this layer is still there, as it was set."""
        seed, held = self.shown or self.seed, seeds_at(self.submodule)
        if not held or held.by_number.get(self.number) is not seed:
            return False
        return not seed or (seed.style, seed.alpha) == self._expected
