"""This module has the rule that removes an added module (a seed) if it raises the loss.

The forked episodes that the network is fitted to never prune, so it cannot learn this. Ablation
alone does not show harm either: a host that has adapted to a seed does worse without it, however
much the seed has cost.
"""

from dataclasses import replace

from esper.leyline.actions import FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Reports, SeedStateReport
from esper.leyline.signals import StepMetrics
from esper.tamiyo.masks import ActionMasks

HARMFUL_RISE = 0.05  # the relative rise in both losses since the seed's alpha was last 0
HARMFUL_COST = 0.03  # the share of the validation loss that ablation removes, in two steps in a row


class HarmWatch:
    """This watches one model's losses, step by step, to find and remove harmful added modules."""

    def __init__(self) -> None:
        self._before: dict[str | None, StepMetrics] = {}  # by seed id
        self._costly: set[str | None] = set()  # the seeds whose ablation helped in the last step
        self._pruned: set[str | None] = set()  # the blueprints of the pruned seeds

    def narrowed(self, masks: ActionMasks, reports: Reports) -> ActionMasks:
        """Return masks that also forbid the kinds of module that have harmed this model."""
        pairs = {(slot, name) for slot in reports for name in self._pruned if name}
        return replace(masks, barred=masks.barred | pairs)

    def pruning(self, metrics: StepMetrics, reports: Reports) -> TamiyoDecision | None:
        """Return the decision to remove an added module that raises the loss, or None."""
        live = [report for report in reports.values() if report.stage.is_live]
        for report in live:
            if not report.alpha or report.seed_id not in self._before:
                self._before[report.seed_id] = metrics
        costly = {each.seed_id for each in live if _ablation_helps(each, metrics)}
        confirmed, self._costly = costly & self._costly, costly
        # Of several seeds, blame first the one that changes the features most.
        for report in sorted(live, key=_initial_change, reverse=True):
            if _has_risen(self._before[report.seed_id], metrics):
                return self._prune(report, "training and validation loss rose as it blended in")
            if report.seed_id in confirmed:
                return self._prune(report, "the validation loss is lower without it")
        return None

    def _prune(self, report: SeedStateReport, why: str) -> TamiyoDecision:
        self._pruned.add(report.blueprint)
        self._before.clear()  # the others are judged afresh, from the next step on
        action = FactoredAction(LifecycleOp.PRUNE, report.slot, alpha_speed=0)
        return TamiyoDecision(action, f"{report.blueprint} in {report.slot} does harm: {why}")


def _has_risen(before: StepMetrics, now: StepMetrics) -> bool:
    """Tell whether both the training and the validation loss have risen by a harmful amount.

    Both must rise, since lagging batch norm statistics raise the validation loss alone.
    """
    pairs = (before.train_loss, now.train_loss), (before.val_loss, now.val_loss)
    return all(new - old > HARMFUL_RISE * abs(old) for old, new in pairs)


def _ablation_helps(report: SeedStateReport, metrics: StepMetrics) -> bool:
    return (report.metrics.loss_contribution or 0) < -HARMFUL_COST * abs(metrics.val_loss)


def _initial_change(report: SeedStateReport) -> float:
    seed = report.candidates.get(report.blueprint or "")
    return seed.initial_change if seed else 0.0
