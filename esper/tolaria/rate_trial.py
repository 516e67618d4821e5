"""Chooses the default optimizer's learning rate by what the loss does in a short trial.

The trial trains the model for a few batches at each rate that it tries, and scores it on other
batches of the training data. It starts from a rate that suits the model's size, lowers that while
it does damage, and otherwise raises it while that clearly helps. It never takes a lower rate just
for scoring better: over a few batches low rates nearly always do, once a model has been trained.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import islice
from statistics import fmean

import torch
from torch import Tensor, nn

from esper.errors import ConfigError, users_code
from esper.kasmina.analysis.flops import count_batch
from esper.kasmina.calls import evaluating
from esper.kasmina.snapshots import restoring
from esper.seeding import seeded
from esper.tasks.default_optimizer import (
    ATTENTION_HIGHEST_RATE,
    DefaultOptimizer,
    has_attention,
    head_of,
    starting_optimizer,
)
from esper.tasks.optimizers import Parameters
from esper.tasks.task import Batch
from esper.tolaria.optimizers import clear_gradients, scale_rate

WARM_UP, DECAY = 0.05, 0.6  # shares of the budget
FORWARD_COST = 1 / 3  # of a training batch
LONG_SHARE, SHORT_SHARE, SHORT_ALLOWANCE = 0.08, 0.2, 20  # limits on the trial's cost
MOST_STEPS, MOST_PROBES = 50, 4  # batches to train on at each rate, and to score on
MUON_LEAST_BUDGET = 200  # batches; Muon is untried on shorter runs
RATE_STEP = 3.0
HEAD_RATE = 3e-3
CLEAR_GAIN = 0.02  # of the first loss
# Above this rate, what gains in a few batches loses in a whole run, unless the targets are far off.
HIGHEST_RAISED = 3e-3
FAR_LOSS = 20.0  # more than a classifier's guess costs


def default_schedule(share: float) -> float:
    """Return the warm-up-then-decay learning rate multiplier at fraction `share` of training.

    It rises linearly from 0, holds at 1, and falls linearly to 0.
    """
    return max(0.0, min(share / WARM_UP, 1.0, (1 - share) / DECAY))


def choose_optimizer(
    model: nn.Module,
    loss_of: Callable[[Batch], Tensor],
    batches: Iterator[Batch],
    budget: float,
    train_mode: Callable[[], object],
) -> tuple[DefaultOptimizer, float]:
    """Choose an optimizer and learning rate by a short trial that leaves the model unchanged.

    Args:
        model: The model that `loss_of` runs.
        loss_of: Returns the model's loss on a batch.
        batches: Training batches, without end.
        budget: The length of the run, in batches.
        train_mode: Puts the model in training mode.

    Returns:
        The choice, and what the trial cost in training batches: at most a fifth of the budget,
        and at most 8% of a long one.
    """
    trial = _Trial(model, loss_of, batches, budget)
    if not trial.parameters or not trial.can_run(after=trial.probe_count * FORWARD_COST):
        return replace(starting_optimizer(model, 0), new_lr=HEAD_RATE), 0.0
    choice = starting_optimizer(model, trial.batch_flops() if budget >= MUON_LEAST_BUDGET else 0)
    choice = replace(choice, new_lr=HEAD_RATE)
    train_mode()
    if math.isfinite(trial.first_loss):  # or no rate is to blame
        losses = trial.run(choice)
        if trial.is_damage(losses):
            choice = _lowered(trial, choice)
        else:
            choice = _raised(trial, *_with_faster_head(trial, choice, losses))
    return choice, trial.cost


class _Trial:
    """Finds a good learning rate by briefly training a model at each candidate, within a budget."""

    def __init__(
        self,
        model: nn.Module,
        loss_of: Callable[[Batch], Tensor],
        batches: Iterator[Batch],
        budget: float,
    ) -> None:
        self.model, self._loss_of, self._batches, self._budget = model, loss_of, batches, budget
        self.parameters = Parameters({n: p for n, p in model.named_parameters() if p.requires_grad})
        self._allowance = min(SHORT_SHARE * budget, max(SHORT_ALLOWANCE, LONG_SHARE * budget))
        self._steps = max(1, int(min(self._allowance / 5, MOST_STEPS)))
        self.probe_count = min(math.ceil(self._steps / 2), MOST_PROBES)
        self.cost = 0.0

    def can_run(self, after: float = 0.0) -> bool:
        """Tell whether the trial's budget covers trying and scoring one more learning rate."""
        run = self._steps + (self.probe_count + 1) * FORWARD_COST
        return self.cost + after + run <= self._allowance

    def run(self, choice: DefaultOptimizer) -> list[float]:
        """Train briefly with an optimizer, return the held-out losses, and undo the training."""
        self.cost += self._steps
        with restoring(self.model, self.parameters), seeded(0):
            optimizer = choice(self.parameters)
            for step, batch in enumerate(islice(self._batches, self._steps)):
                scale_rate(optimizer, default_schedule((step + 0.5) / self._steps))
                clear_gradients(optimizer)
                if (loss := self._loss_of(batch)).requires_grad:
                    loss.backward()
                optimizer.step()
            return self._losses(self._probes)

    def is_damage(self, losses: list[float]) -> bool:
        """Tell whether a tried learning rate raised the loss too far for training to recover."""
        rise, share = fmean(losses) - self.first_loss, min(max(self._budget / 1000, 0.05), 0.5)
        if not math.isfinite(rise):
            return True
        return rise > share * abs(self.first_loss) and rise > share * self._mismatched_loss

    def batch_flops(self) -> float:
        """Return a training batch's FLOPs, or 0 if they can only be estimated by timing."""
        self.cost += FORWARD_COST
        with restoring(self.model, self.parameters), evaluating(self.model), seeded(0):
            count = count_batch(self.model, self._probes[0][0])
        return 0.0 if count.is_timed else count.forward + count.backward

    @cached_property
    def first_loss(self) -> float:
        """Return the mean loss on the trial's held-out batches before any training."""
        with restoring(self.model, self.parameters):
            return fmean(self._losses(self._probes))

    @cached_property
    def _mismatched_loss(self) -> float:
        """Return the loss on deliberately mismatched targets, as a reference for a bad loss."""
        inputs, targets = self._probes[0]
        # A target may fit only its own example.
        with (
            suppress(ConfigError),
            users_code("The loss fails"),
            restoring(self.model, self.parameters),
        ):
            return abs(self._losses([(inputs, targets.roll(1, 0))])[0])
        return 0.0

    @cached_property
    def _probes(self) -> list[Batch]:
        return list(islice(self._batches, self.probe_count))

    def _losses(self, probes: list[Batch]) -> list[float]:
        """Return each batch's loss in training mode, since batch norm's running statistics lag."""
        self.cost += len(probes) * FORWARD_COST
        with torch.no_grad(), seeded(0):
            losses = [float(self._loss_of(each)) for each in probes]
        return [each if math.isfinite(each) else math.inf for each in losses]


def _lowered(trial: _Trial, choice: DefaultOptimizer) -> DefaultOptimizer:
    """Return optimizer settings with the learning rate cut until a test run does no harm."""
    while True:
        choice = replace(choice, lr=choice.lr / RATE_STEP)
        if not trial.can_run() or not trial.is_damage(trial.run(choice)):
            return choice


def _with_faster_head(
    trial: _Trial, choice: DefaultOptimizer, losses: list[float]
) -> tuple[DefaultOptimizer, list[float]]:
    """Return optimizer settings and losses, with a higher last-layer learning rate if it helps."""
    faster = replace(choice, head=head_of(trial.model))
    if faster.head and choice.lr * RATE_STEP < HEAD_RATE and trial.can_run():
        tried = trial.run(faster)
        if fmean(tried) < fmean(losses):
            return faster, tried
    return choice, losses


def _raised(trial: _Trial, choice: DefaultOptimizer, losses: list[float]) -> DefaultOptimizer:
    """Return the optimizer with its learning rate raised for as long as that clearly cuts loss."""
    first = trial.first_loss
    highest = ATTENTION_HIGHEST_RATE if has_attention(trial.model) else HIGHEST_RAISED
    while trial.can_run():
        higher, progress = replace(choice, lr=choice.lr * RATE_STEP), first - fmean(losses)
        if first > FAR_LOSS and 0 <= progress < first / 10:
            needed = progress  # far from its targets, a model's progress grows with the rate
        elif higher.lr <= highest:
            needed = CLEAR_GAIN * abs(first)
        else:
            break
        tried = trial.run(higher)
        gains = [before - after for before, after in zip(losses, tried, strict=True)]
        if min(gains) <= 0 or fmean(gains) <= needed:
            break
        choice, losses = higher, tried
    return choice
