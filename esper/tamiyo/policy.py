"""This module defines the interface of policies that add modules to a model as it trains."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from esper.leyline.actions import TamiyoDecision
from esper.leyline.reports import Reports, Rung
from esper.leyline.rules import LifecycleRules
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import Sites, ordered_slots, topology_of
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.space import ActionSpace


@runtime_checkable
class TamiyoPolicy(Protocol):
    """A policy decides at each step of one model's training whether to add or remove modules."""

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Choose the action for this step, among those that the masks allow."""


PolicyFactory = Callable[[int], TamiyoPolicy]  # builds a policy from an episode's random seed
Starter = Callable[[Sequence[Rung]], int]  # from a model's ladder, the rung at which to start


def starter_of(policy: TamiyoPolicy) -> Starter | None:
    """Return a policy's method `starting_rung`. A policy without one is given the whole model."""
    return getattr(policy, "starting_rung", None)


def offers_to(policy: TamiyoPolicy) -> tuple[TamiyoDecision, ...]:
    """Return a policy network's answers to the sizes that it was offered; other policies' none."""
    return tuple(getattr(policy, "offers", ()))


def starting_at(rung: int) -> Starter | None:
    """Return a choice of one rung, or of the last on a shorter ladder. The whole needs none."""
    return (lambda ladder: min(rung, len(ladder) - 1)) if rung else None


@dataclass(frozen=True)
class HostSpec:
    """This tells a policy which modules can be added to a model, where, and by what rules."""

    sites: Sites
    blueprints: tuple[str, ...]
    episode_length: int
    rules: LifecycleRules
    varies: bool = False  # some hosts have fewer slots, or shorter episodes
    topologies: tuple[str, ...] = ()  # of all the hosts together, if they differ
    starts_small: bool = False  # a policy may choose a size from each host's ladder
    budget: str = "compute"  # with "batches", a seed's compute comes on top of the model's

    @property
    def topology(self) -> str:
        """This names the kinds of layer after which modules can be added, such as `cnn+mlp`."""
        return topology_of(self.sites)

    @property
    def space(self) -> ActionSpace:
        """This is the action space: where modules can be added to the model, and which kinds."""
        return ActionSpace(ordered_slots(self.sites), self.blueprints, self.starts_small)


# These are the files of the trained policies that come with Esper, by name.
SHIPPED = {"pretrained": Path(__file__).parents[1] / "pretrained" / "slotwise.pt"}
