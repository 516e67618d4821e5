"""Recorded runs replay real ones, and serve as a task and as a Gymnasium environment."""

from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

import esper
from esper.config import TaskConfig, preset
from esper.evaluation.baselines import fresh_hosts
from esper.leyline.actions import WAKING
from esper.leyline.stages import InvalidStateMachineError
from esper.seeding import RngSeeds
from esper.tamiyo.features import feature_names, observe
from esper.tamiyo.plans import quick_germination
from esper.tamiyo.recipes import SizedRecipe
from esper.tamiyo.slotwise.fit import SlotwiseFit
from esper.tamiyo.slotwise.network import GERMINATE
from esper.tasks.recorded.runs import Recording, read_recording, recorded_host, write_recording
from esper.tasks.recorded.task import SHIPPED_RUNS, recorded
from esper.tolaria.groups import run_episodes
from esper.tolaria.replaying import first_node, play_recorded
from esper.tolaria.setup import EpisodeSpec
from tests.support import sizing_config, sizing_scenario

SEED = quick_germination("late", "conv_small")
PLANS = [
    *(SizedRecipe({}), SizedRecipe({1: SEED})),
    *(SizedRecipe({}, 2), SizedRecipe({2: WAKING}, 2), SizedRecipe({}, 1)),
]


@pytest.fixture(scope="module")
def real_and_recorded(tmp_path_factory):
    specs = [EpisodeSpec(RngSeeds(0, 0), plan.player(False), score_test=True) for plan in PLANS]
    traces, path = run_episodes(sizing_scenario().setup, specs), tmp_path_factory.mktemp("r") / "r"
    write_recording(Recording(None, "", [recorded_host("cnn/0", "train", "", [traces])]), path)
    return traces, read_recording(path).hosts[0]


@pytest.mark.parametrize("number", range(len(PLANS)))
def test_a_replay_shows_a_policy_what_the_real_run_did(real_and_recorded, number):
    traces, host = real_and_recorded
    real, replayed = traces[number], play_recorded(host, 0, PLANS[number].player(False)(0))
    names = feature_names(priced=["conv_small"], wakes=True)
    names = [name for name in names if ".price." not in name or name.startswith("late")]
    found, expected = (
        np.array([observe(state.signals, state.reports, names) for state in trace.states])
        for trace in (replayed, real)
    )
    assert found == pytest.approx(expected, abs=5e-3)
    assert replayed.params == real.params
    assert replayed.validation.quality == pytest.approx(real.validation.quality, rel=1e-4)


def test_only_what_was_recorded_is_legal(real_and_recorded):
    host, wait = real_and_recorded[1], esper.FactoredAction()
    small, whole = first_node(host, 0, 2), first_node(host, 0, 0).after(wait)
    assert not small.masks.allows(WAKING) and small.after(wait).after(wait).masks.allows(WAKING)
    assert whole.masks.allows(SEED) and not whole.masks.allows(replace(SEED, blueprint="norm"))
    with pytest.raises(InvalidStateMachineError, match="not recorded at step 0"):
        small.after(WAKING)


def test_the_shipped_runs_are_small_name_their_code_and_hold_out_whole_families():
    task = recorded(TaskConfig("recorded"))
    train, test = ({host.family for host in task.hosts(split)} for split in ("train", "test"))
    assert len(train) > 3 and len(test) > 2 and not train & test
    assert len(task.recording.hosts) > 200 and SHIPPED_RUNS.stat().st_size < 10e6
    assert task.recording.commit and task.recording.code


def test_a_slotwise_policy_keeps_a_harmful_seed_where_no_prune_was_recorded():
    fit = SlotwiseFit(memory_size=8)
    eager = fit.new_network()
    eager.op_head.bias.data[GERMINATE] = 20.0
    policy, task = fit.player(eager, deterministic=True), recorded(TaskConfig("recorded"))
    (host,) = (host for host in task.hosts("train") if host.name == "mlp_regression/10")
    assert [seed.blueprint for seed in play_recorded(host, 0, policy(0)).grown] == ["norm"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"episode_length": 9}, "recorded with episode_length=8"),
        ({"task": TaskConfig("recorded", lr=0.5)}, "no setting but task.path"),
        ({"task": TaskConfig("recorded", path=__file__)}, "cannot be read as recorded runs"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(changes, message, tmp_path):
    with pytest.raises(esper.ConfigError, match=message):
        esper.train(replace(preset("recorded"), **changes), run_dir=tmp_path, quiet=True)


@pytest.mark.slow
def test_ppo_learns_to_size_hosts_of_families_that_it_never_met(tmp_path):
    run = esper.train(replace(preset("recorded"), rounds=12), run_dir=tmp_path, quiet=True)
    found = esper.evaluate(run.run_dir, episodes=60, tuning_hosts=0, quiet=True)
    assert found["versus"]["random"]["ci"][0] > 0 and found["versus"]["never"]["ci"][0] > 0


def play_in(env, start, **options):
    """Accept the given size and then wait. Return the infos of `reset` and the end, and the pay."""
    _, first = env.reset(options=options)
    wake, total, is_over, offer = len(env.unwrapped.action_heads["move"]) - 1, 0, False, 0
    while not is_over:
        move = wake if offer == start and env.unwrapped.action_masks()[wake] else 0
        _, reward, is_over, _, last = env.step(np.array([move, 0, 0, 0, 0, 0, 0]))
        total, offer = total + reward, offer + 1
    return first, last, total


@pytest.mark.slow
def test_the_environment_pays_each_plans_recorded_gain_and_none_beats_the_optimum():
    gymnasium = pytest.importorskip("gymnasium")
    from gymnasium.utils.env_checker import check_env

    import esper.integrations.gymnasium  # noqa: F401

    env = gymnasium.make("esper/RecordedGrowth-v0", split="test")
    check_env(env.unwrapped, skip_render_check=True)
    number, host = max(enumerate(env.unwrapped.hosts), key=lambda each: len(each[1].ladder))
    runs = zip(host.repeats[1], host.gains(1, 0.5), strict=True)
    fixed = [gain for run, gain in runs if not run.actions]
    for start, gain in enumerate(fixed[:-1]):
        first, last, total = play_in(env, start, host=number, repeat=1)
        assert total == pytest.approx(gain) == last["gain"]
        assert first["optimum"] == max(host.gains(1, 0.5)) >= gain
    assert gymnasium.make("esper/Growth-v0").unwrapped.action_heads["move"][-1] == ("wake", "")


@pytest.mark.slow
def test_an_outside_agent_is_evaluated_on_the_hosts_of_its_environment():
    pytest.importorskip("gymnasium")
    env = esper.make_env(preset("recorded"))
    smallest = env.as_policy(lambda observation, masks: np.zeros(7, int))
    found = esper.evaluate(smallest, episodes=6, quiet=True)
    assert fmean(found["behaviour"]["starting_rungs"]) > 0
    assert found["versus"]["never"]["diff"] != 0


def test_an_evaluation_meets_each_recorded_host_at_most_once():
    task = recorded(TaskConfig("recorded"))
    met = [task.draw(each.rng_seeds, "test")[0].name for each in fresh_hosts(60, 0, task)]
    assert sorted(met) == sorted(host.name for host in task.hosts("test"))
    with pytest.raises(esper.ConfigError, match="has 60 recorded hosts"):
        fresh_hosts(61, 0, task)


def test_a_policy_from_another_task_is_evaluated_on_the_recorded_hosts(tmp_path):
    config = sizing_config(policy={"name": "slotwise"}, rounds=1, budget_range=[1, 2])
    run = esper.train(config, run_dir=tmp_path, quiet=True)
    found = esper.evaluate(run.run_dir, task="recorded", episodes=4, tuning_hosts=0, quiet=True)
    assert found["task"]["dataset"] == "recorded" and len(found["policies"]["random"]["gains"]) == 4


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"host": 999}, {"host": "cnn/3"}, {"hots": 3}, {"repeat": -1}])
def test_the_environment_refuses_a_host_that_it_does_not_have(options):
    gymnasium = pytest.importorskip("gymnasium")
    import esper.integrations.gymnasium

    env = gymnasium.make("esper/RecordedGrowth-v0", render_mode=None)
    with pytest.raises(esper.ConfigError, match=next(iter(options))):
        env.reset(options=options)
