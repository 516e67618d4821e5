from dataclasses import replace

import pytest
import torch

from esper.config import PPOConfig
from esper.simic.buffer import RolloutBuffer, Trajectory, generalized_advantages, to_trajectory
from esper.simic.learners.lstm import PPOLearner
from esper.simic.ppo import PPOAgent
from esper.simic.scenario import load_scenario
from esper.tamiyo.network import ActorCritic
from tests.support import SPACE, germinate, learn, play, tiny_config, tiny_scenario, view_of

AFFORDABLE = torch.ones(3, len(SPACE.blueprints), dtype=torch.bool)


def trajectory(rewards, **fields):
    steps = len(rewards)
    return Trajectory(
        torch.zeros(steps + 1, 4),
        torch.zeros(steps + 1, 2),
        torch.ones(steps, 6, 3, dtype=torch.bool),
        torch.zeros(steps, 8, dtype=torch.int64),
        torch.zeros(steps),
        torch.tensor(rewards),
        SPACE,
        AFFORDABLE,
        **fields,
    )


def test_gae_against_values_worked_out_by_hand():
    buffer = RolloutBuffer(
        [
            trajectory([1.0, 0.0, 2.0]),
            trajectory([1.0, 1.0]),
            trajectory([1.0, 1.0], truncated=True),
        ]
    )
    values = torch.tensor([[1.0, 2.0, 4.0, 8.0]] * 3) * buffer.has_value
    advantages = generalized_advantages(buffer.rewards, values, buffer.valid, 0.5, 0.5)
    # Errors: (1, 0, -2), then (1, -1) at a true ending, and (1, 1) where 4 is bootstrapped.
    assert advantages.tolist() == [[0.875, -0.5, -2], [0.75, -1, 0], [1.25, 1, 0]]


def test_a_value_starts_from_what_peers_earned_less_what_is_already_earned():
    groups = {0: [[1.0, 1.0], [0.0, 4.0]], 1: [[9.0, 0.0]]}
    buffer = RolloutBuffer([trajectory(r, group=g) for g, rows in groups.items() for r in rows])
    assert buffer.value_offset.tolist() == [[4, 3, 2], [2, 2, -2], [3, -6, -6]]


def test_each_group_has_its_own_spread_down_to_a_tenth_of_the_rounds():
    totals = {0: [0.0, 14.0], 1: [0.0, 2.0], 2: [1.0, 1.0]}
    buffer = RolloutBuffer([trajectory([r], group=g) for g, rows in totals.items() for r in rows])
    least = (200 / 3) ** 0.5 / 10
    assert buffer.value_scale.flatten().tolist() == pytest.approx([14, 14, 2, 2, least, least])


def test_every_ratio_is_one_before_the_first_gradient_step_of_every_round():
    scenario = tiny_scenario(n_envs=3, ppo_updates_per_batch=1, ppo={"lr": 0.02})
    learner = PPOLearner(scenario)
    for number in range(1, 4):
        stats = learn(learner, play(scenario, *learner.policies(number), host=10 * number)).stats
        assert (stats["ratio_min"], stats["ratio_max"]) == pytest.approx((1, 1), abs=1e-4)
        assert learner.network.normalizer.count == number * 3 * 6


def test_ratios_are_one_where_each_slot_bars_some_blueprints():
    host = {"_target_": "tests.api.own_loop.stack", "slots": ["2", "3"]}  # a map, and features
    config = tiny_config(task={"host": host}, n_envs=4, ppo_updates_per_batch=1)
    learner = PPOLearner(scenario := load_scenario(config))
    episodes = play(scenario, *learner.policies(1))
    assert any(step.decision.action.blueprint for each in episodes for step in each.trace.steps)
    stats = learn(learner, episodes).stats
    assert (stats["ratio_min"], stats["ratio_max"]) == pytest.approx((1, 1), abs=1e-4)


def test_ratios_are_one_beside_episodes_of_other_lengths():
    scenario = tiny_scenario()
    learner = PPOLearner(scenario)
    rows = []
    for length in (6, 2):
        for episode in play(tiny_scenario(max_epochs=length), *learner.policies(1)):
            rows.append(to_trajectory(episode, [1.0] * length, view_of(scenario)))
    assert not any(row.log_probs.requires_grad for row in rows)
    stats = PPOAgent(learner.network, PPOConfig()).update(RolloutBuffer(rows)).stats
    assert (stats["ratio_min"], stats["ratio_max"]) == pytest.approx((1, 1), abs=1e-4)


@pytest.mark.parametrize(
    ("limit", "stopped_at"), [({"target_kl": 1e-6}, 1), ({"max_ratio": 1.001}, 1), ({}, 0)]
)
def test_an_update_stops_when_the_kl_or_a_ratio_is_too_large(limit, stopped_at):
    scenario = tiny_scenario(ppo_updates_per_batch=4, ppo={"target_kl": None} | limit)
    learner = PPOLearner(scenario)
    assert (
        learn(learner, play(scenario, *learner.policies(1))).stats["early_stop_epoch"] == stopped_at
    )


@pytest.mark.parametrize("better", [True, False])
def test_a_lone_episode_is_judged_against_earlier_rounds(better):
    network = ActorCritic(SPACE, 4, 8)
    network.value_head[-1].weight.data.zero_()
    episode = trajectory([0.0, 3.0 if better else 1.0])

    def log_probs():
        return network.replay(
            network(torch.zeros(1, 2, 4))[0][0], episode.legal, episode.actions
        ).log_probs

    before = log_probs().sum(-1).detach()
    PPOAgent(network, PPOConfig(entropy_coef=0)).update(
        RolloutBuffer([replace(episode, log_probs=before)], 2.0)
    )
    assert (log_probs().sum() > before.sum()) == better


def test_entropy_anneals_by_round_to_a_floor_that_rises_as_the_policy_collapses():
    config = PPOConfig(entropy_coef=0.1, entropy_coef_end=0.0, entropy_floor=0.02)
    agent = PPOAgent(ActorCritic(SPACE, 4, 8), config, anneal_rounds=4)
    coefficients = []
    for agent.rounds_done in (0, 2, 9):
        coefficients.append(agent.entropy_coef(op_entropy=1.0))
    assert coefficients == pytest.approx([0.1, 0.05, 0])
    assert agent.entropy_coef(op_entropy=0.25) == pytest.approx(0.015)
    assert replace(agent, anneal_rounds=0).entropy_coef(op_entropy=0.0) == 0.1


@pytest.mark.parametrize("detail_entropy", [0, 1])
def test_detail_entropy_spares_the_bonus_of_op_and_slot(detail_entropy):
    network = ActorCritic(SPACE, 4, 8)
    network.value_head[-1].weight.data.zero_()  # with no reward either, only the bonus pulls
    actions = torch.tensor([SPACE.encode(germinate())])
    episode = replace(trajectory([0.0]), observations=torch.ones(2, 4), actions=actions)
    PPOAgent(network, PPOConfig(detail_entropy=detail_entropy)).update(RolloutBuffer([episode]))
    heads = (network.op_head, network.slot_head.logits, network.detail_heads[0].logits)
    assert [head.bias.grad.any() for head in heads] == [True, True, detail_entropy > 0]


def test_only_the_policy_heads_biases_move_at_their_own_rate():
    scenario = tiny_scenario(ppo_updates_per_batch=1, ppo={"lr": 1e-4, "bias_lr": 0.1})
    learner = PPOLearner(scenario)
    before = {name: each.clone() for name, each in learner.network.named_parameters()}
    learn(learner, play(scenario, *learner.policies(1)))
    # Adam's first step is as long as its rate.
    fast = {n for n, p in learner.network.named_parameters() if (p - before[n]).abs().max() > 0.01}
    assert {"op_head.bias", "slot_head.logits.bias", "detail_heads.0.logits.bias"} <= fast
    assert all(name == "op_head.bias" or name.endswith("logits.bias") for name in fast)


def recall_round(network, episodes=32, steps=4):
    """A cue names a slot, then vanishes. Only at the end may one germinate, and never in `mid`."""
    cues = 2 * torch.randint(2, (episodes,))
    observations = torch.zeros(episodes, steps + 1, 4)
    observations[torch.arange(episodes), 0, cues] = 1
    legal = torch.zeros(episodes, steps, 6, 3, dtype=torch.bool)
    legal[:, :, 0] = True
    legal[:, -1, 1, ::2] = True
    with torch.no_grad():
        choice = network.choose(network(observations)[0][:, :-1], legal, lambda _, d: d.sample())
    rewards = torch.zeros(episodes, steps)
    rewards[:, -1] = (choice.indices[:, -1, 0] == 1) & (choice.indices[:, -1, 1] == cues)
    leads = torch.zeros(episodes, steps + 1, 2)
    columns = (observations, leads, legal, choice.indices, choice.log_probs.sum(-1), rewards)
    return RolloutBuffer(
        [Trajectory(*row, SPACE, AFFORDABLE) for row in zip(*columns, strict=True)]
    )


def test_ppo_solves_a_task_that_needs_memory_and_masks():
    network = ActorCritic(SPACE, 4, 32)
    agent = PPOAgent(network, PPOConfig(lr=3e-3, entropy_coef=0.0), epochs=4)
    for _ in range(30):
        agent.update(recall_round(network))
    assert recall_round(network, episodes=200).rewards.sum(1).mean() > 0.9  # no memory: 0.5


@pytest.mark.slow
def test_a_compiled_network_learns_the_same():
    def updated(compile):
        torch.manual_seed(0)
        agent = PPOAgent(ActorCritic(SPACE, 4, 8), PPOConfig(), 3, compile=compile)
        return agent.update(recall_round(agent.network)).stats

    torch._dynamo.utils.counters.clear()
    assert updated(True) == pytest.approx(updated(False), abs=1e-3)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0
