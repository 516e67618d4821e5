from statistics import fmean

import pytest
import torch

from esper import ConfigError
from esper.simic.buffer import RolloutBuffer, to_trajectory
from esper.simic.hardware import place
from esper.simic.learners.lstm import PPOLearner
from esper.simic.learners.search import RecipeSearch
from esper.simic.policies import policies_in
from esper.simic.policy_file import load_policy
from esper.simic.warm_start import best_for_similar, lessons
from esper.simic.workers.pool import open_pool
from esper.tamiyo.recipes import recipe_of
from tests.support import SPACE, play, saved_weights, tiny_world


def test_a_warm_start_makes_the_network_decide_like_the_heuristic(train):
    shape = {"n_envs": 4, "group_size": 1, "max_epochs": 12, "lstm_hidden_dim": 32}
    world = tiny_world(**shape)
    taught = [
        play(world, policies_in(world).baseline("heuristic"), host=host)[0] for host in range(3)
    ]
    unseen = RolloutBuffer([to_trajectory(each, [0.0] * 12, SPACE, True) for each in taught])

    def chance_of_acting_alike(**policy):
        run = train(n_episodes=1, ppo={"lr": 1e-8}, policy=policy, **shape)
        network = load_policy(run.run_dir, world)
        features = network(unseen.observations[:, :-1])[0]
        chances = network.replay(features, unseen.legal, unseen.actions).log_probs.sum(-1).exp()
        return chances[unseen.actions[..., 0] != 0].mean()

    cloned, untaught = chance_of_acting_alike(warm_start="heuristic"), chance_of_acting_alike()
    assert cloned > 0.5 and cloned > 2 * untaught


def test_the_plan_to_clone_follows_the_kind_of_host_and_not_its_luck():
    looks = [[0.0]] * 20 + [[1.0]] * 20
    earned = [[0, 5, 1]] * 19 + [[0, 5, 9]] + [[0, 0.1, -2]] * 20
    assert best_for_similar(looks, earned) == [1] * 20 + [0] * 20


def test_the_lessons_from_plans_are_one_plan_on_each_host_beside_its_twin():
    policy = {"warm_start": "plans", "warm_start_rounds": 2}
    world = tiny_world(policy=policy, task={"batches_per_step": 8})
    with open_pool(world, place(world.config.hardware, 1), print) as pool:
        first, second = lessons(world, pool)
    assert first.twin.validation != second.twin.validation
    for lesson in (first, second):
        assert len({seed.blueprint for seed in lesson.trace.grown}) == 1
        assert not lesson.twin.grown and lesson.gain > 0


def test_init_from_restores_the_weights_and_the_normaliser(train):
    run_dir = train().run_dir
    network = PPOLearner(tiny_world(seed=1, policy={"init_from": run_dir})).network
    restored = torch.cat([tensor.flatten().float() for tensor in network.state_dict().values()])
    assert torch.equal(restored, saved_weights(run_dir))
    assert network.normalizer.count == 2 * 2 * 6


def test_a_policy_that_does_not_fit_or_cannot_be_read_is_refused(train):
    run_dir = train().run_dir
    for changes, message in [
        ({"slots": ["late"]}, r"slots=\['early', 'mid', 'late'\]"),
        ({"use_telemetry": False}, "reads 80 features, and this run has 50"),
        ({"lstm_hidden_dim": 8}, "memory_size=16"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load_policy(run_dir, tiny_world(**changes))
    path = run_dir / "policy.pt"
    torch.save({"format": 2}, path)
    with pytest.raises(ConfigError, match="format 2; upgrade"):
        load_policy(run_dir, tiny_world())
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ConfigError, match=r"policy\.pt is damaged"):
        load_policy(run_dir, tiny_world())


def test_search_retries_its_best_plans_and_keeps_the_best_mean():
    world = tiny_world(n_episodes=10, n_envs=2, policy={"name": "search"})
    search, rounds, plans = RecipeSearch(world), [], []
    for number in range(1, 11):
        policies = search.policies(number)
        rounds.append(play(world, *policies, host=10 * number))
        plans.append([policy.args[0] for policy in policies])
        search.learn(rounds[-1])
    tried = [(rounds[n][env].gain, plans[n][env]) for n in range(8) for env in range(2)]
    finalists = [plan for _, plan in sorted(tried, key=lambda each: -each[0])[:2]]
    assert plans[8] == plans[9] == finalists
    winner = max(range(2), key=lambda env: fmean(final[env].gain for final in rounds[8:]))
    assert search.recipe(rounds[-1]) == recipe_of(rounds[-1][winner].trace)
