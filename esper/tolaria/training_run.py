"""Trains one model until its budget is spent, and keeps the weights that validated best."""

import math
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from esper.errors import ConfigError, users_code
from esper.kasmina.calls import with_batch_size
from esper.kasmina.saving.grown import bare_host
from esper.kasmina.saving.loading import load_state_dict
from esper.kasmina.snapshots import snapshot
from esper.leyline.reports import Metrics
from esper.leyline.signals import StepMetrics
from esper.leyline.traces import StepRecord, step_record
from esper.tasks.optimizers import NewOptimizer
from esper.tasks.task import Batch, Task, TrainingBatches
from esper.tolaria.budget import MOST_UNSPENT
from esper.tolaria.controller_state import load_controller, save_controller
from esper.tolaria.episode import Episode
from esper.tolaria.length import Length
from esper.tolaria.rollback import Rollback
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec

Schedule = Callable[[float], float]  # maps the share of the budget spent to a learning rate factor
ROUNDING = 1e-6  # of a batch
MOST_FROZEN_BYTES = 2**28  # a snapshot copies the frozen weights too, unless they take more


@dataclass(frozen=True)
class RunPlan:
    """Specifies how to train one model: its task, policy, length, optimizers and rate schedule.

    Attributes:
        start: The position in the training data of its first batch.
        trial: What the choice of its learning rate cost, in batches. The budget pays for that.
        trial_seconds: How long that choice took.
        closing_seconds: The time that a budget in minutes keeps for the final scores.
        step_examples: The training examples of a step, if its validation is to be sized to them.
    """

    setup: EpisodeSetup
    spec: EpisodeSpec
    length: Length
    optimizer: NewOptimizer
    seed_optimizer: NewOptimizer
    schedule: Schedule
    restore_best: bool
    start: tuple[int, ...] = (0, 0)
    trial: float = 0.0
    trial_seconds: float = 0.0
    closing_seconds: float = 0.0
    step_examples: float | None = None

    def on(self, task: Task) -> "RunPlan":
        """Return a copy of these run settings that uses `task`, keeping the measured FLOP costs."""
        return replace(self, setup=self.setup.on(task))


@dataclass
class Progress:
    """Tracks a training run's compute and time spent, its data position and its best step."""

    paid: float
    setup_seconds: float
    seconds: float  # so far, with the set-up
    validation_seconds: float  # how long the latest validation took
    position: tuple[int, ...]  # in the training data
    best_step: int | None = None  # None while the first weights are the best
    # By step, where steps score a sample: the scores that were taken on all the validation data.
    full_scores: dict[int | None, dict[str, Any]] = field(default_factory=dict)


class TrainingRun:
    """Trains a model as it is iterated over, and can be checkpointed between any two batches."""

    def __init__(
        self, plan: RunPlan, started: float, batches: TrainingBatches | None = None
    ) -> None:
        """Build the model and its trainer, and score it on the validation data before training.

        `started` is when its set-up began, by `time.perf_counter`. `batches` is the stream that
        stands at `plan.start`, if one is already open.
        """
        self.plan, self._batches, self._started = plan, batches, started
        setup, length = plan.setup, plan.length
        if plan.step_examples:
            setup = setup.on(setup.task.sampled_for(plan.step_examples))
        size = length.batch_size or setup.task.batch_size
        per_batch = setup.costs.reference.training * size
        flops = (length.batches or 0) * per_batch, plan.trial * per_batch
        self.episode = episode = Episode(
            setup, plan.spec, plan.optimizer, plan.seed_optimizer, flops, (length.epoch or 0) * size
        )
        self.controller, self.host = episode.controller, episode.model.host
        self._trained = nn.ModuleList([self.host, episode.trainer.loss_parts])
        self._best = self._snapshot() if plan.restore_best else None
        self._drawn: Batch | None = None  # a batch that the last step could not pay for
        self._is_consistent = True
        self._optimizer = re.sub(r"0x\w+|\s+", " ", repr(episode.trainer.optimizers.by_part))
        seconds = time.perf_counter() - started
        self.progress = Progress(plan.trial, seconds, seconds, episode.host_seconds, plan.start)

    @property
    def done(self) -> bool:
        """Tell whether the run has taken all its steps, or has no time for another."""
        is_between_steps = bool(self.controller.steps) and self.controller.decision is None
        is_late = self._share_of_time(self.progress.seconds) >= 1
        return self.controller.done or (is_between_steps and is_late)

    @property
    def share(self) -> float:
        """Return the share of the training budget that is spent, from 0 to 1."""
        return self._share(self.progress.paid)

    @property
    def seconds(self) -> float:
        """Return the seconds spent on the learning rate search, training and validation."""
        return self.plan.trial_seconds + self.progress.seconds - self.progress.setup_seconds

    @property
    def history(self) -> list[StepRecord]:
        """Return the policy's action and the validation scores for each finished training step."""
        return list(map(step_record, self.controller.steps, self.controller.states[1:]))

    @property
    def can_be_saved(self) -> bool:
        """Tell whether a checkpoint is safe now: no batch is under way, and the loss is finite."""
        latest = self.controller.seed_trainer.losses[-1:]
        return self._is_consistent and all(each.isfinite() for each in latest)

    def __iter__(self) -> Iterator[StepRecord | None]:
        """Train the model, yielding None after each batch and a summary after each validation."""
        episode, controller = self.episode, self.controller
        while not self.done:
            step = controller.step(episode.validate, None, episode.rollback)
            with self._changing(), episode.isolated():
                next(step)
                episode.trainer.begin_step(1.0)
            while affordable := self._affordable_batch():
                self._train(*affordable)
                yield None
            before = self._tick()
            with self._changing(), episode.isolated():
                next(step, None)
                self._note_best()
            self.progress.validation_seconds = self._tick() - before
            yield step_record(controller.steps[-1], controller.states[-1])

    def finish(self, checks_best: bool = True) -> None:
        """Stop adding modules to the model, and leave it whole, with its best weights if kept.

        If a sample of the validation data chose those, and `checks_best`, they yield to the last
        weights unless they also beat them on all of that data.
        """
        self._is_consistent, progress, last = False, self.progress, len(self.controller.steps) - 1
        self.episode.model.stop_growing()
        checks_best &= self.episode.setup.task.samples_validation
        if self._best and self.controller.steps and not self._current_is_best:
            if checks_best and self.controller.decision is None:
                score, weights = self.full_score(last), self._snapshot()
                self._load(self._best)
                if self._beats_best(score, self.full_score):
                    self._load(weights)
                    progress.best_step = last
            else:
                self._load(self._best)
        if checks_best:
            self.full_score(progress.best_step)
        self._best = None
        self.episode.model.make_whole()

    @contextmanager
    def compactly(self) -> Iterator[None]:
        """Run the finished model without its dormant parts, inside a `with` block."""
        self.episode.model.run_at(self.state_after(self.progress.best_step).rung)
        try:
            yield
        finally:
            self.episode.model.run_at(0)

    @property
    def _current_is_best(self) -> bool:
        """Tell whether the model's current weights are the best-validating ones so far."""
        is_last = self.progress.best_step == len(self.controller.steps) - 1
        return is_last and self.controller.decision is None

    def state_after(self, step: int | None) -> StepMetrics:
        """Return what was measured after a step or, for None, before training."""
        return self.controller.states[0 if step is None else step + 1].signals.metrics

    def score_after(self, step: int | None) -> Metrics:
        """Return the validation score after a step or, for None, before training."""
        metrics = self.state_after(step)
        return Metrics(metrics.val_loss, metrics.val_quality, metrics.val_metric)

    def full_score(self, step: int | None) -> Metrics:
        """Return the score on all the validation data after a step or, for None, before training.

        Where steps score a sample, the model must have that step's weights on the first call.
        """
        episode, scores = self.episode, self.progress.full_scores
        if not episode.setup.task.samples_validation:
            return self.score_after(step)
        if step not in scores:
            states = list(episode.isolated.random_states)  # a loader draws from them
            scores[step] = asdict(episode.score(episode.setup.task.scoring("validation")))
            episode.isolated.random_states[:] = states
        return Metrics(**scores[step])

    @property
    def best_signed_score(self) -> float:
        """Return a finished run's validation score, signed so that higher is better."""
        return self._signed_score(self.full_score(self.progress.best_step))

    def state_dict(self) -> dict[str, Any]:
        """Return everything needed to resume the run, as tensors and plain values."""
        trainer = self.episode.trainer
        return {
            "progress": asdict(self.progress),
            "is_training": self.controller.decision is not None,
            "weights": self._weights(),
            "best": None if self._current_is_best else self._best,
            "controller": save_controller(self.controller),
            "optimizers": {} if self.done else trainer.optimizers.state_dict(),
            "optimizer": self._optimizer,
            "scaler": trainer.scaler.state_dict(),
            "random": self.episode.isolated.random_states,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Resume the training run from a checkpoint that was saved with the same settings."""
        episode, trainer = self.episode, self.episode.trainer
        if state["optimizer"] != self._optimizer:
            raise ConfigError(
                f"The checkpoint is of a run with another optimizer, {state['optimizer']}. "
                "Make them the same, or choose another folder."
            )
        load_controller(self.controller, state["controller"])
        self.host.train(state["is_training"])  # some layers hold their weights by their mode
        bare_host(self.host).load_state_dict(state["weights"]["host"])
        trainer.loss_parts.load_state_dict(state["weights"]["loss"])
        trainer.optimizers.load_state_dict(state["optimizers"])
        trainer.scaler.load_state_dict(state["scaler"])
        episode.isolated.random_states[:] = state["random"]
        episode.rollback = Rollback(trainer, episode.state.signals.initial_loss)
        self._best = state["best"] or (self._snapshot() if self.plan.restore_best else None)
        self.progress, self._batches = Progress(**state["progress"]), None
        self._started = time.perf_counter() - self.progress.seconds

    @contextmanager
    def _changing(self) -> Iterator[None]:
        """Mark the run as unsafe to checkpoint during a block, and afterwards if it raises."""
        self._is_consistent = False
        yield
        self._is_consistent = True

    def _affordable_batch(self) -> tuple[Batch, float] | None:
        """Return the next batch and its cost, or None if this step's budget cannot cover it."""
        length, trial = self.plan.length, self.plan.trial
        end = (len(self.controller.steps) + 1) / length.steps
        has_trained = bool(self.controller.seed_trainer.losses)
        if has_trained and self._share_of_time(self._tick()) >= end:
            return None
        whole = length.batches or math.inf
        if (left := trial + end * (whole - trial) - self.progress.paid) <= ROUNDING:
            return None
        batch = self._drawn = self._drawn or next(self._open_batches())
        if (price := self._price_of(batch)) <= left + ROUNDING:
            return batch, price
        costs = self.controller.costs
        fewer = round(costs.examples_in(*batch) * left / price)
        is_worth_it = self.controller.is_in_last_step and left > MOST_UNSPENT * whole
        if not is_worth_it or fewer < 2:  # a batch of one would fail in a batch norm
            return None
        return with_batch_size(batch, fewer, costs.batch_axis), left

    def _open_batches(self) -> TrainingBatches:
        if self._batches is None:
            self._batches = self.plan.setup.task.batches(self.plan.spec.rng_seeds.batches)
            self._batches.seek(self.progress.position)
        return self._batches

    def _train(self, batch: Batch, price: float) -> None:
        episode, progress = self.episode, self.progress
        factor = self._lr_factor(self._share(progress.paid + price / 2))
        episode.trainer.optimizers.set_rates(factor)
        self.controller.seed_trainer.set_rates(factor)
        with self._changing():
            episode.train(batch)
        self.controller.budget.charge(self.controller.costs.examples_in(*batch))
        progress.paid += price
        progress.position, self._drawn = self._open_batches().position, None
        self._tick()

    def _lr_factor(self, share: float) -> float:
        with users_code(f"The schedule fails at a share of {share:.3g}"):
            factor = float(self.plan.schedule(share))
        if not 0 <= factor < math.inf:
            raise ConfigError(
                f"The schedule must give a factor of 0 or more; at {share:.3g} it gave {factor}."
            )
        return factor

    def _price_of(self, batch: Batch) -> float:
        """Return a batch's training cost, in units of one normal batch of the original model."""
        budget, usual = self.controller.budget, self.plan.length.batch_size
        size = self.controller.costs.examples_in(*batch) / usual if usual else 1.0
        return size * budget.cost / budget.allowance if budget.binds else size

    def _share(self, paid: float) -> float:
        batches, trial = self.plan.length.batches, self.plan.trial
        of_batches = (paid - trial) / (batches - trial) if batches else 0.0
        return min(max(of_batches, self._share_of_time(self.progress.seconds)), 1.0)

    def _share_of_time(self, seconds: float) -> float:
        """Return the fraction of the allowed training time that has passed at `seconds`."""
        if (allowed := self.plan.length.seconds) is None:
            return 0.0
        first = self.progress.setup_seconds
        last = allowed - self.plan.closing_seconds - self.progress.validation_seconds
        return (seconds - first) / (last - first) if last > first else 1.0

    def _tick(self) -> float:
        if self.plan.length.seconds:  # a GPU may be far behind the loop
            self.episode.isolated.wait()
        self.progress.seconds = time.perf_counter() - self._started
        return self.progress.seconds

    def _note_best(self) -> None:
        """Snapshot the current weights if their validation score is at least the best so far."""
        step, keeps_best = len(self.controller.steps) - 1, self.plan.restore_best
        if not keeps_best or self._beats_best(self.score_after(step), self.score_after):
            self.progress.best_step, self._best = step, None
            if keeps_best and not self.controller.done:
                self._best = self._snapshot()

    def _beats_best(self, score: Metrics, score_of: Callable[[int | None], Metrics]) -> bool:
        """Tell whether a score is at least that which `score_of` gives for the best step so far.

        The first weights also yield to a lower loss: an untrained model's score is mere luck.
        """
        best = score_of(step := self.progress.best_step)
        has_lower_loss = step is None and score.loss <= best.loss
        return has_lower_loss or self._signed_score(score) >= self._signed_score(best)

    def _signed_score(self, score: Metrics) -> float:
        signed = score.quality
        if (metric := self.plan.setup.task.objective.metric) and score.metric is not None:
            signed = score.metric if metric.higher_is_better else -score.metric
        return -math.inf if math.isnan(signed) else signed

    def _weights(self) -> dict[str, dict[str, Any]]:
        parts = {"host": bare_host(self.host), "loss": self.episode.trainer.loss_parts}
        return {name: part.state_dict() for name, part in parts.items()}

    def _load(self, weights: Mapping[str, dict[str, Any]]) -> None:
        self.host.eval()  # as it was when they were copied
        load_state_dict(self.host, weights["host"])
        self.episode.trainer.loss_parts.load_state_dict(weights["loss"])

    def _snapshot(self) -> dict[str, dict[str, Any]]:
        """Return a copy of the weights, sharing rather than cloning a large frozen backbone.

        Other frozen weights are copied, since a model may update them itself, as a codebook does.
        """
        fixed = [each for each in self._trained.parameters() if not each.requires_grad]
        is_large = sum(each.nbytes for each in fixed) > MOST_FROZEN_BYTES
        frozen = {each.data_ptr() for each in fixed if is_large}

        def is_shared(tensor: Tensor) -> bool:
            return not tensor.is_sparse and tensor.data_ptr() in frozen

        weights = self._weights()
        values = (each for part in weights.values() for each in part.values())
        tensors = [each for each in values if isinstance(each, Tensor)]
        changing = [each for each in tensors if not is_shared(each)]
        copies = {id(each): each for each in tensors}
        copies.update(zip(map(id, changing), snapshot(changing), strict=True))
        return {name: deepcopy(dict(part), copies) for name, part in weights.items()}
