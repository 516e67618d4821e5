"""Picks the learning rate, and how many validations a time limit allows, before training starts."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor, nn

from esper.kasmina.calls import call, evaluating
from esper.kasmina.saving.grown import bare_host
from esper.leyline.plain_values import PLAIN
from esper.seeding import seeded
from esper.tasks.default_optimizer import DefaultOptimizer
from esper.tasks.task import Batch, Task, TrainingBatches
from esper.tolaria.isolation import Isolation
from esper.tolaria.length import VALIDATING, Length
from esper.tolaria.precision import amp_dtype, autocast
from esper.tolaria.rate_trial import choose_optimizer
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec
from esper.tolaria.trainer import training_mode

TIMED_BATCHES = 3  # the quickest counts, since the first one warms up
BESIDES_GRADIENTS = 1.5  # a whole batch's time, over that of its forward and backward passes


@dataclass(frozen=True)
class Opening:
    """Records the learning rate and run length chosen before training, for reuse on resuming.

    Attributes:
        optimizer: The default optimizer with the trial's learning rate, if there was a trial.
        trial: What that trial cost, in batches.
        trial_seconds: How long it took.
        start: The position in the training data at which the run begins.
        closing_seconds: The time that a budget in minutes keeps for the final scores.
    """

    length: Length
    optimizer: DefaultOptimizer | None
    trial: float
    trial_seconds: float
    start: tuple[int, ...]
    closing_seconds: float

    def state(self) -> dict[str, Any]:
        """Return the chosen optimizer and run length as plain values, for a checkpoint."""
        return {"opening": PLAIN.unstructure(self)}

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        """Load the optimizer and run length that were chosen before training from a checkpoint."""
        return PLAIN.structure(state["opening"], cls)


def opening_of(
    setup: EpisodeSetup,
    spec: EpisodeSpec,
    length: Length,
    batches: TrainingBatches,
    elapsed: float,
    chooses_optimizer: bool,
) -> Opening:
    """Return the learning rate and number of steps to train with, found by short trial runs.

    `elapsed` seconds of that budget are gone already. The model is left as it was.
    """
    task, rng_seeds = setup.task, spec.rng_seeds
    optimizer, trial, closing, budget = None, 0.0, 0.0, length.batches
    with seeded(rng_seeds.weights):
        host = task.build_host().to(task.device)
    # The trial has no gradient scaler, which float16 would need.
    dtype = amp_dtype(setup.settings.amp, task.device)
    dtype = None if dtype is torch.float16 else dtype

    def loss_of(batch: Batch) -> Tensor:
        with autocast(task.device, dtype):
            return task.objective.loss(call(host, batch[0]), batch[1])

    with Isolation(task.device, rng_seeds.dropout, setup.settings.deterministic)():
        if length.seconds:
            with evaluating(host), evaluating(task.loss_parts):
                batch, validation, closing = _timings(task, host, loss_of, batches)
            length = length.with_validations_of(validation)
            paid_for = (1 - VALIDATING) * (length.seconds or 0) - elapsed - closing
            budget = min(max(paid_for / batch, 1), budget or float("inf"))
        started = time.perf_counter()
        if chooses_optimizer:
            assert budget
            with evaluating(host):  # which gives the host its mode back afterwards
                optimizer, trial = choose_optimizer(
                    bare_host(host), loss_of, batches, budget, training_mode(host)
                )
            task.loss_parts.zero_grad()
    seconds = time.perf_counter() - started
    return Opening(length, optimizer, trial, seconds, batches.position, closing)


def _timings(
    task: Task, host: nn.Module, loss_of: Callable[[Batch], Tensor], batches: TrainingBatches
) -> tuple[float, float, float]:
    """Measure the seconds that a training batch, a validation and the final scoring each take."""

    def seconds_of(batch: Batch) -> float:
        started = time.perf_counter()
        if (loss := loss_of(batch)).requires_grad:
            loss.backward()
        torch.get_device_module(task.device).synchronize()
        return time.perf_counter() - started

    batch = min(map(seconds_of, islice(batches, TIMED_BATCHES))) * BESIDES_GRADIENTS
    host.zero_grad()
    task.loss_parts.zero_grad()
    started = time.perf_counter()
    with torch.no_grad():
        for each in task.scoring("step"):
            seconds_of(each)
    validation = time.perf_counter() - started
    return batch, validation, validation * task.closing_validations
