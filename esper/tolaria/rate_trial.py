"""Chooses the default optimizer's learning rate by what the loss does in a short trial."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor, nn

from esper.seeding import seeded
from esper.tasks.default_optimizer import DefaultOptimizer
from esper.tasks.optimizers import Parameters
from esper.tasks.task import Batch
from esper.tolaria.optimizers import clear_gradients, scale_rate

WARM_UP, DECAY = 0.05, 0.6  # shares of the budget
FORWARD_COST = 1 / 3  # of a training batch


def default_schedule(share: float) -> float:
    """Return the factor on the learning rate when `share` of the budget is spent.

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
    """Return the optimizer for a run of `budget` batches, and the trial's cost in batches."""
    named = {name: each for name, each in model.named_parameters() if each.requires_grad}
    best = DefaultOptimizer(3e-3)
    steps = min(12, int(budget * 0.2 / 4 - FORWARD_COST))
    if not named or steps < 1:
        return best.times(1 / 30), 0.0
    train_mode()
    probes, cost = list(islice(batches, math.ceil(steps / 4))), 0.0

    def tried(choice: DefaultOptimizer) -> float:
        nonlocal cost
        cost += steps + len(probes) * FORWARD_COST
        with _restoring(model), seeded(0):
            optimizer = choice(Parameters(named))
            for step, batch in enumerate(islice(batches, steps)):
                scale_rate(optimizer, default_schedule((step + 0.5) / steps))
                clear_gradients(optimizer)
                if (loss := loss_of(batch)).requires_grad:
                    loss.backward()
                optimizer.step()
            with torch.no_grad(), seeded(0):
                total = sum(float(loss_of(each)) for each in probes)
        return total if math.isfinite(total) else math.inf

    least = tried(best)
    for _ in range(3):
        lower = replace(best, lr=best.lr / 4)
        if (loss := tried(lower)) + 0.1 * abs(loss) >= least:
            break
        best, least = lower, loss
    return best, cost


@contextmanager
def _restoring(model: nn.Module) -> Iterator[None]:
    """Put the model's weights, buffers and gradients back as they were on entry."""
    weights = [each for each in model.parameters() if each.requires_grad]
    gradients = [each.grad for each in weights]
    copies = [(each, each.detach().to("cpu", copy=True)) for each in (*weights, *model.buffers())]
    try:
        yield
    finally:
        with torch.no_grad():
            for tensor, copy in copies:
                tensor.copy_(copy)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
