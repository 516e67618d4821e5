"""This module gives a preset's episodes a budget in TFLOP, and lets their host start small."""

from dataclasses import replace

from esper.seeding import RngSeeds
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.policy import Starter
from esper.tolaria.length import Length
from esper.tolaria.opening import opening_of
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec


def with_budget(setup: EpisodeSetup, tflop: float) -> EpisodeSetup:
    return setup.spending(setup.costs.reference.training * tflop * 1e12 / setup.planned_flops)


def starting_small(setup: EpisodeSetup, starter: Starter) -> EpisodeSetup:
    """Return the setup at the size that `starter` picks, with as many more batches as that buys."""
    size, flops = setup.task.batch_size, setup.costs.reference.training
    batches = setup.planned_flops / flops / size
    length = Length(setup.settings.length, batches, None, setup.task.count_epoch(None), size)
    spec = EpisodeSpec(RngSeeds(0, 0), NeverTamiyo)
    _, climb = opening_of(setup, spec, length, setup.task.batches(0), 0, False, starter)
    return replace(setup, climb=climb).spending(setup.allowance or flops) if climb else setup
