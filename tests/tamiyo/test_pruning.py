"""The slotwise policy prunes a seed that proves harmful, and the shipped one spares regression."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import esper
from esper.leyline.actions import LifecycleOp, TamiyoDecision
from esper.leyline.measures import Measure
from esper.leyline.reports import Candidate, Metrics, PathSummary, SeedMetrics, SeedStateReport
from esper.leyline.signals import StepMetrics
from esper.leyline.stages import SeedStage
from esper.tamiyo.masks import action_masks
from esper.tamiyo.plans import quick_germination
from esper.tamiyo.slotwise.fit import SlotwiseFit
from esper.tamiyo.slotwise.pruning import HarmWatch

CANDIDATES = {"norm": Candidate(8, PathSummary(), 1.5), "mlp": Candidate(8, PathSummary(), 0.0)}


def pruned_slots(losses, blueprints=("norm",), watch=None):
    """Blend seeds in over these (training loss, validation loss, loss added by ablation)."""
    watch, found = watch or HarmWatch(), []
    for step, (train, validation, added) in enumerate(losses):
        seed = SeedStateReport("", SeedStage.BLENDING, alpha=step / 3, candidates=CANDIDATES)
        seed = replace(seed, metrics=SeedMetrics(loss_contribution=added))
        reports = {
            name: replace(seed, slot=name, seed_id=name, blueprint=name)
            for name in blueprints
            if name not in found
        }
        metrics = StepMetrics(step, 25, train, validation, 0, 1, 1, 3)
        if decision := watch.pruning(metrics, reports):
            assert decision.action.op is LifecycleOp.PRUNE
            found.append(decision.action.slot)
    return found


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([(1, 1, 0), (1, 1, 5), (2, 2, 9)], ["norm"]),  # though ablation flatters it
        ([(1, 1, 0), (0.9, 0.9, -0.1), (0.8, 0.8, -0.1)], ["norm"]),
        ([(2.2, 2.1, 0), (2, 3.5, -1.4), (1.9, 2.1, 0.1)], []),  # batch norm's statistics lag
        ([(1, 1, 0), (1.02, 1.03, 0), (1.01, 1.04, 0)], []),
        ([(-1, -1, 0), (-1.01, -1.01, 0), (-1.2, -1.2, 0)], []),
    ],
)
def test_only_a_seed_that_harms_is_pruned_in_any_units(losses, expected, scale):
    assert pruned_slots([[scale * each for each in row] for row in losses]) == expected


def test_of_two_seeds_only_the_likelier_culprit_goes_and_its_kind_is_not_grown_again():
    watch, losses = HarmWatch(), [(1, 1, 0), (3, 3, 0), (2, 2, 0), (1, 1, 0)]
    assert pruned_slots(losses, ("mlp", "norm"), watch) == ["norm"]
    reports = {"late": SeedStateReport("late")}
    masks = watch.narrowed(action_masks(reports, 3), reports)
    assert masks.affords("late", "mlp") and not masks.affords("late", "norm")


def test_a_plain_loss_is_judged_by_its_ratio_however_far_it_has_fallen():
    units = Measure.LOSS.units(4e6)
    assert units.gain(Metrics(200, -2e4), Metrics(400, -4e4)) == pytest.approx(-6.93, abs=0.01)
    assert Measure.LOSS.units(2).gain(Metrics(-1, 100), Metrics(-2, 200)) == 50
    assert Measure.ACCURACY.units(1).gain(Metrics(2, 80), Metrics(1, 83)) == 3


def regression_error(policy):
    """Train an MLP on targets near 2,000, and return its last validation loss and its steps."""
    torch.manual_seed(0)
    rows = torch.randn(2400, 12)
    targets = 2000 + 150 * rows.sum(1, keepdim=True) + 100 * torch.randn(2400, 1)
    *train, validation = zip(rows.split(200), targets.split(200), strict=True)
    blocks = (nn.Sequential(nn.Linear(inputs, 32), nn.ReLU()) for inputs in (12, 32))
    history = esper.grow(
        nn.Sequential(*blocks, nn.Linear(32, 1)),
        train,
        [validation],
        policy=policy,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.02),
        episode_length=20,
        batches_per_step=20,
        quiet=True,
    ).history
    return history[-1].val_loss, history


class GrowsANorm:
    """A slotwise policy that never grows by itself, and is made to grow a norm at step 5."""

    def __init__(self):
        fit = SlotwiseFit(memory_size=8)
        self.policy = fit.player(fit.new_network(), deterministic=True)(0)

    def decide(self, signals, reports, masks):
        own = self.policy.decide(signals, reports, masks)
        norm = TamiyoDecision(quick_germination("late", "norm"), "by force")
        return norm if signals.metrics.step == 5 else own


def test_pruning_a_norm_rescues_a_regression(monkeypatch):
    pruned, history = regression_error(GrowsANorm())
    assert any("norm in late does harm" in record.reason for record in history)
    monkeypatch.setattr(HarmWatch, "pruning", lambda *_: None)
    assert pruned < regression_error(GrowsANorm())[0] / 5


def test_the_default_policy_does_not_harm_a_regression_on_large_targets():
    assert regression_error("pretrained")[0] < 1.05**2 * regression_error("never")[0]
