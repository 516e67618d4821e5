import gc
from dataclasses import replace

import pytest
import torch
from torch import nn

from esper.leyline.actions import FactoredAction
from esper.leyline.stages import InvalidStateMachineError
from esper.simic.learners.lstm import PPOLearner
from esper.simic.scenario import scenario_on
from esper.tolaria.episode import step_group
from tests.support import (
    UsersNet,
    act,
    germinate,
    new_episode,
    play,
    same_state,
    tiny_scenario,
)


def finish(episode):
    while not episode.done:
        episode.step()
    return episode.trace()


def stored(policy="random", **changes):
    scenario = tiny_scenario(max_epochs=9, task={"flip": True, "shift": 1}, **changes)
    factory = PPOLearner(scenario).policies(1)[0] if policy == "lstm" else scenario.policy(policy)
    return new_episode(scenario, factory)


def with_dropout():
    scenario = tiny_scenario(max_epochs=9)
    task = replace(scenario.task, own_host=lambda: nn.Sequential(nn.Dropout(0.2), UsersNet()))
    scenario = scenario_on(task, scenario.config)
    return new_episode(scenario, scenario.policy("random"))


EPISODES = {
    "random": stored,
    "a learned policy that samples": lambda: stored("lstm"),
    "the heuristic": lambda: stored("heuristic"),
    "float16": lambda: stored(hardware={"amp": True, "amp_dtype": "float16"}),
    "a user's host with dropout": with_dropout,
}


@pytest.mark.parametrize("name", EPISODES)
def test_a_fork_goes_on_as_the_original_would_and_leaves_it_alone(name):
    torch.manual_seed(0)
    expected = finish(never_forked := EPISODES[name]())
    torch.manual_seed(0)
    episode, forks = EPISODES[name](), []
    for _ in range(6):
        forks.append(episode.fork())
        episode.step()
    assert any(state.signals.live_slots for state in expected.states[:6])
    for each in (forks[5].fork(), episode, forks[0], forks[3], forks[5]):
        assert finish(each) == expected and same_state(each.model.host, never_forked.model.host)


def test_forks_take_actions_from_outside_and_match_a_recipe():
    scenario = tiny_scenario()
    trunk, random = new_episode(scenario), torch.get_rng_state()
    trunk.step()
    for blueprint in ("norm", "conv_heavy"):
        fork, action = trunk.fork(), germinate("late", blueprint)
        assert fork.masks.allows(action)
        assert fork.step(action).reports["late"].blueprint == blueprint
        assert finish(fork).states == finish(new_episode(scenario, {1: action})).states
    assert finish(trunk) == play(scenario, {})[0].twin
    assert torch.equal(torch.get_rng_state(), random)


def test_an_impossible_action_is_refused_and_costs_nothing():
    scenario = tiny_scenario()
    episode, calm = new_episode(scenario), new_episode(scenario)
    episode.model.lifecycle.rules = replace(episode.model.lifecycle.rules, max_params=400)
    for action, message in ((act("PRUNE"), "DORMANT"), (germinate(), "exceed max_params")):
        with pytest.raises(InvalidStateMachineError, match=message):
            episode.step(action)
    assert finish(episode) == finish(calm)
    with pytest.raises(InvalidStateMachineError, match="over"):
        episode.step(FactoredAction())


def test_a_fork_of_a_compiled_host_runs_its_own_weights(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: lambda *args: function(*args))
    episode = stored(hardware={"compile": True})
    fork = episode.fork()
    assert finish(fork) == finish(episode) == finish(stored(hardware={"kernels": "torch"}))


def test_any_member_of_a_group_can_be_forked():
    group = [stored(), stored()]
    for _ in range(2):
        step_group(group, [None] * len(group))
    assert finish(group[1].fork()) == finish(group[0]) == finish(group[1])


def test_finished_episodes_leave_nothing_for_the_garbage_collector():
    scenario = tiny_scenario()
    gc.collect()
    before = sum(type(each) is nn.Conv2d for each in gc.get_objects())
    play(scenario, {0: germinate()})
    assert sum(type(each) is nn.Conv2d for each in gc.get_objects()) == before
