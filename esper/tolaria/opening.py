"""Picks a run's starting size, learning rate and number of validations, before it trains."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor

from esper.errors import ConfigError
from esper.kasmina.analysis.survey import probe
from esper.kasmina.calls import call, evaluating, map_tensors
from esper.kasmina.saving.grown import bare_host
from esper.kasmina.subnetwork.ladder import NoLadderError, find_ladder
from esper.kasmina.subnetwork.parts import Climb
from esper.kasmina.subnetwork.resizing import ResizableModel
from esper.leyline.plain_values import PLAIN
from esper.leyline.reports import Rung
from esper.seeding import seeded
from esper.tamiyo.policy import Starter
from esper.tasks.default_optimizer import DefaultOptimizer, muon_matrices, starting_optimizer
from esper.tasks.fusing import Kernels
from esper.tasks.task import Batch, Task, TrainingBatches
from esper.tolaria.isolation import Isolation
from esper.tolaria.length import VALIDATING, Length
from esper.tolaria.precision import amp_dtype, autocast
from esper.tolaria.rate_trial import MUON_LEAST_BUDGET, choose_optimizer
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec
from esper.tolaria.small_start import WholeBudget, announcement, chosen_climb, with_muons_cost
from esper.tolaria.trainer import training_mode

TIMED_BATCHES = 3  # the quickest counts, since the first one warms up
BESIDES_GRADIENTS = 1.5  # a whole batch's time, over that of its forward and backward passes
# A model counts as trained if its loss is this much below that of its own mean output.
TRAINED_GAIN, TARGETS_TO_JUDGE = 0.05, 128


@dataclass(frozen=True)
class Opening:
    """Records the size, learning rate and run length chosen before training, for reuse on resuming.

    Attributes:
        optimizer: The default optimizer with the trial's learning rate, if there was a trial.
        trial: What that trial cost, in batches of the whole model.
        trial_seconds: How long it took, with the choice of a size.
        start: The position in the training data at which the run begins.
        closing_seconds: The time that a budget in minutes keeps for the final scores.
        rungs: The model's ladder down to the starting size, or nothing if it starts whole.
        about_size: A sentence on that choice, if there was one to make.
        step_examples: The training examples of a step, to which its validation is sized. With
            None, no sample is taken.
    """

    length: Length
    optimizer: DefaultOptimizer | None
    trial: float
    trial_seconds: float
    start: tuple[int, ...]
    closing_seconds: float
    rungs: tuple[Rung, ...] = ()
    about_size: str = ""
    step_examples: float | None = None

    def state(self) -> dict[str, Any]:
        """Return the choices as plain values, for a checkpoint."""
        return {"opening": PLAIN.unstructure(self)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Load the choices that were made before training from a checkpoint."""
        return PLAIN.structure(state["opening"], cls)

    def climb_on(self, task: Task) -> Climb | None:
        """Find again the sizes that these choices were made among, to resume a run."""
        if not self.rungs:
            return None
        try:
            with seeded(0):
                host = bare_host(task.build_host().to(task.device))
            ladder = list(islice(find_ladder(host, task.analysis.example), len(self.rungs)))
            if [each.params for each in ladder] != [each.params for each in self.rungs]:
                raise NoLadderError("it has other subnetworks")
        except NoLadderError as error:
            raise ConfigError(
                f"The checkpoint is of a run that started small, and this model cannot: {error}. "
                "Give it newly built, as it was then."
            ) from None
        return Climb(tuple(each.size for each in ladder), self.rungs)


def opening_of(
    setup: EpisodeSetup,
    spec: EpisodeSpec,
    length: Length,
    batches: TrainingBatches,
    elapsed: float,
    chooses_optimizer: bool,
    starter: Starter | None = None,
) -> tuple[Opening, Climb | None]:
    """Return the size, learning rate and number of steps to train with, found by short trials.

    `elapsed` seconds of any time limit are gone already. The model is left as it was.
    """
    whole, task = _Model(setup, spec, setup.task), setup.task
    optimizer, trial, closing, in_time = None, 0.0, 0.0, math.inf
    with Isolation(task.device, spec.rng_seeds.dropout, setup.settings.deterministic)():
        if length.seconds:
            batch, validation, closing = whole.timings(batches)
            length = length.with_validations_of(validation)
            in_time = max(((1 - VALIDATING) * (length.seconds or 0) - elapsed - closing) / batch, 1)
        started, size = time.perf_counter(), length.batch_size or task.batch_size
        flops = setup.costs.reference.training * size
        allowed = WholeBudget(length.batches or math.inf, in_time, size, flops, length.epoch)
        model, climb, about_size = whole, None, ""
        budget = whole_budget = min(allowed.batches, in_time)
        try:
            if starter:
                model, climb = whole.shrunk(allowed, starter)
                budget, about_size = climb.rungs[-1].batches, announcement(climb)
        except NoLadderError as error:
            about_size = announcement(error)
        if chooses_optimizer:
            optimizer, trial = model.choose_optimizer(batches, budget)
        if optimizer and optimizer.muon and climb:
            matrices = muon_matrices(host := bare_host(whole.host))  # with those of dormant blocks
            optimizer = replace(optimizer, muon=tuple(matrices))
            is_usual = whole_budget >= MUON_LEAST_BUDGET and starting_optimizer(host, flops).muon
            climb = with_muons_cost(climb, matrices, flops, bool(is_usual))
    rungs, seconds = climb.rungs if climb else (), time.perf_counter() - started
    trial *= rungs[-1].cost if rungs else 1
    opening = Opening(
        length, optimizer, trial, seconds, batches.position, closing, rungs, about_size
    )
    if length.seconds:  # such a run has fewer steps instead
        return opening, climb
    return replace(opening, step_examples=budget * size / length.steps), climb


def _batch_mean(output: Tensor) -> Tensor:
    return output.mean(0).expand_as(output).contiguous() if output.is_floating_point() else output


class _Model:
    """Runs a task's model for the short trials that come before its training."""

    def __init__(self, setup: EpisodeSetup, spec: EpisodeSpec, task: Task) -> None:
        self._setup, self._spec, self._task = setup, spec, task
        with seeded(spec.rng_seeds.weights):
            self.host = task.build_host().to(task.device)
        self._kernels = Kernels(task, self.host)
        # The trial has no gradient scaler, which float16 would need.
        dtype = amp_dtype(setup.settings.amp, task.device)
        self._autocast = partial(autocast, task.device, None if dtype is torch.float16 else dtype)

    def loss_of(self, batch: Batch) -> Tensor:
        """Return the model's loss on a batch."""
        loss = self._task.objective.loss
        with self._autocast():
            return self._kernels(lambda: loss(call(self.host, batch[0]), batch[1]))

    def shrunk(self, allowed: WholeBudget, starter: Starter) -> tuple["_Model", Climb]:
        """Return a copy at the size that a policy picks, or raise `NoLadderError`."""
        task = self._task
        if self._setup.settings.budget != "compute":
            raise NoLadderError("with budget=batches a smaller one would get no more batches")
        if not task.starts_again:
            raise NoLadderError(
                "a smaller one needs more batches, and the data can be read only once"
            )
        climb = chosen_climb(bare_host(self.host), task.analysis.example, allowed, starter)
        if self._beats_chance():
            raise NoLadderError("it already does better than chance, so it may be trained")
        batch = next(iter(task.scoring("step")))
        small = _Model(self._setup, self._spec, task.copy())
        ResizableModel(bare_host(small.host)).start_at(climb.sizes[-1])
        if math.isnan(small._losses_or_nan(batch)[0]):  # it may read the model's own layers
            raise NoLadderError("the loss fails on a part of it")
        return small, climb

    def _beats_chance(self) -> bool:
        """Tell whether the model's validation loss is clearly below that of its own mean output."""
        own, blind, targets = 0.0, 0.0, 0
        for batch in self._task.scoring("step"):
            losses = self._losses_or_nan(batch)
            own, blind = own + losses[0] * len(batch[1]), blind + losses[1] * len(batch[1])
            if (targets := targets + batch[1].numel()) >= TARGETS_TO_JUDGE:
                break
        return blind - own > TRAINED_GAIN * abs(blind)

    def _losses_or_nan(self, batch: Batch) -> list[float]:
        """Return a batch's loss in evaluation mode, and then the loss of its mean output.

        Each is NaN if the user's code fails on it.
        """
        parts, loss, losses = self._task.loss_parts, self._task.objective.loss, [math.nan] * 2
        with suppress(Exception), evaluating(parts), torch.no_grad(), seeded(0), self._autocast():
            output = probe(self.host, batch[0])
            losses[0] = float(loss(output, batch[1]))
            losses[1] = float(loss(map_tensors(_batch_mean, output), batch[1]))
        return losses

    def choose_optimizer(
        self, batches: TrainingBatches, budget: float
    ) -> tuple[DefaultOptimizer, float]:
        """Return the default optimizer for `budget` batches, and its trial's cost in batches."""
        with evaluating(self.host):  # which gives the host its mode back afterwards
            chosen = choose_optimizer(
                bare_host(self.host), self.loss_of, batches, budget, training_mode(self.host)
            )
        self._task.loss_parts.zero_grad()
        return chosen

    def timings(self, batches: TrainingBatches) -> tuple[float, float, float]:
        """Measure the seconds that a batch, a validation and the final scoring each take."""
        task = self._task

        def seconds_of(batch: Batch) -> float:
            started = time.perf_counter()
            if (loss := self.loss_of(batch)).requires_grad:
                loss.backward()
            torch.get_device_module(task.device).synchronize()
            return time.perf_counter() - started

        with evaluating(self.host), evaluating(task.loss_parts):
            batch = min(map(seconds_of, islice(batches, TIMED_BATCHES))) * BESIDES_GRADIENTS
            self.host.zero_grad()
            task.loss_parts.zero_grad()
            started = time.perf_counter()
            with torch.no_grad():
                for each in task.scoring("step"):
                    seconds_of(each)
        validation = time.perf_counter() - started
        return batch, validation, validation * task.closing_validations
