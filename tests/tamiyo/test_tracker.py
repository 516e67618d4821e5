import pytest

from esper.leyline.stages import InvalidStateMachineError, SeedStage
from esper.tamiyo.tracker import SignalTracker, rank_live_slots
from tests.support import reports_with, seed_report, step_metrics


def feed(tracker, losses, qualities=None):
    pairs = enumerate(zip(losses, qualities or [50.0] * len(losses), strict=True))
    return [tracker.update(step_metrics(n, *pair), reports_with()) for n, pair in pairs]


def test_the_latch_closes_once_and_stays_closed():
    signals = feed(SignalTracker(), [2, 1, 0.99, 0.98, 0.5, 0.49, 0.48])
    assert [each.is_stable for each in signals] == [False] * 3 + [True] * 4


def test_a_step_whose_loss_rose_is_never_stable():
    assert not feed(SignalTracker(), [1, 0.999, 1.0, 0.999, 1.0, 1.001])[-1].is_stable


def test_plateaus_are_counted_in_points():
    signals = feed(SignalTracker(), [1] * 5, [10, 10.2, 9, 20, 19])
    assert [each.plateau_steps for each in signals] == [0, 1, 2, 0, 1]
    assert signals[-1].best_quality == 20
    assert signals[-1].quality_history == (10, 10.2, 9, 20, 19)


def test_peek_changes_nothing():
    tracker = SignalTracker()
    feed(tracker, [1, 0.99])
    peeked = [tracker.peek(step_metrics(2, 0.98), reports_with()) for _ in range(3)]
    assert peeked[0].is_stable
    assert peeked == [tracker.update(step_metrics(2, 0.98), reports_with())] * 3


def test_a_duplicate_seed_id_is_an_error():
    seeds = (seed_report(slot, SeedStage.TRAINING, seed_id="same") for slot in ("early", "late"))
    with pytest.raises(InvalidStateMachineError, match="Duplicate seed id"):
        SignalTracker().update(step_metrics(), reports_with(*seeds))


@pytest.mark.parametrize(
    ("late", "first"),
    [
        ({"stage": SeedStage.HOLDING, "alpha": 0.1}, "late"),
        ({"alpha": 0.7}, "late"),
        ({"contribution": -1.0}, "late"),
        ({}, "early"),
    ],
)
def test_ties_among_seeds_end_in_slot_order(late, first):
    usual = {"stage": SeedStage.BLENDING, "alpha": 0.5}
    reports = {"late": seed_report("late", **usual | late), "early": seed_report("early", **usual)}
    assert rank_live_slots(reports)[0] == first
