"""Parts that users register by name, with settings of their own."""

import itertools
import random

import pytest
import torch
from torch import nn

import esper
from esper import ConfigError, FactoredAction
from esper.config import overlay
from esper.config.registry import FEATURES
from esper.tamiyo.resolver import resolve_policy
from tests.support import (
    UsersNet,
    digit_loaders,
    events_of,
    saved_weights,
    tiny_config,
    tiny_scenario,
    untimed,
)


def grow(**options):
    options = {"episode_length": 4, "batches_per_step": 1, "quiet": True} | options
    return esper.grow(UsersNet(), *digit_loaders(), **options)


class Sowing:
    def __init__(self, rng_seed, blueprints, at=0):
        self.at, self.blueprint = at, random.Random(rng_seed).choice(blueprints)

    def decide(self, signals, reports, masks):
        if signals.metrics.step == self.at:
            return FactoredAction("GERMINATE", "late", self.blueprint, "LINEAR_ADD")
        return FactoredAction()


def test_a_policy_has_its_settings_in_a_run_a_resume_and_grow(train):
    esper.register_policy("sowing")(Sowing)
    policy = {"name": "sowing", "kwargs": {"at": 2}}
    whole, half = train(policy=policy), train(policy=policy, n_episodes=1)
    assert untimed(esper.resume(half.run_dir, rounds=2, quiet=True).history) == untimed(
        whole.history
    )
    sown = [line for line in events_of(whole.run_dir, "decision") if "slot" in line["action"]]
    assert [line["step"] for line in sown] == [2] * 4
    assert len({line["action"]["blueprint"] for line in sown}) > 1
    for choice, step in ((whole.run_dir, 2), ("sowing", 0)):
        assert grow(policy=choice).history[step].action["op"] == "GERMINATE"
    narrow = train(policy={"name": "sowing", "kwargs": {"blueprints": ["norm"]}}, n_episodes=1)
    assert {line["blueprint"] for line in events_of(narrow.run_dir, "stage_change")} == {"norm"}


@pytest.mark.parametrize(
    ("decision", "message"),
    [
        (None, "returned None"),
        (FactoredAction("GROW"), "op must be one of"),
        (FactoredAction("GERMINATE", "mid", "conv"), "blueprint must be one of"),
        (FactoredAction("PRUNE", "mid"), "illegal action: slot mid is DORMANT"),
    ],
)
def test_a_wrong_decision_is_named(decision, message):
    class Wrong:
        def decide(self, signals, reports, masks):
            return decision

    with pytest.raises(ConfigError, match=f"At step 0, the policy Wrong.*{message}"):
        grow(policy=Wrong())


def test_a_task_and_a_reward_get_their_settings(train):
    @esper.register_task("noise")
    def noise(settings, count=8):
        split = torch.randn(count, 1, 8, 8), torch.arange(count) % 10
        return esper.CustomTask(build_host=UsersNet, train=split, validation=split, test=split)

    esper.register_reward("age")(lambda host, twin, wage=1: wage * host.step)
    task = {"dataset": "noise", "kwargs": {"count": 5}, "batches_per_step": None, "batch_size": 5}
    rewards = {"family": "age", "kwargs": {"wage": 7}}
    run = train(task=task, rewards=rewards, n_episodes=1, budget="batches")
    assert {line["reward"] for line in events_of(run.run_dir, "decision")} == {7}
    assert run.history[0].train_samples == 3 * 6 * 5


def test_a_blueprints_settings_follow_its_policy_and_its_seeds(train, tmp_path):
    @esper.BlueprintRegistry.register("wide")
    def wide(channels, dilation):
        return nn.Conv2d(channels, channels, 3, padding=dilation, dilation=dilation)

    def dilations(model):
        return {m.dilation[0] for m in model.modules() if isinstance(m, nn.Conv2d)}

    policy = {"name": "heuristic", "heuristic": {"blueprints": ["wide"]}}
    settings = {"kwargs": {"wide": {"dilation": 2}}}
    try:
        run = train(policy=policy, blueprints=settings, n_episodes=1)
        with pytest.raises(ConfigError, match="wide: missing a required argument: 'dilation'"):
            train(policy=policy)
        grown = grow(policy=run.run_dir, episode_length=6, restore_best=False)
        restored = esper.restore(grown.save(tmp_path / "grown.pt"), UsersNet())
        assert dilations(grown.model) == dilations(restored) == {1, 2}
        learned = train(blueprints=settings, n_episodes=1).run_dir / "policy.pt"
        rules = resolve_policy(learned, tiny_scenario().host).rules
        assert rules.blueprint_kwargs == settings["kwargs"]
    finally:
        esper.BlueprintRegistry.unregister("wide")


def test_features_reach_the_network_and_its_file_asks_for_them(train):
    esper.register_feature("level")(lambda signals, reports, value=0: value)
    esper.register_feature("wide", per_slot=True)(lambda signals, report: report.width)
    features = {"names": ["level", "wide"], "kwargs": {"level": {"value": 7}}}
    run_dir = train(features=features, slots=["early", "late"], n_episodes=1).run_dir
    means = torch.load(run_dir / "policy.pt")["network"]["normalizer.mean"]
    assert means[-4:].tolist() == [7, 4, 0, 8]  # mid is disabled

    seen = []
    esper.register_feature("level")(lambda signals, reports, value=0: seen.append(value) or value)
    grow(policy=run_dir / "policy.pt")
    assert set(seen) == {7}
    FEATURES.clear()
    with pytest.raises(ConfigError, match=r"got 'level'.*plugins="):
        grow(policy=run_dir)


def test_a_feature_with_a_memory_is_refused(train):
    calls = itertools.count()
    esper.register_feature("calls")(lambda signals, reports: next(calls))
    with pytest.raises(ConfigError, match="gave 0 and then 1 for the same step"):
        train(features={"names": ["calls"]})


class Jittering:
    """Climbs the value, with momentum and noise for a resume to keep."""

    def __init__(self, network, lr=0.0):
        self.network, self.optimizer = network, torch.optim.Adam(network.parameters(), lr)
        self.state_dict = self.optimizer.state_dict
        self.load_state_dict = self.optimizer.load_state_dict

    def update(self, buffer):
        values, log_probs, _ = buffer.evaluate_actions(self.network)
        self.optimizer.zero_grad()
        (torch.randn_like(values) * (log_probs - values)).mean().backward()
        self.optimizer.step()
        return {"drift": (log_probs - buffer.log_probs).abs().max()}


def test_a_learner_takes_ppos_place_and_resumes_exactly(train):
    esper.register_learner("jittering")(Jittering)
    learner = {"name": "jittering", "kwargs": {"lr": 0.01}}
    whole, half = train(learner=learner).run_dir, train(learner=learner, n_episodes=1).run_dir
    idle = train(learner={"name": "jittering"}, n_episodes=1).run_dir
    assert not torch.equal(saved_weights(half), saved_weights(idle))
    esper.resume(half, rounds=2, quiet=True)
    assert torch.equal(saved_weights(half), saved_weights(whole))
    updates = [line["update"] for line in events_of(whole, "round")]
    assert updates == [{"drift": pytest.approx(0, abs=1e-5)}] * 2
    assert grow(policy=whole).history[0].reason == "the network's likeliest"


def test_a_learner_whose_state_could_not_be_read_back_is_told_at_once(train):
    @esper.register_learner("hoarding")
    def hoarding(network):
        learner = Jittering(network)
        learner.state_dict = lambda: {"random": random.Random()}
        return learner

    with pytest.raises(ConfigError, match="only tensors and plain values"):
        train(learner={"name": "hoarding"})


@pytest.mark.parametrize("dual_ab", [None, "gain-vs-loss"])
def test_a_callback_hears_the_run_and_stops_it_until_more_rounds_are_asked_for(train, dual_ab):
    heard = []

    @esper.register_callback("enough")
    class Enough:
        def __init__(self, at):
            self.at = at

        def __call__(self, event):
            heard.append(type(event))
            if isinstance(event, esper.RoundFinished) and event.record.round == self.at:
                raise esper.StopRun("seen enough")

    callbacks = {"names": ["enough"], "kwargs": {"enough": {"at": 1}}}
    run = train(callbacks=callbacks, dual_ab=dual_ab, n_episodes=3, max_epochs=2)
    assert {esper.RunStarted, esper.RoundFinished, esper.RunFinished} <= set(heard)
    arms = run.arms.values() or [run]
    assert {(len(arm.history), (arm.run_dir / "stopped.txt").read_text()) for arm in arms} == {
        (1, "seen enough\n")
    }
    assert len(esper.resume(run.run_dir, quiet=True).history) == 1
    heard.clear()
    assert len(esper.resume(run.run_dir, rounds=2, callbacks=[heard.append]).history) == 2
    assert any(isinstance(event, esper.RoundFinished) for event in heard)
    assert not list(run.run_dir.rglob("stopped.txt"))


def test_a_callback_hears_each_step_of_grow_and_stops_it():
    heard = []

    def enough(record):
        if record.step == 2:
            raise esper.StopRun

    stopped = grow(policy="heuristic", callbacks=[enough, heard.append])
    assert stopped.history == heard and len(heard) == 3
    with pytest.raises(ConfigError, match="callbacks must be a list"):
        grow(callbacks=enough)


def test_a_part_is_chosen_by_name_as_a_built_in_one_is():
    for register in ("task", "reward", "policy", "learner"):
        getattr(esper, f"register_{register}")("mine")(print)
    groups = {"task": "dataset", "rewards": "family", "policy": "name", "learner": "name"}
    for group, key in groups.items():
        assert esper.TrainingConfig.from_dict({group: "mine"}).to_dict()[group][key] == "mine"
        with pytest.raises(ConfigError, match=f"{group} must be one of .*mine; got 'x'.*plugins="):
            esper.TrainingConfig.from_dict({group: "x"})


def test_settings_do_not_outlive_their_part():
    stored = {"rewards": {"family": "mine", "kwargs": {"price": 1}}}
    assert "kwargs" not in overlay(stored, {"rewards": {"family": "gain"}})["rewards"]
    assert overlay(stored, {"rewards": {"family": "mine", "kwargs": {}}}) == stored


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": {"family": "mine", "kwargs": {"prize": 1}}}, "'prize'.*settings are: price"),
        ({"rewards": {"family": "needy"}}, "missing a required argument: 'price'"),
        ({"callbacks": {"names": ["deaf"]}}, r"takes \(\), and is given 1 by position"),
        ({"rewards": {"kwargs": {"price": 1}}}, "rewards.kwargs is for a part of your own"),
        ({"task": {"kwargs": {"size": 1}}}, "task.kwargs is for a part of your own"),
        ({"policy": {"kwargs": {"at": 1}}}, "policy.kwargs is for a part of your own"),
        ({"policy": {"name": "other"}}, "policy.name must be one of lstm.*plugins="),
        ({"policy": {"name": "mine"}}, "needs a method decide"),
        ({"learner": {"name": "mine"}}, "needs a method update"),
        ({"learner": {"name": "mine"}, "policy": {"name": "never"}}, "needs policy=lstm"),
        ({"features": {"names": ["other"]}}, "features.names must be one of"),
        ({"features": {"kwargs": {"gap": {"scale": 1}}}}, "needs it in features.names"),
        ({"callbacks": {"names": ["mine"], "kwargs": {"at": 1}}}, "callbacks.kwargs.NAME.at"),
        ({"blueprints": {"kwargs": {"norm": {"eps": 1}}}}, "norm is built in"),
        ({"blueprints": {"kwargs": {"other": {"eps": 1}}}}, "blueprints.kwargs must be one of"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, changes, message):
    esper.register_reward("mine")(lambda host, twin, price=0: 0)
    esper.register_reward("needy")(lambda host, twin, price: 0)
    esper.register_callback("deaf")(lambda: None)
    esper.register_policy("mine")(lambda: None)
    esper.register_learner("mine")(lambda network: None)
    with pytest.raises(ConfigError, match=message):
        esper.train(tiny_config(**changes), run_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_decorator_without_a_name_is_explained():
    with pytest.raises(ConfigError, match="A policy needs a name"):
        esper.register_policy(Sowing)
