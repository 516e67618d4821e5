"""Describes training runs (episodes): the setup that many share, and what is unique to each."""

import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch

from esper.kasmina.analysis.costs import Costs
from esper.kasmina.hosts.layers import Blueprint
from esper.kasmina.seeds.registry import configured, with_bars
from esper.kasmina.subnetwork.parts import Climb
from esper.leyline.actions import FactoredAction
from esper.leyline.slots import SLOT_ORDER, Sites, ordered_slots
from esper.seeding import RngSeeds
from esper.tamiyo.policy import PolicyFactory
from esper.tasks.fusing import with_kernels
from esper.tasks.mix import Mix, Variant, draw_variant
from esper.tasks.resizing import Resize, resized
from esper.tasks.task import Batch, Task
from esper.tolaria.settings import EpisodeSettings


@dataclass(frozen=True)
class StandIn:
    """Specifies a wider or deeper model, and its compute, to train as a fixed-size baseline."""

    size: Resize
    effort: float = 1.0


@dataclass(frozen=True)
class EpisodeSpec:
    """Specifies what is unique to one training run, such as its random seeds and growth policy."""

    rng_seeds: RngSeeds
    policy: PolicyFactory
    score_test: bool = False  # with a mix, on a host that training never draws
    pregrown: tuple[FactoredAction, ...] = ()  # germinations that are fossils before step 0
    writes_sample: bool = False
    stand_in: StandIn | None = None
    mix: Mix | None = None  # to draw the host from, in place of the setup's


@dataclass(frozen=True)
class EpisodeSetup:
    """Specifies the task, settings and kinds of insertable module that many training runs share."""

    task: Task
    blueprints: Mapping[str, Blueprint]
    settings: EpisodeSettings
    slots: tuple[str, ...] = SLOT_ORDER  # which of early, mid and late are enabled
    mix: Mix | None = None  # each group draws its own host and task from it
    budget_range: tuple[float, float] | None = None  # each group draws a factor on its budget
    allowance: float | None = None  # FLOPs for each example of a step; by default the host's cost
    climb: Climb | None = None  # the sizes that the host may have, if it starts small

    @property
    def sites(self) -> Sites:
        """Return the layers after which a module may be added, with the kinds barred at each."""
        disabled = set(SLOT_ORDER) - set(self.slots)
        enabled = ((slot, site) for slot, site in self.task.sites.items() if slot not in disabled)
        return {slot: with_bars(site, self.blueprints) for slot, site in enabled}

    @cached_property
    def step_validation(self) -> Iterable[Batch]:
        """Return the validation batches that are scored after each decision step."""
        return self.task.scoring("step")

    @cached_property
    def costs(self) -> Costs:
        """Return the base model's FLOPs, and those of each module that could be added to it."""
        blueprints = configured(self.blueprints, self.settings.rules.blueprint_kwargs)
        return self.task.analysis.costs(blueprints, self.sites)

    def spending(self, flops: float) -> Self:
        """Return a copy that trains with the compute of a model costing `flops` per example."""
        task, settings = self.task, replace(self.settings, budget="compute")
        cheapest = self.costs.reference.training * (self.climb.rungs[-1].cost if self.climb else 1)
        batches = task.batches_per_step * flops / cheapest
        whole = math.ceil(batches)
        allowance = cheapest * batches / whole
        return replace(self, task=task.with_steps_of(whole), settings=settings, allowance=allowance)

    @property
    def planned_flops(self) -> float:
        """Return the FLOPs budgeted for one whole training run."""
        allowance = self.allowance or self.costs.reference.training
        return allowance * self.task.examples_per_step * self.settings.length

    def on(self, task: Task, **changes: Any) -> Self:
        """Return a copy for another instance of the same model, keeping the measured FLOP costs."""
        setup = replace(self, task=task, **changes)
        vars(setup)["costs"] = self.costs
        return setup

    def to(self, device: torch.device) -> Self:
        """Return a copy of this training setup with its data on another device."""
        return replace(self, task=self.task.to(device))

    def variant(self, spec: EpisodeSpec) -> Variant:
        """Return a random model, task and run length, drawn with the run's random seed."""
        mix = spec.mix or self.mix
        assert mix
        return draw_variant(mix, spec.rng_seeds.variant, self.settings.length, spec.score_test)

    def for_group(self, spec: EpisodeSpec) -> "EpisodeSetup":
        """Return this setup with the model, task and compute budget drawn for one training run."""
        setup = self._drawn_from_mix(spec) if self.mix else self
        if self.budget_range:
            low, high = map(math.log, self.budget_range)
            times = math.exp(random.Random(spec.rng_seeds.budget).uniform(low, high))
            batches = round(times * setup.task.batches_per_step)
            setup = replace(setup, task=setup.task.with_steps_of(max(batches, 1)))
        if other := spec.stand_in:
            flops = other.effort * setup.costs.reference.training
            setup = replace(setup, task=resized(setup.task, other.size)).spending(flops)
        return setup

    def _drawn_from_mix(self, spec: EpisodeSpec) -> "EpisodeSetup":
        drawn = self.variant(spec)
        settings = replace(self.settings, length=drawn.episode_length)
        slots = ordered_slots(self.sites)[-drawn.slots :]
        task = with_kernels(drawn.task, self.task.fused).to(self.task.device)
        return EpisodeSetup(task, self.blueprints, settings, slots)
