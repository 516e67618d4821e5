from dataclasses import replace
from functools import partial

import pytest
import torch
from torch import nn

from esper.seeding import RngSeeds
from esper.simic import forecast
from esper.simic.rounds import RoundRunner
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.recipes import ScriptedTamiyo
from esper.tasks.images import task as task_module
from esper.workers.placement import Placement, place
from esper.workers.pool import InlinePool
from tests.support import UsersNet, act, germinate, new_episode, play, tiny_scenario


def run_round(scenario, policy, number=1):
    config = scenario.config
    runner = RoundRunner(config, InlinePool(scenario.setup, place(config.hardware, config.n_envs)))
    return runner.start(number, [policy] * config.n_envs)()


def test_a_group_shares_its_host_and_batches_with_its_twin_and_with_no_other():
    scenario = tiny_scenario(n_envs=5, group_size=2)
    episodes = run_round(scenario, scenario.policy("never"))
    assert [episode.group for episode in episodes] == [0, 0, 1, 1, 2]
    assert all(episode.trace == episode.twin and episode.gain == 0 for episode in episodes)
    later = run_round(scenario, scenario.policy("never"), number=2)
    assert len({episode.twin.validation for episode in episodes + later}) == 6


def test_each_environment_has_its_own_random_stream():
    scenario = tiny_scenario(share_seed_weights=False)
    first, second = run_round(scenario, partial(ScriptedTamiyo, {0: germinate()}))
    assert first.twin is second.twin
    assert first.trace.validation != second.trace.validation


def test_a_group_that_shares_seed_weights_differs_only_by_its_choices():
    scenario = tiny_scenario(share_seed_weights=True)
    first, second = run_round(scenario, partial(ScriptedTamiyo, {0: germinate()}))
    assert first.trace == second.trace != first.twin
    first, second = run_round(scenario, scenario.policy("random"))
    assert first.trace.steps != second.trace.steps


def test_shared_seed_weights_depend_on_the_group_and_the_slot_but_not_on_the_order():
    def weights(host, *slots):
        model = new_episode(tiny_scenario(), rng_seeds=RngSeeds(host, 0, True)).model
        for slot in slots:
            model.act(germinate(slot))
        return {slot: next(model.seeds[slot].parameters()).tolist() for slot in slots}

    grown = weights(0, "mid", "late")
    assert grown == weights(0, "late", "mid")
    assert grown["mid"] != grown["late"]
    assert grown["mid"] != weights(1, "mid")["mid"]


def test_a_seed_with_dropout_does_not_depend_on_the_episodes_beside_it():
    scenario, recipe = tiny_scenario(), {0: germinate(blueprint="dropout")}
    scenario.blueprints["dropout"] = lambda channels: nn.Dropout(0.5)
    state = torch.get_rng_state()
    assert play(scenario, recipe)[0].trace == play(scenario, recipe, recipe)[0].trace
    assert torch.equal(torch.get_rng_state(), state)


def test_batches_are_gathered_once_for_a_group(monkeypatch):
    calls, gather = [], task_module.gather_augmented
    monkeypatch.setattr(task_module, "gather_augmented", lambda *a: calls.append(1) or gather(*a))
    scenario = tiny_scenario(n_envs=3, hardware={"kernels": "torch"})
    run_round(scenario, scenario.policy("random"))
    assert len(calls) == 6 * 2


class CountingPool(InlinePool):
    """Stands for some workers in this process, and counts the steps that their jobs train."""

    steps = 0

    def submit(self, specs, device):
        traces = super().submit(specs, device)()
        self.steps += len({step for trace in traces for step in trace.shared_steps})
        return lambda: traces


@pytest.mark.parametrize("least_flops, models", [(0, 2), (forecast.LEAST_STEP_FLOPS, 3)])
def test_environments_that_will_act_alike_go_to_one_worker(monkeypatch, least_flops, models):
    monkeypatch.setattr(forecast, "LEAST_STEP_FLOPS", least_flops)
    scenario = tiny_scenario(envs=4, episode_length=3, share_seed_weights=True)
    usual, odd = (partial(ScriptedTamiyo, {0: germinate(slot)}) for slot in ("mid", "late"))

    def second_round(workers):
        pool = CountingPool(scenario.setup, Placement(("cpu",), workers, 4))
        runner = RoundRunner(scenario.config, pool)
        runner.start(1, [usual] * 4)()
        before = pool.steps  # with several workers, these include the second round's twin
        return runner.start(2, [usual, odd, usual, usual])(), pool.steps - before

    episodes, steps = second_round(workers=2)
    assert steps == 3 * models
    assert episodes == second_round(workers=1)[0]


def test_a_fossil_goes_on_training_and_is_no_longer_ablated():
    recipe = {0: germinate()}
    scenario = tiny_scenario(max_epochs=8, budget="batches")  # so that every step trains
    live, fossil = play(scenario, recipe, recipe | {4: act("FOSSILIZE")})

    def measured(episode, name):
        return {getattr(state.reports["mid"].metrics, name) for state in episode.trace.states[4:]}

    assert len(measured(live, "loss_contribution")) == 5
    assert len(measured(fossil, "loss_contribution")) == 1
    assert len(measured(fossil, "seed_weight_norm")) == 5


def test_rent_counts_a_seed_only_once_it_is_blended_in():
    (episode,) = play(tiny_scenario(), {0: germinate(blueprint="norm")})
    sizes = [state.signals.metrics.params - episode.twin.params for state in episode.trace.states]
    assert sizes == [0, 0, 16, 16, 16, 16, 16]
    lead = episode.trace.validation.quality - episode.twin.validation.quality
    assert lead - episode.gain == pytest.approx(0.04, abs=0.005)


def test_a_host_with_dropout_that_never_grows_is_its_twin():
    scenario = tiny_scenario(n_envs=3, hardware={"kernels": "torch"})
    task = replace(scenario.task, own_host=lambda: nn.Sequential(nn.Dropout(0.3), UsersNet()))
    episodes = run_round(replace(scenario, task=task), NeverTamiyo)
    assert all(episode.trace == episode.twin for episode in episodes)


def test_a_users_blueprint_gets_its_channels_last_on_the_fused_path_too():
    class PerPixel(nn.Linear):
        def forward(self, h):
            pixels = h.permute(0, 2, 3, 1)
            mapped = super().forward(pixels.view(-1, h.size(1)))
            return mapped.view(pixels.shape).permute(0, 3, 1, 2)

    scenario = tiny_scenario(hardware={"kernels": "fused"})
    scenario.blueprints["mine"] = lambda width: PerPixel(width, width)
    (episode,) = play(scenario, {0: germinate(blueprint="mine")})
    assert episode.trace.grown and episode.gain != 0
