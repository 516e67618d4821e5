"""Describes training runs (episodes): the setup that many share, and what is unique to each."""

import math
import random
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
from torch import nn

from esper.kasmina.analysis.costs import Costs
from esper.kasmina.hosts.layers import Blueprint
from esper.kasmina.saving.grown import bare_host
from esper.kasmina.seeds.registry import configured, with_bars
from esper.kasmina.subnetwork.ladder import Ladder, NoLadderError, find_ladder
from esper.kasmina.subnetwork.parts import FINE, Climb
from esper.leyline.actions import FactoredAction
from esper.leyline.reports import Rung
from esper.leyline.slots import SLOT_ORDER, Sites, ordered_slots
from esper.seeding import RngSeeds, seeded
from esper.tamiyo.policy import PolicyFactory, TamiyoPolicy, starter_of
from esper.tasks.fusing import with_kernels
from esper.tasks.images.task import ImageTask
from esper.tasks.mix import Mix, Variant, draw_variant
from esper.tasks.recorded.task import RecordedTask
from esper.tasks.resizing import Resize, resized
from esper.tasks.task import Batch, Task
from esper.tolaria.settings import EpisodeSettings
from esper.tolaria.small_start import WholeBudget, chosen_rung, climb_from, rungs_of

USUAL_RUNGS = 7  # down to a 64th of the cost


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
    starts_small: bool = False  # each episode's policy picks such a climb from the host's ladder
    shown_epoch: float | None = None  # the batches of an epoch as policies are told, if not true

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

    @cached_property
    def ladder(self) -> Ladder:
        """Return the host's sizes, the whole first, or none if it always trains whole."""
        with suppress(NoLadderError):
            if self.starts_small:
                return tuple(find_ladder(self._new_host(), self.task.analysis.example, FINE))
        return ()

    @property
    def hosts_vary(self) -> bool:
        """Tell whether each group has a model of its own, which may lack some slots or sizes."""
        return self.mix is not None or isinstance(self.task, RecordedTask)

    @property
    def most_rungs(self) -> int:
        """Return how many sizes a host may have, which is 1 if all train whole."""
        return USUAL_RUNGS if self.hosts_vary and self.starts_small else max(len(self.ladder), 1)

    @cached_property
    def rungs(self) -> tuple[Rung, ...]:
        """Return what a policy is told of each size: its costs, and what the budget buys it."""
        task, size = self.task, self.task.batch_size
        if not self.ladder:
            return ()
        flops = self.costs.reference.training * size
        allowed = WholeBudget(self.planned_flops / flops, math.inf, size, flops, self.epoch)
        return tuple(rungs_of(self.ladder, allowed, self._new_host(), task.analysis.example))

    def start_for(self, policy: TamiyoPolicy) -> int:
        """Ask a policy for its starting rung. It is 0 unless hosts may start small."""
        starter = starter_of(policy)
        return chosen_rung(self.rungs, starter) if starter and self.rungs else 0

    def starting_at(self, rung: int) -> Self:
        """Return a copy whose host starts at a rung, with as many more batches as that buys."""
        if not self.rungs:
            return self
        setup = self.on(self.task, climb=climb_from(rung, self.ladder, self.rungs))
        return setup.spending(self.allowance or self.costs.reference.training)

    @seeded(0)
    def _new_host(self) -> nn.Module:
        return bare_host(self.task.build_host().to(self.task.device))

    def spending(self, flops: float) -> Self:
        """Return a copy that trains with the compute of a model costing `flops` per example."""
        task, settings = self.task, replace(self.settings, budget="compute")
        cheapest = self.costs.reference.training * (self.climb.rungs[-1].cost if self.climb else 1)
        batches = task.batches_per_step * flops / cheapest
        whole = math.ceil(batches)
        allowance = cheapest * batches / whole
        return self.on(task.with_steps_of(whole), settings=settings, allowance=allowance)

    @property
    def epoch(self) -> float | None:
        """Return the batches in one pass over the training data, as policies are told."""
        return self.shown_epoch or self.task.count_epoch(None)

    @property
    def planned_flops(self) -> float:
        """Return the FLOPs budgeted for one whole training run."""
        allowance = self.allowance or self.costs.reference.training
        return allowance * self.task.examples_per_step * self.settings.length

    def on(self, task: Task, **changes: Any) -> Self:
        """Return a copy for another instance of the same model, keeping its costs and sizes."""
        setup = replace(self, task=task, **changes)
        vars(setup).update(costs=self.costs, ladder=self.ladder)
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
        if counts := self.task.config.class_counts:
            assert isinstance(setup.task, ImageTask)
            draw = random.Random(spec.rng_seeds.classes)
            # The policy is told the epochs of all the data, so only its curve shows the classes.
            fewer = setup.task.with_classes(draw.choice(counts), draw)
            setup = setup.on(fewer, shown_epoch=setup.epoch)
        if self.budget_range:
            low, high = map(math.log, self.budget_range)
            times = math.exp(random.Random(spec.rng_seeds.budget).uniform(low, high))
            if self.starts_small:  # a step may be worth less than one batch of the whole model
                setup = setup.spending(times * setup.costs.reference.training)
            else:
                batches = round(times * setup.task.batches_per_step)
                setup = setup.on(setup.task.with_steps_of(max(batches, 1)))
        if other := spec.stand_in:
            flops = other.effort * (setup.allowance or setup.costs.reference.training)
            task = resized(setup.task, other.size)
            setup = replace(setup, task=task, starts_small=False).spending(flops)
        return setup

    def _drawn_from_mix(self, spec: EpisodeSpec) -> "EpisodeSetup":
        drawn = self.variant(spec)
        settings = replace(self.settings, length=drawn.episode_length)
        slots = ordered_slots(self.sites)[-drawn.slots :]
        task = with_kernels(drawn.task, self.task.fused).to(self.task.device)
        return EpisodeSetup(task, self.blueprints, settings, slots, starts_small=self.starts_small)
