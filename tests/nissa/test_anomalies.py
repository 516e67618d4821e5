import math
from copy import deepcopy

import pytest
import torch

from esper.config import TelemetryConfig
from esper.leyline.actions import FactoredAction
from esper.leyline.events import RatioExplosionDiagnostic, Transition, Update
from esper.nissa.anomalies import AnomalyDetector
from esper.simic.learners.lstm import PPOLearner
from tests.support import events_of, learn, play, tiny_scenario

HEALTHY = {"discarded": False, "ratio_min": 0.5, "ratio_max": 2, "explained_variance": 0.5}
WILD = {"n_envs": 4, "ppo_updates_per_batch": 3, "ppo": {"lr": 0.3, "target_kl": None}}


def kinds(rounds, **stats):
    detector, update = AnomalyDetector(TelemetryConfig()), Update(HEALTHY | stats)
    return [(n, each.kind) for n in range(1, rounds + 1) for each in detector.check(n, update)]


@pytest.mark.parametrize(
    ("rounds", "stats", "found"),
    [
        (30, {"entropy/op": 0.3}, []),
        (1, {"ratio_max": 5.1}, [(1, "ratio")]),
        (1, {"ratio_min": 0.09}, [(1, "ratio")]),
        (1, {"discarded": True}, [(1, "not_finite")]),
        (5, {"entropy/op": 0.0}, [(1, "entropy")]),
        (30, {"explained_variance": -0.2}, [(20, "explained_variance")]),
    ],
)
def test_what_counts_as_an_anomaly(rounds, stats, found):
    assert kinds(rounds, **stats) == found


@pytest.mark.parametrize(
    ("fallen", "alarms"), [([0.003], 0), ([0.4], 1), ([0.003, 0.4], 1), ([0.003] * 5, 1)]
)
def test_a_few_rare_actions_may_become_far_rarer(fallen, alarms):
    chances = [*((old, old / 20) for old in fallen), *[(0.5, 0.4)] * (5 - len(fallen))]
    worst = tuple(Transition(0, 0, FactoredAction(), *map(math.log, each)) for each in chances)
    update = Update(HEALTHY | {"ratio_min": 0.05}, RatioExplosionDiagnostic(worst))
    assert len(AnomalyDetector(TelemetryConfig()).check(1, update)) == alarms


@pytest.mark.parametrize(
    ("settings", "levels"),
    [
        ({"anomaly_rounds": 2}, "NNDDN"),
        ({"anomaly_level": "NORMAL"}, "NNNNN"),
        ({"level": "DEBUG", "anomaly_level": "NORMAL"}, "DDDDD"),
    ],
)
def test_an_anomaly_raises_the_level_for_a_while(settings, levels):
    detector, seen = AnomalyDetector(TelemetryConfig(**settings)), ""
    for number in range(1, 6):
        seen += detector.level(number)[0]
        detector.check(number, Update(HEALTHY | {"ratio_max": 9 if number == 2 else 1}))
    assert seen == levels


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes", [{}, {"ppo_updates_per_batch": 1, "slots": ["mid"], "max_epochs": 14}]
)
def test_a_healthy_run_is_silent(train, changes):
    assert events_of(train(n_episodes=3, **changes).run_dir, "anomaly") == []


def test_a_ratio_explosion_brings_its_worst_transitions_and_then_debug_telemetry(train):
    run_dir = train(**WILD).run_dir
    anomaly, (first, second) = events_of(run_dir, "anomaly")[0], events_of(run_dir, "round")
    assert (anomaly["round"], anomaly["kind"], len(anomaly["worst"])) == (1, "ratio", 5)
    worst, stats = anomaly["worst"][0], first["update"]
    assert abs(worst["new_log_prob"] - worst["old_log_prob"]) > math.log(5)
    decisions = {(d["round"], d["env"], d["step"]): d for d in events_of(run_dir, "decision")}
    assert decisions[1, worst["env"], worst["step"]]["action"] == worst["action"]
    assert not any(name.startswith("debug/") for name in stats)
    assert {"debug/gradient/lstm.weight_hh_l0", "debug/probability/op"} <= set(second["update"])


def test_an_update_that_is_not_finite_leaves_the_policy_as_it_was():
    scenario = tiny_scenario()
    learner = PPOLearner(scenario)
    episodes = play(scenario, *learner.policies(1))
    learn(learner, episodes)
    before = deepcopy(learner.agent.state_dict())
    learner.network.op_head.weight.register_hook(lambda gradient: gradient * math.nan)
    assert learn(learner, episodes).stats["discarded"]
    after = learner.agent.state_dict()
    torch.testing.assert_close(after["network"], before["network"], rtol=0, atol=0)
    torch.testing.assert_close(
        after["optimizer"]["state"], before["optimizer"]["state"], rtol=0, atol=0
    )
