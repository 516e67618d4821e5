from types import SimpleNamespace

import pytest
import torch

from esper.simic.race import Race, race_for
from esper.tamiyo.plans import SeedsInTurn
from tests.support import tiny_scenario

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
        ({"n_episodes": 30}, 9),
        ({"n_episodes": 10}, 5),
        ({"n_episodes": 5}, None),
        ({"n_episodes": 30, "policy": {"warm_start": "heuristic"}}, None),
    ],
)
def test_a_race_takes_half_of_a_run_at_most_and_tries_every_seed(changes, rounds):
    race = race_for(tiny_scenario(n_envs=8, ppo={"race_episodes": 72}, **changes))
    assert (race and race.rounds_left) == rounds
