"""This module draws small regression models and synthetic data, with targets of any scale.

The few regressions of `task=assorted` all have standardised targets. Raw targets behave
differently: the host reaches them by growing its activations, which a norm then takes away.
"""

import math
import random
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.config import HostConfig, TaskConfig
from esper.seeding import seeded
from esper.tasks.assorted import data
from esper.tasks.assorted.convnets import ConvNet
from esper.tasks.assorted.mix import MODELS, Host
from esper.tasks.assorted.task import DrawnTask
from esper.tasks.hosts import first_output
from esper.tasks.objective import infer_objective

KINDS = {"table": 15, "signals": 3, "encoder": 1, "recurrent": 1}  # how often each is drawn
STANDARDISED_SHARE = 0.35
SPREADS = (0.01, 3000)  # of targets that are not standardised
# Multiples of task.batches_per_step. A batch of signals takes about three times as long.
TABLE_BUDGETS, SIGNAL_BUDGETS = (0.25, 1.2), (0.15, 0.35)
ABSOLUTE_ERROR_SHARE = 0.15  # the others train on the squared error


@dataclass(frozen=True)
class RegressionMix:
    """This draws random regression models, with synthetic tables or signals to train on."""

    config: TaskConfig

    def draw_host(self, draw: random.Random, large: bool) -> Host:
        """Draw a regression model's architecture at random; `large` makes an MLP bigger."""
        (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
        return Host(kind, MODELS.get(kind, ConvNet).drawn(draw, large and kind == "table"))

    def draw_task(self, draw: random.Random, host: Host, large: bool) -> DrawnTask:
        """Draw a regression model's data, the scale of its targets, its loss and its optimizer."""
        is_table = host.kind == "table"
        with seeded(draw.getrandbits(62)):
            count = draw.choice(data.TRAINING_SIZES) + 2 * data.SCORED
            inputs, targets = (_table if is_table else _signals)(draw, count)
            train, validation, test = data.split(inputs, _in_drawn_units(draw, targets))
        assert not isinstance(host.model, HostConfig)
        new_host = partial(host.model.build, tuple(inputs.shape[1:]), targets.size(1))
        batch = train.inputs[:64], train.targets[:64]
        built, output = first_output(new_host, batch[0])
        loss = F.l1_loss if draw.random() < ABSOLUTE_ERROR_SHARE else F.mse_loss
        budgets = TABLE_BUDGETS if is_table else SIGNAL_BUDGETS
        batches = _log_uniform(draw, *budgets) * (self.config.batches_per_step or 1)
        config = replace(
            self.config,
            batch_size=draw.choice((32, 64, 128)) if is_table else 32,
            batches_per_step=max(round(batches), 1),
            optimizer="adamw",
            lr=draw.choice((1e-3, 3e-3, 3e-3, 1e-2, 1e-2, 3e-2)),
        )
        return DrawnTask(
            config=config,
            objective=infer_objective(built, batch, output, loss),
            train=train,
            validation=validation,
            test=test,
            new_host=new_host,
        )


def _table(draw: random.Random, count: int) -> tuple[Tensor, Tensor]:
    """Generate synthetic regression data: correlated input columns, and targets to predict."""
    factors = torch.randn(count, draw.choice((3, 6, 12)))
    rows = factors @ torch.randn(factors.size(1), draw.choice((8, 16, 40)))
    rows = rows / rows.std(0) + draw.uniform(0, 0.3) * torch.randn_like(rows)
    mixed = factors @ torch.randn(factors.size(1), 8) / factors.size(1) ** 0.5
    terms = draw.choice(
        (
            mixed,
            mixed + 0.5 * mixed * mixed.roll(1, 1),
            (mixed + torch.randn(8)).relu(),
            (1.5 * mixed + 6 * torch.rand(8)).sin(),
            (0.6 * mixed).exp(),
        )
    )
    return rows, terms @ torch.randn(8, draw.choice((1, 1, 1, 3)))


def _signals(draw: random.Random, count: int) -> tuple[Tensor, Tensor]:
    """Generate noisy sine waves as inputs, with their amplitudes or frequencies as targets."""
    amplitude, frequency, phase = torch.rand(3, count, 1, 1)
    waves = (0.3 + 2 * amplitude) * ((0.2 + frequency) * torch.arange(32) + 6 * phase).sin()
    return waves + 0.3 * torch.randn_like(waves), draw.choice((amplitude, frequency))[:, 0]


def _in_drawn_units(draw: random.Random, targets: Tensor) -> Tensor:
    """Return the targets standardised, with noise, and usually at a random scale and offset."""
    targets = (targets - targets.mean(0)) / targets.std(0)
    targets += _log_uniform(draw, 0.03, 0.6) * torch.randn_like(targets)
    if draw.random() < STANDARDISED_SHARE:
        return targets
    return _log_uniform(draw, *SPREADS) * (targets + draw.choice((0, 1, 3, 6)))


def _log_uniform(draw: random.Random, low: float, high: float) -> float:
    return math.exp(draw.uniform(math.log(low), math.log(high)))
