"""`esper.make_env` is the inner loop of a training run, as Gymnasium and its users expect one."""

import warnings
from functools import partial

import numpy as np
import pytest
from torch import nn

import esper
from esper.leyline.actions import FactoredAction, LifecycleOp
from tests.support import UsersNet, digit_loaders, events_of, tiny_config

gymnasium = pytest.importorskip("gymnasium")
pytestmark = pytest.mark.slow


def indices_of(env, action):
    parts = action | {"move": (action["op"], action.get("slot", ""))}
    return [values.index(parts.get(head, values[0])) for head, values in env.action_heads.items()]


def test_gymnasiums_checker_has_nothing_to_say():
    from gymnasium.utils.env_checker import check_env

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        check_env(esper.make_env(tiny_config(max_epochs=3)))


@pytest.mark.parametrize(
    "changes",
    [
        {"rewards": {"family": "gain"}, "n_envs": 3, "group_size": 2},
        {"rewards": {"family": "contribution"}},
        {"rewards": {"family": "loss", "mode": "sparse"}},
        {"rewards": {"family": "lead", "kwargs": {"scale": 3}}, "vary_hosts": True},
    ],
)
@pytest.mark.usefixtures("varied_digits")
def test_a_runs_actions_earn_what_they_earned_in_the_run(train, changes):
    esper.register_reward("lead")(lambda host, twin, scale: scale * (twin.val_loss - host.val_loss))
    run, env = train(seed=5, **changes), esper.make_env(tiny_config(**changes))
    decisions, earned, gains = events_of(run.run_dir, "decision"), [], []
    for decision in decisions:
        if decision["step"] == 0:
            env.reset(seed=None if earned else 5)
        _, reward, over, _, info = env.step(indices_of(env, decision["action"]))
        earned.append(reward)
        gains += [info["gain"]] if over else []
    assert earned == pytest.approx([decision["reward"] for decision in decisions]) and any(earned)
    assert np.mean(gains) == pytest.approx(np.mean([record.gain for record in run.history]))


def test_an_action_is_legal_just_when_the_masks_say_so_and_else_waits():
    env = esper.make_env(tiny_config(max_epochs=40, task={"batches_per_step": 1}))
    env.reset(seed=0)
    env.action_space.seed(0)
    refused = []
    for _ in range(40):
        action, masks = env.action_space.sample(), env.action_masks()
        info = env.step(action)[-1]
        assert len(masks) == env.action_space.nvec.sum()
        assert info["illegal_action"] == bool(info["reason"]) == (not masks[action[0]])
        refused.append(info["illegal_action"])
    assert 0 < sum(refused) < 40
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(action)

    def after(action):
        env.reset(seed=0)
        return env.step(indices_of(env, action))

    waited, pruned = after({"op": "WAIT"}), after({"op": "PRUNE", "slot": "mid"})
    assert (waited[0] == pruned[0]).all() and "mid is DORMANT" in pruned[-1]["reason"]
    with pytest.raises(gymnasium.error.InvalidAction):
        env.step(-np.ones_like(action))


def test_vector_environments_agree_in_and_out_of_process():
    def played(vector):
        envs = vector([partial(esper.make_env, tiny_config(max_epochs=2))] * 2)
        envs.reset(seed=1)
        envs.action_space.seed(0)
        observations = np.stack([envs.step(envs.action_space.sample())[0] for _ in range(4)])
        assert np.shape(envs.call("action_masks"))[0] == 2
        envs.close()
        return observations

    inline = played(gymnasium.vector.SyncVectorEnv)
    assert (inline == played(gymnasium.vector.AsyncVectorEnv)).all()
    assert (inline[:, 0] != inline[:, 1]).any()


def test_maskable_ppo_trains_on_it_and_then_grows_another_model():
    sb3 = pytest.importorskip("sb3_contrib")
    env, illegal = esper.make_env(tiny_config()), []

    def watch(names, _):
        illegal.extend(info["illegal_action"] for info in names["infos"])
        return True

    agent = sb3.MaskablePPO("MlpPolicy", env, n_steps=12, batch_size=12, seed=0).learn(24, watch)
    assert illegal == [False] * 24
    policy = env.as_policy(lambda seen, masks: agent.predict(seen, action_masks=masks)[0])
    options = {"episode_length": 6, "batches_per_step": 1, "quiet": True}
    grown = esper.grow(UsersNet(), *digit_loaders(), policy=policy, **options)
    assert any(record.seeds for record in grown.history)


def test_an_agent_that_asks_for_a_missing_slot_waits():
    env = esper.make_env(tiny_config())
    early = indices_of(env, FactoredAction(LifecycleOp.GERMINATE, "early", "norm").to_dict())
    options = {"episode_length": 1, "batches_per_step": 1, "slots": ["body.1"], "quiet": True}
    grown = esper.grow(
        UsersNet(), *digit_loaders(), policy=env.as_policy(lambda *_: early), **options
    )
    assert grown.history[0].action == {"op": "WAIT"}


def test_an_agent_keeps_the_rules_and_the_blueprints_settings_that_it_learned_under():
    @esper.BlueprintRegistry.register("wide")
    def wide(channels, dilation=1):
        return nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation)

    try:
        env = esper.make_env(
            tiny_config(max_seeds=1, blueprints={"kwargs": {"wide": {"dilation": 2}}})
        )
        sow = indices_of(env, {"op": "GERMINATE", "slot": "early", "blueprint": "wide"})
        # Its last legal move among the wait and the three germinations.
        policy = env.as_policy(lambda _, masks: [masks[:4].nonzero()[0][-1], *sow[1:]])
        options = {"episode_length": 6, "batches_per_step": 1, "quiet": True}
        grown = esper.grow(UsersNet(), *digit_loaders(), policy=policy, **options)
    finally:
        esper.BlueprintRegistry.unregister("wide")
    assert [getattr(each, "dilation", None) for each in grown.model.modules()].count((2, 2)) == 1
