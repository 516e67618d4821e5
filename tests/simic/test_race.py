from types import SimpleNamespace

import pytest
import torch

import esper
from esper.runs.provenance import read_provenance
from esper.simic.race import Race, race_for
from esper.tamiyo.plans import SeedsInTurn
from esper.tamiyo.recipes import recipe_of
from tests.support import STORED_LSTM, events_of, play, saved_weights, tiny_scenario, untimed

SEEDS = [(slot, name) for slot in ("late", "mid") for name in ("norm", "conv", "gate")]


def raced(worth, rounds=6, envs=4):
    race = Race(SEEDS, episode_length=20, rounds_left=rounds)
    while race.rounds_left:
        rewards = (torch.tensor([float(worth(plan))]) for plan in race.entrants(envs))
        race.record([SimpleNamespace(rewards=each) for each in rewards])
    return race


def test_a_race_tries_each_seed_alone_and_ends_at_the_best_pair():
    worths = {("late", "conv"): 2, ("mid", "norm"): 1}
    race = raced(lambda plan: sum(worths.get(seed, -1) for seed in plan.seeds))
    assert {SeedsInTurn(2, (seed,)) for seed in SEEDS} <= set(race.played)
    assert set(race.standings[0].seeds) == set(worths)


def test_a_race_finds_a_better_time():
    race = raced(lambda plan: plan.start if plan.seeds == (("mid", "gate"),) else -1)
    assert race.standings[0] == SeedsInTurn(5, (("mid", "gate"),))


def test_growing_nothing_wins_where_every_seed_loses():
    assert raced(lambda plan: -len(plan.seeds)).standings[0].seeds == ()


def test_one_lucky_episode_does_not_win():
    lucky, steady = (SeedsInTurn(0, (seed,)) for seed in SEEDS[:2])
    three, two = (SimpleNamespace(rewards=torch.tensor([total])) for total in (2.5, 2.0))
    assert Race(SEEDS, 20, 0, {lucky: [three], steady: [two] * 4}).standings == [steady, lucky]


@pytest.mark.parametrize(
    ("changes", "rounds"),
    [
        ({"rounds": 30}, 9),
        ({"rounds": 1}, 9),
        ({"envs": 10}, 8),
        ({"learner": {"name": "mine"}}, 9),
        ({"ppo": {"race_episodes": 1}}, 1),  # for 24 seeds
        ({"policy": {"init_from": STORED_LSTM}}, None),
    ],
)
def test_a_race_has_the_episodes_that_were_asked_for(changes, rounds):
    race = race_for(tiny_scenario(**{"envs": 8, "ppo": {"race_episodes": 72}} | changes))
    assert (race and race.rounds_left) == rounds


def warnings_of(run_dir):
    return " ".join(line["message"] for line in events_of(run_dir, "warning"))


def test_a_run_that_ends_in_the_race_saves_its_leader_and_is_the_start_of_a_longer_one(train):
    racing = {"episode_length": 4, "ppo": {"race_episodes": 6}}
    short, whole = train(rounds=2, **racing).run_dir, train(rounds=4, **racing)
    assert "1 round of the race to go" in warnings_of(short)
    assert "6 episodes for 24 seeds" in warnings_of(short)
    state = torch.load(short / "checkpoints/latest.pt", weights_only=True)["learner"]
    leader = Race.from_state_dict(state["race"]).standings[0]
    scenario = tiny_scenario(**racing)
    (episode,) = play(scenario, scenario.policy(short))
    assert recipe_of(episode.trace) == leader.plan() != {}

    assert untimed(esper.resume(short, rounds=4, quiet=True).history) == untimed(whole.history)
    assert torch.equal(saved_weights(short), saved_weights(whole.run_dir))
    assert "to go" not in warnings_of(short) and read_provenance(short).race_rounds == 3


def test_a_run_whose_race_is_replaced_says_so(train):
    short = {"rounds": 1, "episode_length": 2}
    earlier = train(**short).run_dir
    later = train(**short, ppo={"race_episodes": 6}, policy={"init_from": earlier}).run_dir
    assert "policy.init_from replaces the race" in warnings_of(later) and not warnings_of(earlier)
    assert read_provenance(later).race_rounds == 0
