"""The one interface of every policy, and what a policy is made for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from esper.leyline.actions import TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.rules import LifecycleRules
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import Sites, ordered_slots, topology_of
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.space import ActionSpace


@runtime_checkable
class TamiyoPolicy(Protocol):
    """Decides for one host through one episode, so it may remember what it has seen."""

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision: ...


PolicyFactory = Callable[[int], TamiyoPolicy]  # from the `rng_seed` of the episode's draws


@dataclass(frozen=True)
class HostSpec:
    """What a policy's builder is told of the hosts that it will grow."""

    sites: Sites
    blueprints: tuple[str, ...]
    episode_length: int
    rules: LifecycleRules
    varies: bool = False  # some hosts have fewer slots, or shorter episodes
    topologies: tuple[str, ...] = ()  # of all the hosts, where they vary in that

    @property
    def topology(self) -> str:
        return topology_of(self.sites)

    @property
    def space(self) -> ActionSpace:
        return ActionSpace(ordered_slots(self.sites), self.blueprints)
