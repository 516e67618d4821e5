"""Fits the slotwise network's expected gains to those that forks found."""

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

UPDATES, BATCH, RATE, DECAY = 600, 32, 2e-3, 0.1
BLURS = (0.7, 0.25)  # in standard deviations: of the host's and slots' features, and the seeds'


@dataclass(frozen=True)
class Example:
    observations: Tensor  # (steps, slots, blueprints, features)
    gains: Tensor  # (slots, blueprints), in points; NaN where none was tried


def examples_of(forks: Sequence[Fork], view: View, rent_weight: float) -> list[Example]:
    def example(fork: Fork) -> Example:
        space, gains = view.space(fork.states[0].reports), fork.gains(rent_weight)
        table = [[gains.get((s, name), math.nan) for name in space.blueprints] for s in space.slots]
        seen = [view.observe(state.signals, state.reports) for state in fork.states]
        return Example(torch.tensor(seen), torch.tensor(table))

    return [each for each in map(example, forks) if each.gains.isfinite().any()]


@single_thread()
def fit_gains(network: SlotwiseNetwork, examples: Sequence[Example], rng_seed: int) -> None:
    network.is_fitted.fill_(False)
    for example in examples:
        network.adjust_scale(example.observations[-1:])
    optimizer = torch.optim.AdamW(network.parameters(), RATE, weight_decay=DECAY)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, UPDATES)
    blur = torch.tensor(BLURS).repeat_interleave(torch.tensor(network.parts))
    blur = F.pad(blur * network.normalizer.spread, (MARKS, 0))
    with seeded(rng_seed):
        for _ in range(UPDATES):
            batch = [_blurred(examples[n], blur) for n in torch.randperm(len(examples))[:BATCH]]
            _error(network, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    network.is_fitted.fill_(True)


def _blurred(example: Example, blur: Tensor) -> Example:
    """Or she would know each host by heart. The noise is the same at every step."""
    seen = example.observations
    return replace(example, observations=seen + blur * torch.randn_like(seen[0]))


def _error(network: SlotwiseNetwork, examples: Sequence[Example]) -> Tensor:
    """Squashed, or the few hosts where a seed is worth 40 points would be all that counts."""
    expected, found = expected_and_found(network, examples)
    tried = found.isfinite()
    return F.mse_loss(expected[tried], found[tried].asinh())


def expected_and_found(
    network: SlotwiseNetwork, examples: Sequence[Example]
) -> tuple[Tensor, Tensor]:
    reading, _ = network(padded([each.observations for each in examples]))
    last = [len(each.observations) - 1 for each in examples]
    found = padded([each.gains for each in examples], math.nan)
    return reading.gains[list(range(len(examples))), last], found
