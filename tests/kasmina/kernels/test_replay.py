"""A built-in host that replays its recorded batch trains exactly as one that runs its Python."""

from copy import deepcopy

import pytest
import torch

from esper.kasmina.kernels.launching import Recording
from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.leyline.actions import BlendStyle
from tests.support import act, germinate, new_episode, same_state, tiny_scenario


def scenario(**task):
    task = {"batch_size": 24, "batches_per_step": 4, **task}
    return tiny_scenario(episode_length=8, budget="batches", task=task)


def played(episode):
    calls = []
    episode.model.host.register_forward_hook(lambda host, *_: calls.append(host.training))
    while not episode.done:
        episode.step()
    return sum(calls)


@pytest.mark.parametrize(
    ("blueprint", "style", "optimizer"),
    list(zip(CNN_BLUEPRINTS, [*BlendStyle] * 3, ["sgd", "adamw"] * 4, strict=False)),
)
def test_a_replayed_episode_is_the_eager_one(blueprint, style, optimizer, monkeypatch):
    recipe = {1: germinate("mid", blueprint, style=style), 6: act("PRUNE")}
    replayed, eager = (new_episode(scenario(optimizer=optimizer), recipe) for _ in range(2))
    python_passes = played(replayed)
    monkeypatch.setattr(eager.graphs, "_follow_model", lambda: False)
    assert python_passes < played(eager) / 2
    assert same_state(replayed.model.host, eager.model.host)
    assert replayed.controller.states == eager.controller.states


@pytest.mark.parametrize("blueprint", CNN_BLUEPRINTS)
def test_an_unseen_seed_full_of_nan_leaves_its_host_alone(blueprint):
    twin, episode = new_episode(scenario()), new_episode(scenario())
    episode.model.act(germinate("mid", blueprint, style=BlendStyle.GATED_GATE))
    for parameter in episode.model.seeds["mid"].parameters():
        torch.nn.init.constant_(parameter, torch.nan)
    twin.step(), episode.step()
    state = episode.model.host.state_dict()
    assert all(torch.equal(state[key], each) for key, each in twin.model.host.state_dict().items())


def test_a_fork_of_a_replaying_episode_has_memory_of_its_own():
    episode = new_episode(scenario())
    episode.step()
    fork, before = episode.fork(), deepcopy(episode.model.host.state_dict())
    fork.step()
    torch.testing.assert_close(episode.model.host.state_dict(), before, rtol=0, atol=0)
    episode.step()
    assert same_state(episode.model.host, fork.model.host)


def test_work_that_reads_a_value_in_python_is_not_recorded():
    with pytest.raises(RuntimeError, match="cannot be recorded"):
        Recording(lambda: torch.ones(()).item())
