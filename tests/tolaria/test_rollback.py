import math
from dataclasses import replace

import pytest
import torch
from torch import nn

import esper
from esper import EsperError
from esper.leyline.stages import SeedStage
from esper.simic.buffer import to_trajectory
from esper.simic.rewards import episode_rewards
from tests.support import act, germinate, new_episode, play, scores_of, tiny_scenario, view_of
from tests.tasks.digits_mix import DigitsMix


class Poison(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.scale = nn.Parameter(torch.full((), math.inf))

    def forward(self, h):
        return h * self.scale


def test_a_diverged_host_goes_back_a_step_loses_its_seeds_and_pays():
    scenario = tiny_scenario()
    scenario.blueprints["poison"] = Poison
    healthy_recipe = {0: germinate("late")}
    sick, neighbour = play(
        scenario,
        {0: germinate("late"), 1: germinate("mid", "poison"), 4: act("FOSSILIZE", "late")},
        {},
    )
    steps, states = sick.trace.steps, sick.trace.states
    assert [step.rolled_back for step in steps] == [False, False, True, False, False, False]
    assert {states[3].reports[slot].stage for slot in ("mid", "late")} == {SeedStage.EMBARGOED}
    (healthy,) = play(scenario, healthy_recipe)
    before = healthy.trace.states[2]
    without_seed = (
        before.signals.metrics.val_loss + before.reports["late"].metrics.loss_contribution
    )
    assert states[3].signals.metrics.val_loss == pytest.approx(without_seed)
    assert math.isfinite(sick.trace.validation.loss)
    assert neighbour.trace.validation == neighbour.twin.validation

    rewards = episode_rewards(sick, scenario.config.rewards)
    scenario.config.rewards.rollback_charge = 0
    assert sum(episode_rewards(sick, scenario.config.rewards)) - sum(rewards) == pytest.approx(5)
    trajectory = to_trajectory(sick, rewards, view_of(scenario))
    assert trajectory.observations.isfinite().all()


def test_when_the_twin_diverges_too_the_learning_rate_is_blamed(train):
    with pytest.raises(EsperError, match=r"Lower task\.lr"):
        train(task={"lr": 1e5})


FLOAT16 = {"amp": True, "amp_dtype": "float16"}


def scales(recipe):
    """Return float16's loss scale after each step of 8 batches, and the episode."""
    scenario = tiny_scenario(hardware=FLOAT16, budget="batches", task={"batches_per_step": 8})
    scenario.blueprints["poison"] = Poison
    episode, found = new_episode(scenario, recipe), []
    while not episode.done:
        episode.step()
        found.append(episode.trainer.scaler.get_scale())
    return found, episode


def test_neither_an_unseen_seed_that_overflows_nor_a_rollback_moves_the_hosts_scale():
    healthy, twin = scales({})
    found, sick = scales({1: germinate("mid", "poison")})
    own, twins = ([scores_of(state) for state in each.controller.states] for each in (sick, twin))
    assert own[:3] == twins[:3] and found[:2] == healthy[:2]
    assert sick.controller.steps[2].rolled_back and found[2] == found[1]
    assert own[-1].val_loss < own[3].val_loss


def test_a_blended_seed_that_overflows_lowers_the_scale_even_on_a_frozen_host():
    scenario = tiny_scenario(hardware=FLOAT16, budget="batches")  # two batches, and two halvings
    episode = new_episode(scenario, {0: germinate()})
    episode.step()
    for parameter in episode.model.host_parameters():
        parameter.requires_grad_(False)
    scaler = episode.trainer.scaler
    scaler.update(2.0**30)
    weight = episode.model.seeds["mid"].body[0].weight
    episode.step()
    assert scaler.get_scale() == 2.0**28 and weight.isfinite().all()


@pytest.mark.usefixtures("varied_digits")
def test_a_drawn_host_that_diverges_stops_neither_a_run_nor_its_evaluation(train, monkeypatch):
    def too_fast(*given):
        task = draw_task(*given)
        return replace(task, config=replace(task.config, optimizer="sgd", lr=1e6))

    draw_task = DigitsMix.draw_task
    monkeypatch.setattr(DigitsMix, "draw_task", too_fast)
    run = train(vary_hosts=True)
    assert '"rollback"' in (run.run_dir / "events.jsonl").read_text()
    evaluation = esper.evaluate(run.run_dir, episodes=2, hardware={"workers": 1}, quiet=True)
    assert "never" in evaluation["policies"]
