"""Carries out a `grow` call: picks a size and a learning rate, then trains and compares."""

import math
import signal
import sys
import time
import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import Tensor

from esper.api.growth_result import GrowthResult, growth_result
from esper.config import GrowConfig
from esper.errors import ConfigError, EsperError
from esper.evaluation.twins import against_twins
from esper.files import WriteError, cache_folder, fresh_folder_name
from esper.kasmina.calls import map_tensors
from esper.kasmina.saving.grown import as_grown
from esper.kasmina.saving.loading import save_grown
from esper.kasmina.seeds.registry import blueprints_for
from esper.leyline.traces import StepRecord
from esper.machine import keeping_freed_memory
from esper.nissa.callbacks import Callbacks
from esper.nissa.growth import described, say_outcome, say_slots, watching_growth, watching_progress
from esper.nissa.timeline import timeline_from
from esper.seeding import RngSeeds, seeded
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.policy import PolicyFactory, Starter, starter_of
from esper.tasks.default_optimizer import DefaultOptimizer
from esper.tasks.fusing import choose_kernels, with_kernels
from esper.tasks.loader_batches import OutOfBatchesError
from esper.tasks.loaders import LoaderTask, usual_rate
from esper.tasks.metric import function_name
from esper.tasks.optimizers import NewOptimizer
from esper.tasks.task import Task, TrainingBatches
from esper.tolaria.checkpoints import Checkpoints, deferring_signals, read_call
from esper.tolaria.length import Length
from esper.tolaria.opening import Opening, opening_of
from esper.tolaria.settings import EpisodeSettings
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec
from esper.tolaria.training_run import RunPlan, Schedule, TrainingRun

GROWN, OPENING, WHOLE_OPENING, RESCUED_FILE = "grown", "opening", "twin_opening", "best.pt"


@dataclass(frozen=True)
class Training:
    """Passes a `grow` call's length, learning rate schedule and optimizers to the job that runs it.

    Attributes:
        started: When the call began, by `time.perf_counter`.
        optimizer: The user's own, or None for the default, whose learning rate a trial chooses.
    """

    started: float
    length: Length
    schedule: Schedule
    optimizer: NewOptimizer | None
    seed_optimizer: NewOptimizer | None


class GrowthJob:
    """Trains the models of one `grow` call in turn, printing progress and saving checkpoints."""

    def __init__(
        self,
        task: Task,
        policy: tuple[PolicyFactory, EpisodeSettings],
        config: GrowConfig,
        training: Training,
        console: Console,
    ) -> None:
        self._config, self._training, self._console = config, training, console
        task = _with_chosen_kernels(task, config, console)
        # Pricing a blueprint takes a trial run in each slot, which is wasted if none can grow.
        blueprints = {} if policy[0] is NeverTamiyo else blueprints_for(task.sites)
        self._setup = EpisodeSetup(task, blueprints, policy[1])
        self._spec = EpisodeSpec(RngSeeds.for_growing(config.seed), policy[0])
        self._initial_task = task.copy() if config.compare else task
        self._checkpoints: Checkpoints | None = None
        self._unsaved: dict[str, dict[str, Any]] = {}  # states kept in memory, without a folder
        self._runs: dict[str, TrainingRun] = {}  # the grown model's, and the one under way
        self._signals: list[int] = []

    @contextmanager
    def checkpointing(
        self,
        folder: Path | None,
        call: dict[str, Any],
        how_to_go_on: Callable[[Path], str],
        needs_disk: bool,
    ) -> Iterator[None]:
        """Keep checkpoints in `folder`, and save the training if Ctrl-C or SIGTERM ends it.

        `call` describes the settings that a later call must share. Without a folder, one is made
        only on such a signal. A job that `needs_disk` for its result stops when a write fails.
        """
        call = call | self._description()

        if folder:
            self._checkpoints = Checkpoints(folder, call, None if needs_disk else _warn_only)
        with deferring_signals() as self._signals, keeping_freed_memory():
            try:
                yield
                self._stop_if_signalled()
            except BaseException as error:  # the signal may have ended a loader's workers too
                if isinstance(error, WriteError) and folder and read_call(folder):
                    raise EsperError(f"{error} Then {how_to_go_on(folder)}") from None
                spare = cache_folder() / "interrupted" / fresh_folder_name()
                ran_out = isinstance(error, OutOfBatchesError) and GROWN in self._runs
                if ran_out and (best := self._save_best(folder or spare)):
                    raise ConfigError(f"{error} The best model so far is {best}.") from None
                if not (self._signals or isinstance(error, KeyboardInterrupt)):
                    raise
                if self._runs:
                    self._rescue(Checkpoints(folder or spare, call, _warn_only), how_to_go_on)
                if signal.SIGTERM in self._signals:
                    raise SystemExit(128 + signal.SIGTERM) from None
                raise KeyboardInterrupt from None

    def grow(self, log_dir: Path | None, callbacks: Callbacks) -> GrowthResult:
        """Train the model while a policy adds modules, and return it with its training history."""
        task, console = self._setup.task, self._console
        console.print(f"Training for {self._training.length}.")
        if task.summary:
            console.print(task.summary)
        plan, batches = self._plan(OPENING, task, self._starter())
        if self._config.add_modules:
            say_slots(task.sites, console)
        run = TrainingRun(plan, self._training.started, batches)
        if not math.isfinite(run.score_after(None).loss):
            raise ConfigError(
                "The loss is not finite even before training. Look for NaN in the data."
            )
        run.full_score(None)  # while the model has its first weights
        if self._resume(GROWN, run):
            console.print(f"Going on from the checkpoint, after step {len(run.history)}.")
        self.before = run.full_score(None)
        if isinstance(task, LoaderTask) and run.episode.setup.task.samples_validation:
            console.print("Each step scores a sample of val_loader.")

        measure, metric = task.objective.measure, task.objective.metric_name
        watching = watching_growth(
            plan.length.steps, run.history, measure, metric, console, log_dir
        )
        with watching as show:
            for record in self._train(GROWN, run):
                show(record)
                callbacks(record)
                if callbacks.stop_reason:
                    stop = f"after step {record.step + 1}: {callbacks.stop_reason}"
                    console.print(f"A callback stopped it {stop}")
                    break
        if all(step.rolled_back for step in run.controller.steps):
            raise ConfigError("Training diverged in every step. Lower the learning rate.")
        self._finish(GROWN, run)
        return self._result_of(run)

    def with_verdict(self, result: GrowthResult) -> GrowthResult:
        """Train baselines without growth, and return the result with their comparison added."""
        first, config = self._runs[GROWN], self._config
        others = [RngSeeds.for_growing(config.seed + n) for n in range(1, int(config.compare) + 2)]
        self._console.print()
        comparison, twin = against_twins(
            first, self._whole_plan(first), int(config.compare), others, self._train_another
        )
        self._console.print(str(comparison))
        objective = self._setup.task.objective
        states = first.controller.states, twin.controller.states if twin else ()
        timeline = timeline_from(*states, objective.measure, objective.metric_name)
        return replace(result, comparison=comparison, _timeline=timeline)

    def _starter(self) -> Starter | None:
        """Return the policy's way to choose a starting size, if it has one and may use it."""
        if not self._config.start_small:
            return None
        with seeded(0):  # building a user's policy may draw random numbers
            return starter_of(self._spec.policy(self._spec.rng_seeds.policy))

    def _whole_plan(self, grown: TrainingRun) -> RunPlan:
        """Return the settings for the whole model, which has a learning rate of its own."""
        if not grown.plan.setup.climb:
            return grown.plan
        plan, _ = self._plan(WHOLE_OPENING, self._initial_task, None)
        return replace(plan, step_examples=grown.plan.step_examples)  # for the same sample

    def _plan(
        self, name: str, task: Task, starter: Starter | None
    ) -> tuple[RunPlan, TrainingBatches | None]:
        """Choose a size and a learning rate, and return the run's settings and any open batches."""
        training, setup, batches = self._training, self._setup.on(task), None
        if saved := self._checkpoints and self._checkpoints.read(name):
            opening = Opening.from_state(saved)
            for each in (task, self._initial_task) if saved["weights"] else ():
                _models_of(each).load_state_dict(saved["weights"])
            climb = opening.climb_on(task)
        else:
            batches = task.batches(self._spec.rng_seeds.batches)
            elapsed = time.perf_counter() - training.started if name == OPENING else 0.0
            opening, climb = opening_of(
                setup,
                self._spec,
                training.length,
                batches,
                elapsed,
                not training.optimizer,
                starter,
            )
            # The twins start from these weights, and the caller's next model may have others.
            is_needed = self._initial_task is not task
            weights = _models_of(self._initial_task).state_dict() if is_needed else None
            self._save(name, opening.state() | {"weights": weights})
        if opening.about_size:
            self._console.print(opening.about_size)
        if opening.optimizer and name == OPENING:
            share = opening.trial / (opening.length.batches or math.inf)
            cost = f", which took {share:.0%} of the budget" if share >= 0.005 else ""
            tried = f", by a short trial{cost}" if opening.trial else ""
            self._console.print(f"The model gets {opening.optimizer}{tried}.")
        optimizer = training.optimizer or opening.optimizer
        assert optimizer
        plan = RunPlan(
            setup.on(
                task, settings=replace(setup.settings, length=opening.length.steps), climb=climb
            ),
            self._spec,
            opening.length,
            optimizer,
            training.seed_optimizer or DefaultOptimizer(usual_rate(task.topology)),
            training.schedule,
            self._config.restore_best,
            opening.start,
            opening.trial,
            opening.trial_seconds,
            opening.closing_seconds,
            opening.step_examples,
        )
        return plan, batches

    def _train_another(self, name: str, about: str, plan: RunPlan) -> TrainingRun:
        """Train one more model for the comparison, stopping early where the main run did."""
        first, started = self._runs[GROWN], time.perf_counter()
        self._console.print(f"Training {about}.")
        run = TrainingRun(plan.on(self._initial_task.copy()), started)
        self._resume(name, run)
        last = math.inf if first.done else len(first.controller.steps)
        for record in self._train(name, run) if len(run.controller.steps) < last else ():
            if record.step + 1 == last:
                break
        self._finish(name, run)
        del self._runs[name]
        return run

    def _resume(self, name: str, run: TrainingRun) -> bool:
        if saved := self._checkpoints and self._checkpoints.read(name):
            run.load_state_dict(saved)
        self._runs[name] = run
        return bool(saved)

    def _train(self, name: str, run: TrainingRun) -> Iterator[StepRecord]:
        """Train one model, checkpointing when due, and yield a summary after each validation."""
        checkpoints = self._checkpoints
        with watching_progress(self._console, run.share) as show_share:
            for record in run:
                show_share(run.share)
                if checkpoints and checkpoints.is_due(bool(record)) and run.can_be_saved:
                    checkpoints.write(name, run.state_dict())
                if record:
                    yield record
                self._stop_if_signalled()

    def _finish(self, name: str, run: TrainingRun) -> None:
        if self._checkpoints or self._config.compare:
            self._save(name, run.state_dict())
        run.finish()

    def _save(self, name: str, state: dict[str, Any]) -> None:
        if self._checkpoints:
            self._checkpoints.write(name, state)
        else:
            self._unsaved[name] = map_tensors(Tensor.cpu, state)

    def _stop_if_signalled(self) -> None:
        if self._signals:
            raise KeyboardInterrupt

    def _rescue(self, checkpoints: Checkpoints, how_to_go_on: Callable[[Path], str]) -> None:
        """Save checkpoints and the best model after an interruption, and print how to resume."""
        states = {name: run.state_dict() for name, run in self._runs.items() if run.can_be_saved}
        for name, state in (self._unsaved | states).items():
            checkpoints.write(name, state)
        if best := self._save_best(checkpoints.folder):
            print(f"Interrupted. The best model so far is {best}.", file=sys.stderr)
            print(f"To finish it, {how_to_go_on(checkpoints.folder)}", file=sys.stderr)

    def _save_best(self, folder: Path) -> Path | None:
        """Stop training, save the best weights, and return their path, or None if saving fails."""
        self._runs[GROWN].finish(checks_best=False)
        with suppress(EsperError, OSError):
            folder.mkdir(parents=True, exist_ok=True)
            save_grown(as_grown(self._runs[GROWN].host), folder / RESCUED_FILE)
            return folder / RESCUED_FILE
        return None

    def _result_of(self, run: TrainingRun) -> GrowthResult:
        task, objective = self._setup.task, self._setup.task.objective
        is_tested = not isinstance(task, LoaderTask) or task.has_users_test
        self.after = run.full_score(run.progress.best_step)
        with run.compactly():
            test = run.episode.score(task.scoring("test")) if is_tested else None
        grown = run.controller, run.host, task.example_inputs
        result = growth_result(*grown, objective.measure, metric=objective.metric_name)
        scores, best_step = (self.before, self.after, test), run.progress.best_step
        in_words = partial(described, objective.measure, objective.metric_name)
        say_outcome(scores, run.controller.states, best_step, in_words, self._console)
        return replace(result, best_step=best_step, test=test, loss=objective.own_loss)

    def _description(self) -> dict[str, Any]:
        """Return fingerprints of the model, data and loss, to check that a checkpoint matches."""
        task, training = self._setup.task, self._training
        with seeded(0):
            shapes = [tuple(each.shape) for each in task.build_host().parameters()]
        return {
            "length": asdict(training.length),
            "model": f"{zlib.crc32(repr(shapes).encode()):x}",
            "data": task.fingerprint_of_targets(),
            "loss": function_name(task.objective.own_loss),
            "metric": task.objective.metric_name,
            "optimizer": "the caller's" if training.optimizer else "the default",
            "schedule of rates": [round(float(training.schedule(n / 8)), 6) for n in range(1, 8)],
        }


def _with_chosen_kernels(task: Task, config: GrowConfig, console: Console) -> Task:
    """Return the task set to run on the fused kernels, if the settings and the model allow it."""
    if task.device.type != "cpu" or config.precision != "32":
        if config.kernels == "fused":
            raise ConfigError("kernels=fused is for a CPU, with precision=32.")
        return task
    fused, note = choose_kernels(task, config.kernels, "kernels")
    if note:
        console.print(note)
    return with_kernels(task, fused)


def _models_of(task: Task) -> torch.nn.Module:
    return torch.nn.ModuleList([task.build_host(), task.loss_parts])


def _warn_only(error: EsperError) -> None:
    warnings.warn(f"A checkpoint is lost, and the training goes on. {error}", stacklevel=1)
