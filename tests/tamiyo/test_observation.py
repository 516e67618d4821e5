import pytest

from esper.leyline.actions import LifecycleOp
from esper.leyline.reports import SeedStateReport
from esper.leyline.stages import SeedStage
from esper.tamiyo.features import TELEMETRY_FEATURES, feature_names, observe
from esper.tamiyo.masks import action_masks
from esper.tamiyo.tracker import SignalTracker
from tests.support import reports_with, seed_report, step_metrics

SIGNALS = SignalTracker().update(step_metrics(5), reports_with())


def named(reports):
    return dict(zip(feature_names(), observe(SIGNALS, reports, feature_names()), strict=True))


def test_there_are_eighty_named_features_and_fifty_without_telemetry():
    reports = reports_with(seed_report("mid", SeedStage.HOLDING))
    assert len(named(reports)) == 80
    assert feature_names(False) == feature_names()[:50]
    assert observe(SIGNALS, reports, feature_names(False)) == [*named(reports).values()][:50]


def test_slot_order_survives_a_reordered_dict():
    reports = reports_with(seed_report("late", SeedStage.HOLDING, alpha=0.7))
    backwards = dict(reversed(reports.items()))
    assert named(backwards) == named(reports)
    assert (named(backwards)["late.alpha"], named(backwards)["early.alpha"]) == (0.7, 0)
    assert action_masks(backwards, 3).slots_for[LifecycleOp.GERMINATE] == ("early", "mid")


def test_an_empty_or_disabled_slot_has_no_telemetry():
    empty = SeedStateReport("early", SeedStage.EMBARGOED, steps_in_stage=3)
    features = named({"early": empty, "late": seed_report("late", SeedStage.TRAINING)})
    assert not any(features[f"{s}.{name}"] for s in ("early", "mid") for name in TELEMETRY_FEATURES)
    assert features["late.age"] > 0


@pytest.mark.parametrize(
    ("stage", "fields", "ops"),
    [
        ("DORMANT", {}, "GERMINATE"),
        ("GERMINATED", {"age": 0, "gate_open": True}, "ADVANCE"),
        ("TRAINING", {}, "PRUNE"),
        ("BLENDING", {"gate_open": True}, "ADVANCE SET_ALPHA_TARGET PRUNE"),
        ("HOLDING", {}, "SET_ALPHA_TARGET FOSSILIZE PRUNE"),
        ("HOLDING", {"gate_open": False}, "SET_ALPHA_TARGET PRUNE"),
        ("FOSSILIZED", {}, ""),
        ("PRUNED", {}, ""),
        ("EMBARGOED", {}, ""),
    ],
)
def test_masks_forbid_only_the_impossible(stage, fields, ops):
    masks = action_masks({"mid": seed_report("mid", SeedStage[stage], **fields)}, max_seeds=1)
    assert [op for op, slots in masks.slots_for.items() if slots] == ["WAIT", *ops.split()]
