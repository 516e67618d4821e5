"""This module trains the policy network, by regression, to predict how much a new module helps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.seeding import seeded, single_thread
from esper.simic.buffer import padded
from esper.simic.forks import Fork
from esper.tamiyo.learned import View
from esper.tamiyo.slotwise.features import MARKS
from esper.tamiyo.slotwise.network import SlotwiseNetwork

UPDATES, BATCH, LEARNING_RATE, WEIGHT_DECAY = 600, 32, 2e-3, 0.1
NOISE = (0.7, 0.25)  # in standard deviations: on the host's and slots' features, and on the seeds'


@dataclass(frozen=True)
class Example:
    """This regression example pairs observations with how much each added module really helped."""

    observations: Tensor  # (steps, slots, blueprints, features)
    gains: Tensor  # (slots, blueprints), in points; NaN where none was tried


def examples_of(forks: Sequence[Fork], view: View, rent_weight: float) -> list[Example]:
    """Return regression examples of how much each module helped, from branched training runs."""

    def example(fork: Fork) -> Example:
        space, gains = view.space(fork.states[0].reports), fork.gains(rent_weight)
        table = [[gains.get((s, name), math.nan) for name in space.blueprints] for s in space.slots]
        seen = [view.observe(state.signals, state.reports) for state in fork.states]
        return Example(torch.tensor(seen), torch.tensor(table))

    return [each for each in map(example, forks) if each.gains.isfinite().any()]


@single_thread()
def fit_gains(network: SlotwiseNetwork, examples: Sequence[Example], rng_seed: int) -> None:
    """Train the policy network in place to predict how much adding each module raises the score."""
    network.is_fitted.fill_(False)
    for example in examples:
        network.adjust_scale(example.observations[-1:])
    optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, UPDATES)
    noise = torch.tensor(NOISE).repeat_interleave(torch.tensor(network.parts))
    noise = F.pad(noise * network.normalizer.spread, (MARKS, 0))
    with seeded(rng_seed):
        for _ in range(UPDATES):
            batch = [_with_noise(examples[n], noise) for n in torch.randperm(len(examples))[:BATCH]]
            _loss(network, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    network.is_fitted.fill_(True)


def _with_noise(example: Example, noise: Tensor) -> Example:
    """Return a copy of a training example with noise on its observations, against overfitting.

    The noise is the same at every step of the example.
    """
    seen = example.observations
    return replace(example, observations=seen + noise * torch.randn_like(seen[0]))


def _loss(network: SlotwiseNetwork, examples: Sequence[Example]) -> Tensor:
    """Return the mean squared error in the predicted benefit of adding each module.

    The targets go through asinh, or the few hosts where a seed is worth 40 points would dominate.
    """
    expected, found = expected_and_found(network, examples)
    tried = found.isfinite()
    return F.mse_loss(expected[tried], found[tried].asinh())


def expected_and_found(
    network: SlotwiseNetwork, examples: Sequence[Example]
) -> tuple[Tensor, Tensor]:
    """Return the predicted (asinh-scaled) and the measured benefit of adding each module."""
    reading, _ = network(padded([each.observations for each in examples]))
    last = [len(each.observations) - 1 for each in examples]
    found = padded([each.gains for each in examples], math.nan)
    return reading.gains[list(range(len(examples))), last], found
