"""In training, a policy chooses its host's size and wakes more of it, and PPO learns from both."""

import json
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import yaml
from torch import nn

import esper
from esper.cli import train as train_command
from esper.config import preset
from esper.leyline.actions import WAKING
from esper.nissa.report.runs import find_runs
from esper.runs.provenance import read_provenance
from esper.seeding import RngSeeds
from esper.simic.buffer import RolloutBuffer, to_trajectories
from esper.simic.learners import make_learner
from esper.simic.rewards import episode_rewards
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.plans import PlannedTamiyo
from esper.tamiyo.policy_file import read_policy
from esper.tolaria.setup import EpisodeSpec
from tests.support import (
    digit_loaders,
    germinate,
    play,
    saved_weights,
    sizing_config,
    sizing_scenario,
    untimed,
)

usual_scenario = cache(sizing_scenario)


def planned(start, *wakings):
    return partial(PlannedTamiyo, dict.fromkeys(wakings, WAKING), start=start)


def rungs(trace):
    return [state.signals.metrics.rung for state in trace.states]


def test_every_size_spends_the_twins_compute_and_a_smaller_one_buys_more_examples():
    episodes = play(usual_scenario(), planned(3), planned(3, 1), planned(1))
    small, woken, large = (each.trace for each in episodes)
    twin = episodes[0].twin
    assert [rungs(small), rungs(woken), rungs(twin)] == [[3] * 5, [3, 3, 2, 2, 2], [0] * 5]
    for trace in small, woken, large:
        assert trace.train_flops == pytest.approx(twin.train_flops, rel=0.02)
    assert small.train_samples > woken.train_samples > large.train_samples > twin.train_samples
    assert [each.rent for each in episodes] == [0, 0, 0]


def test_an_episode_is_the_same_alone_and_among_others_even_if_it_wakes_and_then_grows():
    grows = partial(PlannedTamiyo, {0: WAKING, 1: germinate()}, start=1)
    scenario = sizing_scenario(share_seed_weights=False)
    *_, among = play(scenario, planned(1, 0), planned(2), grows)
    *_, alone = play(scenario, NeverTamiyo, NeverTamiyo, grows)
    assert among.trace == alone.trace and among.trace.grown


def test_the_twin_of_a_host_with_a_ladder_is_the_host_without_one():
    (sized,), (whole,) = (
        play(sizing_scenario(start_small=on), NeverTamiyo) for on in (True, False)
    )
    assert sized.twin.validation == whole.twin.validation


def test_only_the_learning_curve_shows_how_many_classes_were_drawn():
    spec = EpisodeSpec(RngSeeds(0, 0), NeverTamiyo)
    few, every = (
        sizing_scenario(task={"class_counts": [n]}).setup.for_group(spec) for n in (2, 10)
    )
    assert len(few.task.train) < len(every.task.train) / 4
    assert few.rungs == every.rungs


def test_a_repeat_has_the_same_budget_and_classes_and_other_weights():
    scenario = sizing_scenario(budget_range=[0.1, 10], task={"class_counts": [3]})
    rng_seeds = RngSeeds(5, 5)
    first, again, other = (
        scenario.setup.for_group(EpisodeSpec(each, NeverTamiyo))
        for each in (rng_seeds, rng_seeds.repeated(0), RngSeeds(6, 6))
    )
    assert first.planned_flops == again.planned_flops != other.planned_flops
    assert torch.equal(first.task.train.pixels, again.task.train.pixels)
    assert rng_seeds.weights != rng_seeds.repeated(0).weights


@pytest.mark.parametrize("name", ["lstm", "slotwise"])
def test_ppo_replays_the_probabilities_with_which_sizes_were_chosen(name):
    scenario = sizing_scenario(policy={"name": name})
    learner = make_learner(scenario)
    learner.network.op_head.bias.data[-2] = 0.0  # so that it wakes often
    episodes = play(scenario, *learner.policies(1)[:1] * 6)
    assert len({each.trace.start for each in episodes}) > 1
    assert any(each.trace.end < each.trace.start for each in episodes)

    rewards = [episode_rewards(each, scenario.config.rewards) for each in episodes]
    buffer = RolloutBuffer(to_trajectories(episodes, rewards, learner._view))
    log_probs = buffer.evaluate_actions(learner.network)[1]
    torch.testing.assert_close(log_probs[buffer.valid], buffer.log_probs[buffer.valid])
    of_runs, of_choices = buffer.rewards.sum(1).chunk(2)
    torch.testing.assert_close(of_choices, of_runs)


@pytest.mark.parametrize("name", ["lstm", "slotwise"])
def test_a_run_resumes_exactly_and_its_policy_sizes_a_users_model(name, tmp_path):
    config = partial(sizing_config, policy={"name": name})
    whole = esper.train(config(), run_dir=tmp_path / "whole", quiet=True)
    esper.train(config(rounds=1), run_dir=tmp_path / "cut", quiet=True)
    resumed = esper.resume(tmp_path / "cut", rounds=2, quiet=True)
    assert untimed(resumed.history) == untimed(whole.history)
    assert torch.equal(saved_weights(whole.run_dir), saved_weights(resumed.run_dir))

    options = {"episode_length": 2, "batches_per_step": 2, "quiet": True}
    blocks = (nn.Sequential(nn.Conv2d(n, 48, 3), nn.ReLU()) for n in (1, 48, 48))
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(48, 10))
    grown = esper.grow(model, *digit_loaders(), policy=whole.run_dir, **options)
    assert grown.history[0].rung > 0


def test_a_stored_policy_keeps_its_features_and_its_host_whole(train, tmp_path):
    earlier = train(rounds=1).run_dir
    config = sizing_config(rounds=1, policy={"init_from": str(earlier)})
    run = esper.train(config, run_dir=tmp_path / "sizing", quiet=True)
    assert read_policy(run.run_dir).fit.features == read_policy(earlier).fit.features
    assert "start" not in yaml.safe_load((run.run_dir / "recipe.yaml").read_text())


def test_a_searched_recipe_keeps_its_starting_size_and_is_replayed_from_it(tmp_path):
    found = esper.train(sizing_config(policy={"name": "search"}), run_dir=tmp_path, quiet=True)
    path = found.run_dir / "recipe.yaml"
    (episode,) = play(usual_scenario(), usual_scenario().policy(path))
    assert episode.trace.start == yaml.safe_load(path.read_text())["start"] > 0


def test_a_feature_and_a_learner_of_ones_own_work_with_the_slotwise_policy(train):
    seen = []

    @esper.register_feature("breadth", per_slot=True)
    def breadth(signals, report):
        return 1000.0 + report.width

    @esper.register_learner("watching")
    class Watching:
        def __init__(self, network):
            self.network = network

        def update(self, buffer):
            seen.append(buffer.observations[0, 0, :, 0].amax(-1).tolist())
            return {"entropy": buffer.evaluate_actions(self.network)[2].mean()}

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    own = {"features": {"names": ["breadth"]}, "learner": {"name": "watching"}}
    run = train(rounds=1, policy={"name": "slotwise"}, **own)
    assert seen == [[1004.0, 1008.0, 1008.0]]
    assert read_policy(run.run_dir).fit.users_features == {"breadth": {}}


@pytest.mark.parametrize("name", ["cifar10", "digits", "recorded"])
def test_a_preset_that_sizes_has_no_race_and_no_warm_start(name):
    config = preset(name)
    assert config.starts_small and not config.race_rounds and not config.policy.warm_start


@pytest.mark.parametrize("task", ["digits", {"dataset": "digits"}])
def test_a_file_that_names_its_task_gets_none_of_the_settings_for_sizing(command, capsys, task):
    Path("job.json").write_text(json.dumps({"task": task}))
    command(train_command.main, "config_json=job.json", "--cfg", "job")
    printed = yaml.safe_load(capsys.readouterr().out)
    assert not (
        printed["start_small"] or printed["budget_range"] or printed["task"]["class_counts"]
    )
    assert printed["ppo"]["race_episodes"] == 72


@pytest.mark.parametrize("name", ["random", "lstm"])
def test_a_slot_that_no_offered_blueprint_fits_is_never_grown(name, train):
    @esper.BlueprintRegistry.register("picky")
    def picky(channels):
        return nn.Conv2d(channels, channels, 1, groups=8)  # the early slot has four channels

    try:
        with pytest.warns(UserWarning, match="picky"):
            run = train(rounds=2, offered_blueprints=["picky"], policy={"name": name})
    finally:
        esper.BlueprintRegistry.unregister("picky")
    decisions = esper.load(run.run_dir)[1]
    assert set(decisions[decisions.op == "GERMINATE"].slot) == {"mid", "late"}


@pytest.mark.parametrize("cause", ["budget=batches", "no smaller size", "policy.init_from"])
def test_a_run_that_cannot_choose_a_size_says_so_and_records_why(cause, train, tmp_path, capsys):
    changes = {
        "budget=batches": lambda: {"budget": "batches"},
        "no smaller size": lambda: {"task": {"host": {"channels": [1, 1, 1]}}},
        "policy.init_from": lambda: {"policy": {"init_from": train(rounds=1).run_dir}},
    }[cause]()
    run = esper.train(sizing_config(rounds=1, **changes), run_dir=tmp_path / "sizing")
    assert cause in read_provenance(run.run_dir).no_sizing
    assert "no size is chosen" in " ".join("".join(capsys.readouterr()).split())


def test_a_report_names_the_runs_that_chose_no_size(tmp_path):
    for budget in ("compute", "batches"):
        esper.train(sizing_config(rounds=1, budget=budget), run_dir=tmp_path / budget, quiet=True)
    assert [run.traits["sizing"] for run in find_runs(tmp_path)] == ["off", "as set"]
