"""What all the episodes of a run have in common, and what sets one apart."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from esper.config import TrainingConfig
from esper.errors import ConfigError
from esper.kasmina.layers import Blueprint
from esper.kasmina.registry import BlueprintRegistry
from esper.kasmina.sites import Sites
from esper.leyline.actions import FactoredAction
from esper.leyline.slots import SLOT_ORDER, ordered_slots
from esper.simic.seeding import Stream, derive
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.space import ActionSpace
from esper.tasks.mix import Mix, Variant, draw_variant, mix_around
from esper.tasks.registry import load_task
from esper.tasks.task import Task


@dataclass(frozen=True)
class EpisodeSpec:
    """With the world, this fixes an episode entirely, wherever it runs."""

    host_seed: int  # initial weights and batches, shared by a group and its twin
    own_seed: int  # the policy's draws and the seeds' weights
    policy: PolicyFactory
    score_test: bool = False  # with `vary_hosts`, on a host that training never draws
    pregrown: tuple[FactoredAction, ...] = ()  # germinations that are fossils before step 0
    writes_sample: bool = False
    shares_seed_weights: bool = False  # draw them from `host_seed` instead


@dataclass(frozen=True)
class World:
    config: TrainingConfig
    task: Task
    blueprints: Mapping[str, Blueprint]
    mix: Mix | None = None

    @property
    def sites(self) -> Sites:
        disabled = set(SLOT_ORDER) - set(self.config.slots)
        return {slot: site for slot, site in self.task.sites.items() if slot not in disabled}

    @property
    def space(self) -> ActionSpace:
        return ActionSpace(ordered_slots(self.sites), tuple(self.blueprints))

    @property
    def summary(self) -> str:
        return self.task.summary + "; each group draws a host and a task of its own" * bool(
            self.mix
        )

    def variant(self, spec: EpisodeSpec) -> Variant:
        assert self.mix
        seed = derive(spec.host_seed, Stream.VARIANTS)
        return draw_variant(self.mix, seed, self.config.max_epochs, held_out=spec.score_test)

    def for_host(self, spec: EpisodeSpec) -> "World":
        """With `vary_hosts`, the world as that episode's group has drawn it."""
        if self.mix is None:
            return self
        drawn = self.variant(spec)
        slots = list(self.space.slots[-drawn.slots :])
        config = replace(self.config, max_epochs=drawn.episode_length, slots=slots)
        return World(config, drawn.task.to(self.task.device), self.blueprints)


def load_world(config: TrainingConfig) -> World:
    task = load_task(config.task)
    mix = mix_around(task) if config.vary_hosts else None
    world = World(config, task, BlueprintRegistry.blueprints(task.topology), mix)
    if not world.sites:
        raise ConfigError(f"slots must name one of {', '.join(task.sites)} for this host.")
    return world
