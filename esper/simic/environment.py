"""One fresh host, its policy, and the record of what happens to it."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from esper.config import TrainingConfig
from esper.kasmina.blueprints import Blueprint
from esper.kasmina.model import LifecycleRules, MorphogeneticModel, seeded
from esper.kasmina.registry import BlueprintRegistry
from esper.leyline.actions import FactoredAction, TamiyoDecision
from esper.leyline.reports import Metrics
from esper.leyline.signals import StepMetrics
from esper.leyline.traces import HostState, Step
from esper.simic.seeding import Stream, derive
from esper.tamiyo.masks import action_masks
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.tracker import SignalTracker
from esper.tasks.images import Batch, Images
from esper.tasks.task import Task, load_task
from esper.tolaria.precision import amp_dtype, compile_submodules
from esper.tolaria.rollback import Snapshot, is_healthy
from esper.tolaria.trainer import HostTrainer, lr_factor
from esper.tolaria.validation import record_contributions, slots_to_ablate, tally, to_metrics


@dataclass(frozen=True)
class World:
    """What all the episodes of a run have in common."""

    config: TrainingConfig
    task: Task
    blueprints: Mapping[str, Blueprint]


def load_world(config: TrainingConfig) -> World:
    task = load_task(config.task)
    return World(config, task, BlueprintRegistry.blueprints(task.topology))


@dataclass(frozen=True)
class EpisodeSpec:
    """With the world, this fixes an episode entirely, wherever it runs."""

    host_seed: int  # initial weights and batches, shared by a group and its twin
    own_seed: int  # the policy's draws and the seeds' weights
    policy: PolicyFactory
    score_test: bool = False
    pregrown: tuple[FactoredAction, ...] = ()  # germinations that are fossils before step 0


def build_model(world: World, spec: EpisodeSpec) -> MorphogeneticModel:
    config = world.config
    with seeded(derive(spec.host_seed, Stream.WEIGHTS)):
        host = world.task.build_host()
    host.to(world.task.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if config.hardware.compile:
        compile_submodules(host, [f"blocks.{depth}" for depth in range(len(host.blocks))])
    rules = LifecycleRules(config.max_seeds, config.advance == "auto", config.gates == "strict")
    sites = {slot: host.sites[slot] for slot in config.slots}
    model = MorphogeneticModel(
        host, sites, world.blueprints, rules, derive(spec.own_seed, Stream.SEEDS)
    )
    for germination in spec.pregrown:
        model.act(germination)
        model.slots[germination.slot].fossilize_at_once()
    return model


class Environment:
    """A step is `begin_step`, `trainer.train_batch` for each batch, `validate` and `end_step`.

    Only the first and the last wait for the device.
    """

    def __init__(self, world: World, spec: EpisodeSpec) -> None:
        self.spec, self._config, self._task = spec, world.config, world.task
        self.model = build_model(world, spec)
        self.trainer = HostTrainer(
            self.model,
            world.task,
            world.config.gradient_telemetry_stride,
            amp_dtype(world.config.hardware, world.task.device),
        )
        self.states: list[HostState] = []
        self.steps: list[Step] = []
        self.stable_at: int | None = None
        self._policy = spec.policy(derive(spec.own_seed, Stream.POLICY))
        self._tracker = SignalTracker(on_stable=self._note_stable)
        self._decision: TamiyoDecision
        self._healthy: Snapshot
        self._ablated: list[str]
        self._sums: Tensor

    def start(self, validation: list[Batch]) -> None:
        self.validate(validation)
        (untrained,) = to_metrics(self._sums)
        self._record_state(untrained.loss, untrained)

    def begin_step(self) -> None:
        state = self.states[-1]
        masks = action_masks(state.reports, self.model.max_seeds)
        self._decision = self._policy.decide(state.signals, state.reports, masks)
        self.model.act(self._decision.action)
        self.model.begin_step()
        factor = lr_factor(len(self.steps), self._config.max_epochs)
        self.trainer.begin_step(self._task.config.lr * factor)

    def validate(self, validation: list[Batch]) -> None:
        self._ablated = slots_to_ablate(self.model)
        with self.trainer.autocast():
            self._sums = tally(self.model, self._task, validation, self._ablated)

    def end_step(self, validation: list[Batch]) -> None:
        train_loss = self.trainer.end_step()
        whole, *ablated = to_metrics(self._sums)
        before = self.states[-1].signals
        healthy = is_healthy([train_loss, whole.loss], before.initial_loss)
        if not healthy:
            self._healthy.roll_back()
            self.validate(validation)
            train_loss, (whole, *ablated) = before.metrics.train_loss, to_metrics(self._sums)
        record_contributions(self.model, whole, dict(zip(self._ablated, ablated, strict=True)))
        for slot in self.model.slots.values():
            if slot.seed is not None:
                rise = whole.quality - before.metrics.val_quality
                slot.record(quality_since_germination=slot.metrics.quality_since_germination + rise)
        self.model.end_step()
        self.steps.append(Step(self._decision, self.model.take_stage_changes(), not healthy))
        self._record_state(train_loss, whole)

    def score(self, images: Images) -> Metrics:
        with self.trainer.autocast():
            return to_metrics(tally(self.model, self._task, self._task.scoring_batches(images)))[0]

    def _record_state(self, train_loss: float, validation: Metrics) -> None:
        model = self.model
        metrics = StepMetrics(
            step=len(self.steps),
            episode_length=self._config.max_epochs,
            train_loss=train_loss,
            val_loss=validation.loss,
            val_quality=validation.quality,
            params=model.active_params(),
            host_params=model.host_params,
            max_seeds=model.max_seeds,
        )
        reports = model.get_slot_reports()
        self.states.append(HostState(self._tracker.update(metrics, reports), reports))
        self._healthy = Snapshot(self.trainer)

    def _note_stable(self, step: int) -> None:
        self.stable_at = step
