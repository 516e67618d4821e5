import gzip
import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

import esper
from esper.api.grow import policy_and_settings
from esper.config import GrowConfig, PPOConfig
from esper.leyline.actions import BlendStyle, LifecycleOp
from esper.leyline.reports import Metrics
from esper.seeding import RngSeeds
from esper.simic.buffer import RolloutBuffer, to_trajectory
from esper.simic.fitting import examples_of, fit_gains
from esper.simic.fork_files import read_forks
from esper.simic.forks import Ending, Fork, forking_policies, forks_in
from esper.simic.ppo import PPOAgent
from esper.tamiyo.masks import action_masks
from esper.tamiyo.policy_file import read_policy, save_policy
from esper.tamiyo.slotwise.fit import SlotwiseFit
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from experiments.slotwise.features import chosen_gains
from tests.support import (
    digit_loaders,
    events_of,
    germinate,
    new_episode,
    play,
    saved_weights,
    tiny_scenario,
)

FIT = SlotwiseFit(memory_size=16)
FORKED = {
    "budget": "compute",
    "n_envs": 2,
    "group_size": 1,
    "max_epochs": 4,
    "policy": {"name": "slotwise", "warm_start": "forks", "warm_start_rounds": 1},
}


@pytest.fixture(autouse=True)
def short_fits(monkeypatch):
    monkeypatch.setattr("esper.simic.fitting.UPDATES", 10)


def first_state(kernels, channels=(4, 8, 8)):
    host = {"kernels": list(kernels), "channels": list(channels)}
    return new_episode(tiny_scenario(budget="compute", task={"host": host})).state


def fork_where_only_reach_pays(state):
    """On a host that sees single pixels, a seed is worth as much as it sees. Elsewhere none is."""
    is_blind = state.reports["late"].surroundings.before.reach < 0.2
    params = state.signals.metrics.params
    grown = [
        (slot, name, Ending(Metrics(1, 5 if is_blind and seed.body.reach else -1), params))
        for slot, report in state.reports.items()
        for name, seed in report.candidates.items()
    ]
    return Fork([state], Ending(Metrics(1, 0), params), grown)


@pytest.fixture(scope="module")
def fitted():
    sizes = [(4, 8, 8), (6, 6, 12), (8, 4, 8), (5, 10, 10)]
    states = [first_state([k] * 3, channels) for channels in sizes for k in (1, 3)]
    examples = examples_of(list(map(fork_where_only_reach_pays, states)), FIT, 0)
    network = FIT.new_network()
    fit_gains(network, examples, 0)
    return network


def test_it_chooses_by_what_a_new_host_lacks_and_says_what_it_expects(fitted):
    blind, seeing = states = [first_state([k] * 3, (7, 9, 11)) for k in (1, 3)]
    examples = examples_of(list(map(fork_where_only_reach_pays, states)), FIT, 0)
    assert chosen_gains(fitted, examples) == [5, 0]

    def decision(state):
        policy = FIT.player(fitted, deterministic=True)(0)
        return policy.decide(state.signals, state.reports, action_masks(state.reports, 3))

    grows, waits = decision(blind), decision(seeing)
    slot, name = grows.action.slot, grows.action.blueprint
    seed, price = blind.reports[slot].candidates[name], blind.reports[slot].prices[name]
    promise, cost = grows.reason.split(" points, after paying for ")
    assert seed.body.reach and promise.startswith(f"{name} in {slot} should bring")
    assert float(promise.split()[-1]) == pytest.approx(5, abs=2)
    assert cost == f"{price:.0%} more compute an example and {seed.params:,} parameters"
    assert waits.action.op is LifecycleOp.WAIT and "should bring -" in waits.reason


def test_a_blueprint_that_it_never_met_is_scored_by_what_it_is(fitted):
    state = first_state([1, 1, 1])

    def renamed(table):
        return {f"my_{name}": table[name] for name in reversed(table)}

    others = {
        slot: replace(each, candidates=renamed(each.candidates), prices=renamed(each.prices))
        for slot, each in state.reports.items()
    }
    own, other = (
        FIT.player(fitted, True)(0).decide(state.signals, reports, action_masks(reports, 3)).action
        for reports in (state.reports, others)
    )
    assert (other.slot, other.blueprint) == (own.slot, f"my_{own.blueprint}")


def test_one_policy_grows_any_number_of_slots_in_any_layout_within_the_caps(tmp_path, monkeypatch):
    monkeypatch.setattr("esper.tamiyo.slotwise.pruning.HarmWatch.pruning", lambda *_: None)
    network = FIT.new_network()
    network.op_head.bias.data[list(LifecycleOp).index(LifecycleOp.GERMINATE)] = 9
    save_policy(network, FIT, tmp_path)
    convs = [nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3), nn.Flatten(2), nn.Conv1d(4, 4, 3)]
    model = nn.Sequential(
        *convs, nn.Flatten(), nn.Linear(136, 8), nn.Linear(8, 8), nn.Linear(8, 10)
    )
    options = {"slots": list("01356"), "episode_length": 8, "batches_per_step": 1, "quiet": True}
    free = esper.grow(model, *digit_loaders(), policy=tmp_path / "policy.pt", **options)
    assert {record.action["slot"] for record in free.history[:5]} == set("01356")
    most = sum(map(torch.numel, model.parameters())) + 60
    capped = esper.grow(
        model, *digit_loaders(), policy=tmp_path / "policy.pt", max_params=most, **options
    )
    assert most - 60 < sum(map(torch.numel, capped.model.parameters())) <= most


def test_ratios_are_one_beside_hosts_with_other_slots_and_lengths():
    network, rows = FIT.new_network(), []
    for shape in ({"max_epochs": 5}, {"max_epochs": 2, "slots": ["mid"]}):
        episodes = play(tiny_scenario(**shape), *[FIT.player(network)] * 2)
        rows += [
            to_trajectory(each, [n + 0.0] * shape["max_epochs"], FIT)
            for n, each in enumerate(episodes)
        ]
    stats = PPOAgent(network, PPOConfig()).update(RolloutBuffer(rows)).stats
    assert (stats["ratio_min"], stats["ratio_max"]) == pytest.approx((1, 1), abs=1e-4)
    assert not stats["discarded"] and stats["gradient_norm"] > 0


@pytest.mark.parametrize("name", ["train_loss", "val_loss", "val_quality"])
@pytest.mark.parametrize("value", [math.inf, math.nan, 0.0])
def test_what_it_sees_stays_finite(name, value):
    state = first_state([3, 3, 3])
    signals = replace(state.signals, metrics=replace(state.signals.metrics, **{name: value}))
    assert torch.tensor(FIT.observe(signals, state.reports)).isfinite().all()


def reasons(network, model, loaders, steps):
    policy = FIT.player(network, deterministic=True)(0)
    result = esper.grow(model, *loaders, policy=policy, episode_length=steps, quiet=True)
    return [(each.action["op"], each.reason) for each in result.history]


@pytest.fixture
def eager():
    network = FIT.new_network()
    nn.init.constant_(network.gain.bias, 3)
    return network


def two_layers(outputs=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 6), nn.ReLU(), nn.Linear(6, outputs))


def test_it_grows_nothing_that_there_is_no_time_to_blend_in(eager):
    late = ("WAIT", "too few steps are left to blend a seed in")
    assert reasons(eager, two_layers(), digit_loaders(), steps=3) == [late] * 3
    assert reasons(eager, two_layers(), digit_loaders(), steps=4)[0][0] == "GERMINATE"


def test_a_blueprint_that_cannot_be_built_in_a_slot_is_not_offered_there():
    state = first_state([3] * 3)
    late = state.reports["late"]
    reports = {**state.reports, "late": replace(late, candidates={"norm": late.candidates["norm"]})}
    masks = FIT.offered(action_masks(reports, 3), state.signals, reports)
    assert [name for name in late.candidates if masks.affords("late", name)] == ["norm"]
    assert all(masks.affords("mid", name) for name in late.candidates)


def test_a_regressions_contributions_are_in_the_points_of_its_promises(eager):
    rows = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    batches = [(rows, 1e4 * rows[:, :1])]
    said = dict(reasons(eager, two_layers(outputs=1), (batches, batches), steps=6))
    assert abs(float(re.search(r"contributes (\S+)", said["FOSSILIZE"])[1])) < 100


def test_ppo_changes_its_choices_and_not_what_it_expects(fitted):
    network = FIT.new_network()
    network.load_state_dict(fitted.state_dict())
    episodes = play(tiny_scenario(budget="compute", max_epochs=5), *[FIT.player(network)] * 2)
    buffer = RolloutBuffer([to_trajectory(e, [n + 0.0] * 5, FIT) for n, e in enumerate(episodes)])
    PPOAgent(network, PPOConfig()).update(buffer)
    assert torch.equal(*(each(buffer.observations)[0].gains for each in (network, fitted)))
    assert not torch.equal(network.op_head.weight, fitted.op_head.weight)


def test_a_fork_gains_what_the_same_seeds_gain_when_played_alone():
    scenario = tiny_scenario(budget="compute")
    specs = [EpisodeSpec(RngSeeds(0, 1), policy) for policy in forking_policies(3)]
    first, second = forks_in(run_episodes(scenario.setup, specs))
    assert (len(first.grown), len(second.grown)) == (8, 4)
    assert sum(r.stage.has_seed for r in second.states[-1].reports.values()) == 1
    (slot, name), gain = next(iter(first.gains(0.5).items()))
    recipe = {len(first.states) - 1: germinate(slot, name, style=BlendStyle.LINEAR_ADD)}
    (alone,) = play(scenario, recipe)
    assert gain == pytest.approx(alone.gain)
    assert second.waited.validation == alone.trace.validation


def test_forks_are_kept_and_never_played_again(train, tmp_path, monkeypatch):
    run = train(**FORKED)
    folder = run.run_dir / "forks"
    assert read_policy(run.run_dir).network.is_fitted
    assert [len(read_forks(path)) for path in sorted(folder.glob("*.gz"))] == [2, 2]

    monkeypatch.setattr("esper.simic.fork_files.forking_policies", None)
    reusing = FORKED | {"policy": FORKED["policy"] | {"forks": str(folder)}}
    again = train(**reusing).run_dir
    assert torch.equal(saved_weights(again), saved_weights(run.run_dir))
    assert not events_of(again, "warning")
    with monkeypatch.context() as patch:  # another module under a blueprint's old name
        patch.setitem(esper.BlueprintRegistry._blueprints["cnn"], "norm", nn.BatchNorm2d)
        (warning,) = events_of(train(**reusing).run_dir, "warning")
        assert "were made by other code (2)" in warning["message"]
    with pytest.raises(
        esper.ConfigError, match=r"played with task\.lr=0\.05, and this run has 0\.1"
    ):
        train(**reusing, task={"lr": 0.1})

    with monkeypatch.context() as patch:
        patch.setitem(esper.BlueprintRegistry._blueprints["cnn"], "mine", nn.BatchNorm2d)
        with pytest.raises(esper.ConfigError, match="played with blueprints="):
            train(**reusing)

    path = folder / "host_0.json.gz"
    newer = json.loads(gzip.decompress(content := path.read_bytes())) | {"format": 4}
    for wrong, message in (
        (content[:-20], "host_0.json.gz is damaged"),
        (gzip.compress(json.dumps(newer).encode()), "upgrade Esper"),
    ):
        path.write_bytes(wrong)
        with pytest.raises(esper.ConfigError, match=message):
            train(**reusing)


def test_a_run_resumes_exactly_and_is_evaluated(train):
    settings = {"budget": "compute", "max_epochs": 3, "policy": {"name": "slotwise"}}
    whole, half = train(**settings), train(**settings, n_episodes=1)
    esper.resume(half.run_dir, rounds=2, quiet=True)
    assert torch.equal(saved_weights(half.run_dir), saved_weights(whole.run_dir))
    evaluation = esper.evaluate(whole.run_dir, episodes=2, hardware={"workers": 1}, quiet=True)
    assert "learned" in evaluation["policies"]
    with pytest.raises(esper.ConfigError, match="set policy=slotwise"):
        train(policy={"init_from": whole.run_dir})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy": {"warm_start": "forks"}}, "warm_start=forks needs policy=slotwise"),
        ({"policy": {"name": "slotwise", "forks": "x"}}, "forks needs policy.warm_start=forks"),
        (FORKED | {"group_size": 2}, "forks of two hosts"),
        ({"task": {"dataset": "assorted"}}, "Use preset=slotwise"),
    ],
)
def test_settings_that_cannot_work_are_refused(train, settings, message):
    with pytest.raises(esper.ConfigError, match=message):
        train(**settings)


def test_a_policy_keeps_its_own_unseen_rate_under_either_budget(train):
    run = train(**FORKED, n_episodes=1).run_dir
    other = train(unseen_rate=0.5, n_episodes=1, max_epochs=1).run_dir
    sites, config = new_episode(tiny_scenario()).setup.sites, GrowConfig(budget="batches")
    rates = [
        policy_and_settings(policy, sites, config, ())[1].rate_while_unseen
        for policy in (run, run / "policy.pt", other, "heuristic")
    ]
    assert rates == [0.02, 0.02, 0.5, 1]


def test_forks_of_the_first_format_tell_regressions_from_the_rest():
    folder = Path(__file__).parents[2] / "experiments/results/forks"
    units = [read_forks(folder / f"host_{n}.json.gz")[0].states[0] for n in (14, 15)]
    assert [each.signals.metrics.units.is_plain_loss for each in units] == [False, True]
