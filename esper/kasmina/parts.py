"""This module defines a model's growable parts, such as a slot, where a module can be added."""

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
    open_site,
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
    """This is the FLOPs per example that one added part costs on top of the original model."""

    flops: Flops = Flops()
    backprop_flops: float = 0.0  # through frozen layers; parts share it, so the largest counts


class GrowablePart(Protocol):
    """This is the interface of any part of a model that a policy can enlarge during training.

    Its state is a `Slot` of plain data, which actions change. The part makes the running model
    follow that state. Its reports, and not its modules, fix its costs and its legal actions, so
    that both can be worked out for any earlier step.
    """

    def cost(self, report: SeedStateReport, costs: Costs) -> PartCost:
        """Return the FLOPs per example that this part adds to the model, in the reported state."""

    def peak_cost(self, blueprint: str, limit: Limit, costs: Costs) -> float:
        """Return the most parameters or FLOPs that one kind of module could add to the model."""

    def legal_blueprints(self, costs: Costs) -> Collection[str]:
        """Name the kinds of module that may be added here, if the size limits leave room."""

    def set(self, state: Slot) -> None:
        """Create, reweight or delete this part's modules, so that the model matches `state`."""

    def end(self, keep: bool) -> None:
        """Stop growing, and either leave what has grown in the model or take it out."""


class SeedSlot:
    """This manages one attachment point: it adds a module (seed) to a submodule's output.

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
        self.submodule = open_site(host, site.submodule)
        self.held.growing_in = (host,)
        ATTACHED.add(self.held)
        self._expected: object = None  # the style and alpha of the seed that the host holds

    @property
    def held(self) -> Seeds:
        """This is the child module that stores and runs everything added at this submodule."""
        return cast(Seeds, seeds_at(self.submodule))

    def cost(self, report: SeedStateReport, costs: Costs) -> PartCost:
        """Return the FLOPs per example of the module added here, or zero if it does not run."""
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
        """Name the kinds of module that can run on this attachment point's features."""
        return costs.candidates[self.name]

    def set(self, state: Slot) -> None:
        """Create or delete the added module to match `state`, and set how it is blended in."""
        if not state.stage.has_seed:
            self.seed = None
        else:
            name = state.plan.blueprint
            self.seed = self.seed or Seed.new(self.site, name, self.blueprints[name])
            self.seed.set(state.style, state.alpha, state.stage)
        self.install()

    def end(self, keep: bool) -> None:
        """Stop managing this attachment point, and remove its added module unless `keep` is set."""
        self.held.growing_in, self.held.on_training = (), None
        ATTACHED.discard(self.held)
        put_seeds(self.submodule, {} if keep else {self.number: None})
        close_if_empty(self.submodule)

    def install(self) -> None:
        """Put this attachment point's added module, or its temporary stand-in, into the network."""
        seed = self.shown or self.seed
        self._expected = seed and (seed.style, seed.alpha)
        put_seeds(self.submodule, {self.number: seed})

    @property
    def is_installed(self) -> bool:
        """This tells whether the network still has the module that `install` put in, unchanged."""
        seed, held = self.shown or self.seed, seeds_at(self.submodule)
        if not held or held.by_number.get(self.number) is not seed:
            return False
        return not seed or (seed.style, seed.alpha) == self._expected
