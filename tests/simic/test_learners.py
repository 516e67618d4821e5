from statistics import fmean

import pytest
import torch

from esper import ConfigError
from esper.simic.learners.lstm import PPOLearner
from esper.simic.learners.search import RecipeSearch
from esper.tamiyo.policy_file import read_policy
from esper.tamiyo.recipes import recipe_of
from tests.support import SPACE, learn, play, saved_weights, tiny_scenario


def test_init_from_restores_the_weights_and_the_normaliser(train):
    run_dir = train().run_dir
    network = PPOLearner(tiny_scenario(seed=1, policy={"init_from": run_dir})).network
    restored = torch.cat([tensor.flatten().float() for tensor in network.state_dict().values()])
    assert torch.equal(restored, saved_weights(run_dir))
    assert network.normalizer.count == 2 * 2 * 6


def test_a_policy_that_does_not_fit_or_cannot_be_read_is_refused(train):
    run_dir = train(rounds=1).run_dir
    for changes, message in [
        ({"slots": ["late"]}, r"slots=\['early', 'mid', 'late'\]"),
        ({"use_telemetry": False}, "reads 111 features, and this run has 81"),
        ({"lstm_hidden_dim": 8}, "memory_size=16"),
    ]:
        with pytest.raises(ConfigError, match=message):
            PPOLearner(tiny_scenario(policy={"init_from": run_dir}, **changes))
    path = run_dir / "policy.pt"
    torch.save({"format": 4}, path)
    with pytest.raises(ConfigError, match="format 4; upgrade"):
        read_policy(run_dir)
    path.write_bytes(path.read_bytes()[:100])
    for checkpoint in run_dir.rglob("*.pt"):  # or it would stand in
        checkpoint.write_bytes(path.read_bytes())
    with pytest.raises(ConfigError, match=r"policy\.pt is damaged"):
        read_policy(run_dir)


def test_search_retries_its_best_plans_and_keeps_the_best_mean():
    scenario = tiny_scenario(n_episodes=10, n_envs=2, policy={"name": "search"})
    search, rounds, plans = RecipeSearch(scenario), [], []
    for number in range(1, 11):
        policies = search.policies(number)
        rounds.append(play(scenario, *policies, host=10 * number))
        plans.append([policy.args[0] for policy in policies])
        learn(search, rounds[-1])
    tried = [(rounds[n][env].gain, plans[n][env]) for n in range(8) for env in range(2)]
    finalists = [plan for _, plan in sorted(tried, key=lambda each: -each[0])[:2]]
    assert plans[8] == plans[9] == finalists
    winner = max(range(2), key=lambda env: fmean(final[env].gain for final in rounds[8:]))
    assert search.recipe(rounds[-1]).actions == recipe_of(rounds[-1][winner].trace)


@pytest.mark.parametrize(("first", "then"), [("batches", "compute"), ("compute", "batches")])
def test_a_policy_has_every_blueprint_and_trains_on_under_the_other_budget(train, first, then):
    short = {"n_episodes": 1, "max_epochs": 2}
    earlier = train(budget=first, **short).run_dir
    later = train(budget=then, policy={"init_from": earlier}, **short).run_dir
    assert read_policy(later).fit.blueprints == list(SPACE.blueprints)


@pytest.mark.parametrize(("budget", "has_it"), [("batches", False), ("compute", True)])
def test_a_search_from_an_older_checkpoint_draws_from_the_blueprints_that_it_had(budget, has_it):
    scenario = tiny_scenario(envs=40, budget=budget, policy={"name": "search"})
    state = {"best": []}
    for _resume in range(2):
        (search := RecipeSearch(scenario)).load_state_dict(state)
        drawn = {seed.blueprint for each in search.policies(1) for seed in each.args[0].values()}
        assert ("grid_dense" in drawn) == has_it
        state = search.state_dict()
