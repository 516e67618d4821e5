"""This module says what a growable part of a model is, and has the first kind: a slot for seeds."""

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
    """This is what a part adds to the reference model's FLOPs for one example."""

    flops: Flops = Flops()
    backprop_flops: float = 0.0  # through frozen layers; parts share it, so the largest counts


class GrowablePart(Protocol):
    """This is something that a policy can grow in a model while the model trains.

    Its state is a `Slot` of plain data, which actions change. The part makes the running model
    follow that state. Its reports, and not its modules, fix its costs and its legal actions, so
    that both can be worked out for any earlier step.
    """

    def cost(self, report: SeedStateReport, costs: Costs) -> PartCost:
        """Return what the part costs in the reported state."""

    def peak_cost(self, blueprint: str, limit: Limit, costs: Costs) -> float:
        """Return the most that a blueprint could ever count towards a limit."""

    def legal_blueprints(self, costs: Costs) -> Collection[str]:
        """Return the blueprints that a GERMINATE may name, if the limits leave room."""

    def set(self, state: Slot) -> None:
        """Build, reweight or free the part's modules to match its state."""

    def end(self, keep: bool) -> None:
        """Stop growing, and either leave what has grown in the model or take it out."""


class SeedSlot:
    """This growable part holds one seed at a time, on the output of a submodule of the host.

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
        """This is the container of all the seeds on the slot's submodule."""
        return cast(Seeds, seeds_at(self.submodule))

    def cost(self, report: SeedStateReport, costs: Costs) -> PartCost:
        """Return the cost of the reported seed, which is nothing unless it runs."""
        runs = report.alpha > 0 or report.stage is SeedStage.TRAINING
        if not (runs and report.blueprint and report.style):
            return PartCost()
        alpha = report.alpha if report.alpha in (0, 1) else 0.5  # any other costs the same
        flops = costs.seed(self.name, report.blueprint, report.style, alpha)
        return PartCost(flops, costs.profiles[self.name].backprop_flops)

    def peak_cost(self, blueprint: str, limit: Limit, costs: Costs) -> float:
        """Return a seed's parameters or inference FLOPs in its most expensive blend style."""
        if limit == "flops":
            return max(costs.seed(self.name, blueprint, s, 0.5).inference for s in BlendStyle)
        gate = self.site.width + 1  # the parameters of a `SampleGate`
        return costs.candidates[self.name][blueprint].params + gate

    def legal_blueprints(self, costs: Costs) -> Collection[str]:
        """Return the blueprints that work on this slot's features."""
        return costs.candidates[self.name]

    def set(self, state: Slot) -> None:
        """Build or free the seed as the stage asks, and give it its style and alpha."""
        if not state.stage.has_seed:
            self.seed = None
        else:
            name = state.plan.blueprint
            self.seed = self.seed or Seed.new(self.site, name, self.blueprints[name])
            self.seed.set(state.style, state.alpha, state.stage)
        self.install()

    def end(self, keep: bool) -> None:
        """Release the submodule, and remove the seed from it unless `keep` is true."""
        self.held.growing_in, self.held.on_training = (), None
        ATTACHED.discard(self.held)
        put_seeds(self.submodule, {} if keep else {self.number: None})
        close_if_empty(self.submodule)

    def install(self) -> None:
        """Put the seed, or the one that is shown in its place, into the host."""
        seed = self.shown or self.seed
        self._expected = seed and (seed.style, seed.alpha)
        put_seeds(self.submodule, {self.number: seed})

    @property
    def is_installed(self) -> bool:
        """This tells whether the host still holds what `install` put there, unchanged."""
        seed, held = self.shown or self.seed, seeds_at(self.submodule)
        if not held or held.by_number.get(self.number) is not seed:
            return False
        return not seed or (seed.style, seed.alpha) == self._expected
