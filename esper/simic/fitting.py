"""Fits the slotwise network's expected gains to those that forks found."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.seeding import seeded, single_thread
from esper.simic.buffer import padded
from esper.simic.forks import Fork
from esper.tamiyo.learned import View
from esper.tamiyo.slotwise.network import BREAK_EVEN, SlotwiseNetwork

CHECKING_ONE_IN = 6  # of the hosts, to tell when to stop
BATCH, RATE, DECAY = 32, 1e-3, 0.1
MOST_UPDATES, CHECK_EVERY, PATIENCE = 5000, 25, 8  # the last in checks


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
def fit_gains(network: SlotwiseNetwork, hosts: Sequence[Sequence[Example]], rng_seed: int) -> str:
    """Returns how it does on the hosts that it was not fitted to, in words."""
    checking = [each for own in hosts[::CHECKING_ONE_IN] for each in own]
    fitting = [each for n, own in enumerate(hosts) if n % CHECKING_ONE_IN for each in own]
    network.is_fitted.fill_(False)
    for example in fitting:
        network.adjust_scale(example.observations[-1:])
    optimizer = torch.optim.AdamW(network.parameters(), RATE, weight_decay=DECAY)
    errors: list[float] = []
    with seeded(rng_seed):
        for _ in range(MOST_UPDATES // CHECK_EVERY):
            with torch.no_grad():
                errors.append(_error(network, checking).item())
            if errors[-1] == min(errors):
                best = deepcopy(network.state_dict())
            elif errors.index(min(errors)) < len(errors) - PATIENCE:
                break
            for _ in range(CHECK_EVERY):
                optimizer.zero_grad()
                _error(
                    network, [fitting[n] for n in torch.randperm(len(fitting))[:BATCH]]
                ).backward()
                optimizer.step()
    network.load_state_dict(best)
    network.zero_grad()
    network.is_fitted.fill_(True)
    blind = fmean(each.gains[each.gains.isfinite()].mean().item() for each in checking)
    return (
        f"In {len(checking):,} forks that only told when to stop, her choice gains "
        f"{fmean(chosen_gains(network, checking)):+.2f}, and a seed at random {blind:+.2f}."
    )


@torch.no_grad()
def chosen_gains(network: SlotwiseNetwork, examples: Sequence[Example]) -> list[float]:
    """What she would have gained in each, by choosing among the seeds that were tried, or none."""
    expected, found = (each.flatten(1) for each in _expected_and_found(network, examples))
    promised, chosen = expected.masked_fill(~found.isfinite(), -math.inf).max(1, keepdim=True)
    gains: list[float] = found.gather(1, chosen).where(promised > BREAK_EVEN, 0)[:, 0].tolist()
    return gains


def _error(network: SlotwiseNetwork, examples: Sequence[Example]) -> Tensor:
    """Squashed, or the few hosts where a seed is worth 40 points would be all that counts."""
    expected, found = _expected_and_found(network, examples)
    tried = found.isfinite()
    return F.mse_loss(expected[tried], found[tried].asinh())


def _expected_and_found(
    network: SlotwiseNetwork, examples: Sequence[Example]
) -> tuple[Tensor, Tensor]:
    reading, _ = network(padded([each.observations for each in examples]))
    last = [len(each.observations) - 1 for each in examples]
    found = padded([each.gains for each in examples], math.nan)
    return reading.gains[list(range(len(examples))), last], found
