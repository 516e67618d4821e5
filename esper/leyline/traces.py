"""This module defines the records of an episode (one model's training), for PPO and reports."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import mode

from esper.leyline.actions import FactoredAction, TamiyoDecision
from esper.leyline.measures import Measure
from esper.leyline.reports import Metrics, Reports, SeedStateReport, StageChange, rent
from esper.leyline.signals import TrainingSignals


@dataclass(frozen=True, slots=True)
class HostState:
    """This is what a policy observes between steps: training metrics and the added modules."""

    signals: TrainingSignals
    reports: Reports
    # In a recorded run, the only actions besides WAIT whose outcomes are known from here.
    recorded: tuple[FactoredAction, ...] | None = None


@dataclass(frozen=True, slots=True)
class Step:
    """This records the policy's decision in one training step, its effects, and any rollback."""

    decision: TamiyoDecision
    stage_changes: tuple[StageChange, ...]
    rolled_back: bool


@dataclass(frozen=True)
class EpisodeTrace:
    """A trace records one model's training run: every state and decision, and the final metrics."""

    states: list[HostState]  # before the first step, then after each
    steps: list[Step]
    validation: Metrics  # at the end, on the whole validation split
    test: Metrics | None
    measure: Measure
    train_samples: int
    device: str
    stable_at: int | None  # the first step at which `is_stable` was true
    host_seconds: float = field(compare=False)  # spent on batches, training and validation
    sample: str | None = field(default=None, compare=False)  # what a language model wrote
    # Episodes with the same host and actions train a step once. This counts its examples, by key.
    shared_steps: Mapping[tuple[object, ...], int] = field(default_factory=dict, compare=False)
    # A policy network's answer to each size that it was offered, from the whole model down.
    offers: tuple[TamiyoDecision, ...] = ()

    @property
    def start(self) -> int:
        """This is the rung of its ladder at which the model started. The whole model is 0."""
        return self.states[0].signals.metrics.rung

    @property
    def end(self) -> int:
        """This is the rung that the model has reached."""
        return self.states[-1].signals.metrics.rung

    @property
    def is_over(self) -> bool:
        """This tells whether the episode has run all of its steps."""
        return len(self.steps) == self.states[-1].signals.metrics.episode_length

    @property
    def params(self) -> int:
        """This is the model's latest parameter count, including modules that are blended in."""
        return self.states[-1].signals.metrics.params

    @property
    def train_flops(self) -> float:
        """This is the number of FLOPs spent on training so far."""
        return self.states[-1].signals.metrics.train_flops

    @property
    def grown(self) -> list[SeedStateReport]:
        """These are the snapshots of the added modules that are part of the final model."""
        return [report for report in self.states[-1].reports.values() if report.alpha > 0]


def of_usual_measure(traces: Sequence[EpisodeTrace]) -> list[EpisodeTrace]:
    """Return only the runs that use the most common metric, so that scores can be averaged."""
    usual = mode(trace.measure for trace in traces)
    return [trace for trace in traces if trace.measure is usual]


def samples_trained(traces: Sequence[EpisodeTrace]) -> int:
    """Count the examples that the episodes trained on. A step that several share counts once."""
    shared = {step: count for trace in traces for step, count in trace.shared_steps.items()}
    apart = sum(trace.train_samples for trace in traces if not trace.shared_steps)
    return apart + sum(shared.values())


@dataclass(frozen=True)
class PairedEpisode:
    """This pairs a model's training run with its twin: the same model trained without growth.

    The twin starts from the same weights and trains on the same batches.
    """

    trace: EpisodeTrace
    twin: EpisodeTrace
    group: int
    rent_weight: float

    @property
    def rent(self) -> float:
        """This is the amount taken off the model's score for the parameters that were added."""
        return rent(self.trace.params, self.twin.params, self.rent_weight)

    @property
    def gain(self) -> float:
        """This is the validation score's lead over the ungrown model, less a size penalty."""
        return self.trace.validation.quality - self.twin.validation.quality - self.rent


@dataclass(frozen=True)
class StepRecord:
    """This records, for users, the policy's action at one training step and the metrics after it.

    Attributes:
        step: The step's number, counted from 0 as in a recipe.
        action: The op, and the arguments that it reads.
        reason: Why the policy chose it.
        confidence: The probability that the policy gave its op.
        train_loss: The mean over the step's batches.
        val_loss: The mean over the validation data.
        val_quality: Accuracy from 0 to 100, or else 100 times the negative loss.
        params: The host's awake parameters, and those of seeds with alpha above 0.
        seeds: By slot, its seed's `blueprint`, `stage` and `alpha`.
        rolled_back: Whether the step diverged, and was undone.
        train_flops: What training has cost so far, with every seed that ran.
        twin_flops: What the ungrown model would have spent by then.
        val_metric: Your `metric`, over all the validation data, if you gave one.
        rung: The size that was awake: 0 is the whole model, and each further one costs about half.
    """

    step: int
    action: dict[str, str | float]
    reason: str
    confidence: float
    train_loss: float
    val_loss: float
    val_quality: float
    params: int
    seeds: dict[str, dict[str, str | float]]
    rolled_back: bool
    train_flops: float | None = None  # None in a model that was saved in format 1
    twin_flops: float | None = None
    val_metric: float | None = None
    rung: int = 0


def step_record(step: Step, after: HostState) -> StepRecord:
    """Build the user-facing record of one training step: its decision and resulting metrics."""
    decision, metrics = step.decision, after.signals.metrics
    return StepRecord(
        step=metrics.step - 1,
        action=decision.action.to_dict(),
        reason=decision.reason,
        confidence=decision.confidence,
        train_loss=metrics.train_loss,
        val_loss=metrics.val_loss,
        val_quality=metrics.val_quality,
        params=metrics.params,
        seeds={
            slot: {"blueprint": seed.blueprint, "stage": seed.stage.name, "alpha": seed.alpha}
            for slot, seed in after.reports.items()
            if seed.blueprint
        },
        rolled_back=step.rolled_back,
        train_flops=metrics.train_flops,
        twin_flops=metrics.twin_flops,
        val_metric=metrics.val_metric,
        rung=metrics.rung,
    )
