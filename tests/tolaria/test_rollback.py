import math

import pytest
import torch
from torch import nn

from esper import EsperError
from esper.leyline.stages import SeedStage
from esper.simic.buffer import to_trajectory
from esper.simic.rewards import episode_rewards
from tests.support import act, germinate, play, tiny_world


class Poison(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.scale = nn.Parameter(torch.full((), math.inf))

    def forward(self, h):
        return h * self.scale


def test_a_diverged_host_goes_back_a_step_loses_its_seeds_and_pays():
    world = tiny_world()
    world.blueprints["poison"] = Poison
    healthy_recipe = {0: germinate("late")}
    sick, neighbour = play(
        world,
        {0: germinate("late"), 1: germinate("mid", "poison"), 4: act("FOSSILIZE", "late")},
        {},
    )
    steps, states = sick.trace.steps, sick.trace.states
    assert [step.rolled_back for step in steps] == [False, False, True, False, False, False]
    assert {states[3].reports[slot].stage for slot in ("mid", "late")} == {SeedStage.EMBARGOED}
    (healthy,) = play(world, healthy_recipe)
    before = healthy.trace.states[2]
    without_seed = (
        before.signals.metrics.val_loss + before.reports["late"].metrics.loss_contribution
    )
    assert states[3].signals.metrics.val_loss == pytest.approx(without_seed)
    assert math.isfinite(sick.trace.validation.loss)
    assert neighbour.trace.validation == neighbour.twin.validation

    rewards = episode_rewards(sick, world.config.rewards)
    world.config.rewards.rollback_charge = 0
    assert sum(episode_rewards(sick, world.config.rewards)) - sum(rewards) == pytest.approx(5)
    assert to_trajectory(sick, rewards, world.space, True).observations.isfinite().all()


def test_when_the_twin_diverges_too_the_learning_rate_is_blamed(train):
    with pytest.raises(EsperError, match=r"Lower task\.lr"):
        train(task={"lr": 1e5})
