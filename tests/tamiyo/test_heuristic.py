import pytest

from esper import ConfigError
from esper.config import HeuristicConfig
from esper.leyline.stages import SeedStage
from esper.tamiyo.heuristic import HeuristicTamiyo
from esper.tamiyo.masks import action_masks
from esper.tamiyo.tracker import SignalTracker
from tests.support import SPACE, play, reports_with, seed_report, step_metrics, tiny_scenario

SETTINGS = {
    "blueprints": ["conv_light", "norm"],
    "stable_threshold": 0.03,
    "stable_steps": 1,
    "plateau_threshold": 0.5,
    "plateau_steps": 1,
    "last_germination": 1.0,
    "min_contribution": 1.0,
    "trend_decay": 0.5,
    "ransomware_margin": 0.0,
    "embargo_steps": 0,
    "penalty_decay": 0.9,
    "penalty_limit": 0.3,
}


def adviser(**changes):
    """Ask the heuristic about one step after another; by default the host is on a plateau."""
    policy = HeuristicTamiyo(HeuristicConfig(**SETTINGS | changes))
    tracker, steps = SignalTracker(), iter(range(25))

    def ask(*seeds, loss=1.0, quality=50.0):
        reports = reports_with(*seeds)
        signals = tracker.update(step_metrics(next(steps), loss, quality), reports)
        return policy.decide(signals, reports, action_masks(reports, 3))

    ask()
    return ask


def held(slot, contribution, **fields):
    return seed_report(slot, SeedStage.HOLDING, contribution, **fields)


def test_it_germinates_only_when_stable_and_on_a_plateau_and_rotates():
    ask = adviser()
    assert "not stable" in ask(loss=0.5).reason
    assert "still improving" in ask(loss=0.499, quality=60).reason
    assert [ask(quality=60).action.blueprint for _ in range(3)] == [
        "conv_light",
        "norm",
        "conv_light",
    ]


@pytest.mark.parametrize(("quality", "op"), [(63.0, "PRUNE"), (66.0, "FOSSILIZE")])
def test_a_seed_that_is_leaned_on_but_only_keeps_the_old_trend_is_ransomware(quality, op):
    ask = adviser()
    ask(quality=55)
    ask(quality=60)  # 5 points a step, halving, promise 64.7 after 4 more
    decision = ask(held("mid", 20.0), quality=quality)
    assert decision.action.op == op
    assert ("ransomware" in decision.reason) == (op == "PRUNE")


@pytest.mark.parametrize(("contribution", "op"), [(None, "WAIT"), (-1, "PRUNE"), (0.5, "PRUNE")])
def test_it_waits_on_an_unknown_contribution_and_prunes_a_small_one(contribution, op):
    assert adviser()(held("mid", contribution), quality=70).action.op == op


@pytest.mark.parametrize(("contribution", "op"), [(-1, "FOSSILIZE"), (-3, "PRUNE")])
def test_a_negative_threshold_forgives_a_little_harm(contribution, op):
    assert adviser(min_contribution=-2)(held("mid", contribution), quality=70).action.op == op


def test_the_most_urgent_seed_comes_first():
    ask = adviser()
    good, ready = held("early", 9.0), seed_report("mid", SeedStage.TRAINING, gate_open=True)
    for seeds, op, slot in [
        ((good, ready, held("late", -2.0)), "PRUNE", "late"),
        ((good, ready), "ADVANCE", "mid"),
        ((held("early", 0.5), held("late", -2.0)), "PRUNE", "late"),
        ((good, held("mid", None)), "FOSSILIZE", "early"),
    ]:
        action = ask(*seeds, quality=70).action
        assert (action.op, action.slot) == (op, slot)


def test_a_prune_starts_an_embargo_and_a_penalty_that_decays_once_a_step():
    ask = adviser(embargo_steps=2, penalty_decay=0.8)
    ask(held("mid", -1.0))
    assert "embargo" in ask(seed_report("mid", SeedStage.PRUNED)).reason
    assert "embargo" in ask().reason
    # 0.8 to the 6th power is the first below the limit of 0.3.
    assert [ask().action.blueprint for _ in range(4)] == ["norm", "norm", "norm", "conv_light"]


def test_with_every_blueprint_penalised_it_still_rotates():
    ask = adviser(penalty_decay=1.0)
    ask(held("mid", -1.0), held("late", -1.0, blueprint="norm"))
    ask(*(seed_report(slot, SeedStage.PRUNED) for slot in SPACE.slots))
    assert [ask().action.blueprint for _ in range(4)] == ["conv_light", "norm"] * 2


def test_it_checks_its_blueprints_when_built():
    with pytest.raises(ConfigError, match=r"policy\.heuristic\.blueprints .* got 'conv'"):
        tiny_scenario(policy={"heuristic": {"blueprints": ["conv"]}}).policy("heuristic")


@pytest.mark.parametrize("advance", ["auto", "manual"])
def test_it_grows_every_enabled_slot_of_a_real_host(advance):
    scenario = tiny_scenario(advance=advance, slots=["early", "late"], max_epochs=20)
    (episode,) = play(scenario, scenario.policy("heuristic"))
    changes = [change for step in episode.trace.steps for change in step.stage_changes]
    assert {each.slot for each in changes if each.after is SeedStage.HOLDING} == {"early", "late"}
