"""Tends one growing model: asks its policy, acts, trains its seeds, and keeps the record.

The environments, `grow` and `attach` all stand on this. Only who trains the host differs.
"""

from esper.kasmina.model import MorphogeneticModel
from esper.leyline.actions import TamiyoDecision
from esper.leyline.reports import Metrics
from esper.leyline.signals import StepMetrics
from esper.leyline.traces import HostState, Step
from esper.tamiyo.masks import action_masks
from esper.tamiyo.policy import TamiyoPolicy
from esper.tamiyo.tracker import SignalTracker
from esper.tolaria.seeds import SeedTrainer
from esper.tolaria.trainer import lr_factor
from esper.tolaria.validation import record_contributions


class Gardener:
    """After `start`, a step is `begin_step`, `seeds.after_backward` for each batch, `end_step`."""

    def __init__(self, seeds: SeedTrainer, policy: TamiyoPolicy, episode_length: int) -> None:
        self.seeds, self.episode_length = seeds, episode_length
        self.model: MorphogeneticModel = seeds.model
        self.states: list[HostState] = []
        self.steps: list[Step] = []
        self.stable_at: int | None = None
        self._policy = policy
        self._tracker = SignalTracker(on_stable=self._note_stable)
        self._decision: TamiyoDecision

    @property
    def done(self) -> bool:
        return len(self.steps) == self.episode_length

    @property
    def lr_factor(self) -> float:
        return lr_factor(len(self.steps), self.episode_length)

    def start(self, validation: Metrics) -> None:
        self._record_state(validation.loss, validation)

    def begin_step(self) -> None:
        state = self.states[-1]
        masks = action_masks(state.reports, self.model.max_seeds, self.model.within_budget())
        self._decision = self._policy.decide(state.signals, state.reports, masks)
        self.model.act(self._decision.action)
        self.model.begin_step()
        self.seeds.begin_step(self.lr_factor)

    def end_step(
        self,
        train_loss: float | None,
        validation: Metrics,
        ablated: dict[str, Metrics],
        rolled_back: bool = False,
    ) -> None:
        before = self.states[-1].signals.metrics
        record_contributions(self.model, validation, ablated)
        for slot in self.model.slots.values():
            if slot.seed is not None:
                rise = validation.quality - before.val_quality
                slot.record(quality_since_germination=slot.metrics.quality_since_germination + rise)
        self.model.end_step()
        self.steps.append(Step(self._decision, self.model.take_stage_changes(), rolled_back))
        self._record_state(before.train_loss if train_loss is None else train_loss, validation)

    def _record_state(self, train_loss: float, validation: Metrics) -> None:
        model = self.model
        metrics = StepMetrics(
            step=len(self.steps),
            episode_length=self.episode_length,
            train_loss=train_loss,
            val_loss=validation.loss,
            val_quality=validation.quality,
            params=model.active_params(),
            host_params=model.host_params,
            max_seeds=model.max_seeds,
        )
        reports = model.get_slot_reports()
        self.states.append(HostState(self._tracker.update(metrics, reports), reports))

    def _note_stable(self, step: int) -> None:
        self.stable_at = step
