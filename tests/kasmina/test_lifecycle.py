import gc
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from esper.leyline.actions import AlphaCurve, BlendStyle, FactoredAction, LifecycleOp
from esper.leyline.reports import SeedMetrics
from esper.leyline.stages import TRANSITIONS, InvalidStateMachineError, SeedStage
from esper.tamiyo.masks import action_masks
from tests.support import SPACE, act, germinate, pass_steps, some_digits, tiny_model


def alphas(model, steps):
    values = []
    for _ in range(steps):
        pass_steps(model, 1)
        values.append(model.lifecycle.slots["mid"].alpha)
    return values


def holding(**parts):
    model = tiny_model()
    model.act(germinate(**parts))
    pass_steps(model, 4)
    return model


def test_a_seed_passes_its_gates_by_itself_and_stops_at_holding():
    model = tiny_model()
    model.act(germinate(style=BlendStyle.LINEAR_ADD))
    assert alphas(model, 6) == pytest.approx([0, 1 / 3, 2 / 3, 1, 1, 1])
    stages = [change.after.name for change in model.lifecycle.take_stage_changes()]
    assert stages == ["GERMINATED", "TRAINING", "BLENDING", "HOLDING"]


def test_the_style_shapes_the_first_ramp():
    model = tiny_model()
    model.act(germinate(style=BlendStyle.SIGMOID_ADD, alpha_target=0.5))
    assert alphas(model, 4) == pytest.approx([0, 0.0587, 0.4413, 0.5], abs=1e-4)


def test_the_curve_shapes_a_later_ramp():
    model = holding()
    model.act(
        act("SET_ALPHA_TARGET", alpha_target=0.5, alpha_speed=3, alpha_curve=AlphaCurve.COSINE)
    )
    assert model.lifecycle.slots["mid"].stage is SeedStage.BLENDING
    assert alphas(model, 3) == pytest.approx([0.875, 0.625, 0.5])
    assert model.lifecycle.slots["mid"].stage is SeedStage.HOLDING


def test_with_manual_advance_a_seed_waits_at_every_gate():
    model = tiny_model(advance="manual")
    model.act(germinate())
    for stage in ("GERMINATED", "TRAINING", "BLENDING"):
        pass_steps(model, 5)
        assert model.lifecycle.slots["mid"].stage.name == stage
        model.act(act("ADVANCE"))
    assert model.lifecycle.slots["mid"].stage is SeedStage.HOLDING


def test_strict_gates_need_time_gradient_and_contribution():
    model = tiny_model(gates="strict")
    slot = model.lifecycle.slots["mid"]
    model.act(germinate())
    pass_steps(model, 2, {"mid-1": SeedMetrics(seed_gradient_norm_ratio=0.5)})
    assert slot.stage is SeedStage.TRAINING
    pass_steps(model, 2, {"mid-1": SeedMetrics(seed_gradient_norm_ratio=0.09)})
    assert slot.stage is SeedStage.TRAINING
    idle = {"mid-1": SeedMetrics(seed_gradient_norm_ratio=0.1, counterfactual_contribution=0.0)}
    pass_steps(model, 4, idle)
    with pytest.raises(InvalidStateMachineError, match="gate out of HOLDING"):
        model.act(act("FOSSILIZE"), idle)
    model.act(act("FOSSILIZE"), {"mid-1": SeedMetrics(counterfactual_contribution=0.1)})
    assert slot.stage is SeedStage.FOSSILIZED


def test_a_pruned_seed_fades_is_freed_and_leaves_an_embargo():
    model = holding()
    slot, seed = model.lifecycle.slots["mid"], weakref.ref(model.seeds["mid"])
    model.act(act("PRUNE", alpha_speed=3))
    assert alphas(model, 2) == pytest.approx([2 / 3, 1 / 3])
    assert model.active_params() > model.reference_params
    stages = []
    for _ in range(5):
        pass_steps(model, 1)
        stages.append(slot.stage.name)
    gc.collect()
    assert stages == ["EMBARGOED"] * 4 + ["DORMANT"]
    assert seed() is None
    assert model.active_params() == model.reference_params


def test_a_fossil_cannot_be_pruned_and_counts_towards_max_seeds():
    model = tiny_model(max_seeds=1)
    model.act(germinate())
    pass_steps(model, 4)
    model.act(act("FOSSILIZE"))
    with pytest.raises(InvalidStateMachineError, match="FOSSILIZED"):
        model.act(act("PRUNE"))
    with pytest.raises(InvalidStateMachineError, match="max_seeds=1"):
        model.act(germinate("late"))


@given(
    st.randoms(use_true_random=True),
    st.sampled_from(["auto", "manual"]),
    st.sampled_from(["permissive", "strict"]),
    st.integers(1, 3),
)
def test_legal_actions_keep_the_lifecycle_valid_and_others_are_refused(
    random, advance, gates, max_seeds
):
    model = tiny_model(advance=advance, gates=gates, max_seeds=max_seeds)
    images, _ = some_digits(2)
    stages, measured = dict.fromkeys(SPACE.slots, SeedStage.DORMANT), {}
    for _ in range(60):
        reports = model.reports(measured)
        action = FactoredAction(**{head: random.choice(v) for head, v in SPACE.values.items()})
        masks = action_masks(reports, max_seeds)
        assert advance == "manual" or not masks.slots_for[LifecycleOp.ADVANCE]
        if masks.allows(action):
            model.act(action, measured)
        else:
            with pytest.raises(InvalidStateMachineError):
                model.act(action, measured)
            assert model.reports(measured) == reports
        for slot in model.lifecycle.slots.values():
            ratio = {"seed_gradient_norm_ratio": random.random()}
            measured[slot.seed_id] = SeedMetrics(counterfactual_contribution=1.0, **ratio)
        pass_steps(model, 1, measured)
        for change in model.lifecycle.take_stage_changes():
            assert change.after in TRANSITIONS[stages[change.slot]]
            stages[change.slot] = change.after
        for name, slot in model.lifecycle.slots.items():
            assert slot.stage is stages[name]
            assert (name in model.seeds) == slot.stage.has_seed
            assert 0 <= slot.alpha <= (SeedStage.BLENDING <= slot.stage <= SeedStage.PRUNED)
        assert len(model.seeds) <= max_seeds and model.holds_its_seeds
    assert model.host(images).isfinite().all()
