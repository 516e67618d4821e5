"""This module samples a legal action from a policy network's logits, one component at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from esper.leyline.stages import InvalidStateMachineError
from esper.tamiyo.space import HEAD_COUNTS, HEADS

MASKED_LOGIT = -1e4  # still finite in float16


class MaskedCategorical:
    """This is a categorical distribution that gives illegal values zero probability."""

    def __init__(self, logits: Tensor, mask: Tensor | None = None) -> None:
        """Build the distribution from `logits`, allowing only values where `mask` is true."""
        if mask is None:
            mask = torch.ones_like(logits, dtype=torch.bool)
        elif not mask.any(-1).all():
            raise InvalidStateMachineError("A mask leaves no legal action.")
        self.mask = mask
        self.log_probs = logits.masked_fill(~mask, MASKED_LOGIT).log_softmax(-1)

    def sample(self, stream: torch.Generator | None = None) -> Tensor:
        """Draw the index of a legal value, using the random generator `stream`."""
        probs = self.log_probs.exp() * self.mask
        drawn = torch.multinomial(probs.reshape(-1, probs.size(-1)), 1, generator=stream)
        return drawn.view(probs.shape[:-1])

    def mode(self) -> Tensor:
        """Return the index of the most probable value."""
        return self.log_probs.argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        """Return the log-probability of each index in `value`."""
        return self.log_probs.gather(-1, value[..., None]).squeeze(-1)

    def entropy(self) -> Tensor:
        """Return the normalised entropy: 1 if uniform over the legal values, 0 if certain."""
        entropy = -(self.log_probs.exp() * self.log_probs * self.mask).sum(-1)
        return entropy / self.mask.sum(-1).clamp(min=2).log()


Memory = tuple[Tensor, Tensor]
Pick = Callable[[int, MaskedCategorical], Tensor]  # picks an index, given a head's number
PRIVILEGED_FEATURES = 3  # inputs that only the critic sees; see esper.simic.buffer


@dataclass(frozen=True)
class Choice:
    """This is a policy network's chosen action, with each part's log-probability and entropy.

    A head that the chosen op does not read has a log-probability and an entropy of 0.
    """

    indices: Tensor
    log_probs: Tensor
    entropies: Tensor
    free: Tensor  # whether the op read the head, and it had more than one legal value


@dataclass(frozen=True)
class Logits:
    """This holds the logits for each part of an action; later parts depend on earlier choices."""

    op: Tensor
    slot: Callable[[Tensor], Tensor]  # given the op
    details: Callable[[Tensor], Sequence[Tensor]]  # of the other six heads, given the slot


class PolicyNetwork(nn.Module, ABC):
    """This is the base class of the actor-critic networks that PPO trains.

    Its `forward` takes observations and a recurrent state, and returns features and the new state.
    """

    head_counts: Tensor
    value_head: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("head_counts", torch.tensor(HEAD_COUNTS), persistent=False)

    @abstractmethod
    def logits(self, features: Any, legal: Tensor, affordable: Tensor | None) -> Logits:
        """Return the logits of every action head, given the encoded observations."""

    @abstractmethod
    def policy_biases(self) -> list[Tensor]:
        """Return the action heads' bias parameters, which may get their own learning rate."""

    @abstractmethod
    def adjust_scale(self, observations: Tensor) -> None:
        """Update the running mean and variance that normalise the network's observations."""

    def value(self, features: Any, privileged: Tensor) -> Tensor:
        """Return the critic's value estimate, from encoded observations and critic-only inputs."""
        value: Tensor = self.value_head(torch.cat([features, privileged], -1))
        return value.squeeze(-1)

    def choose(
        self, features: Any, legal: Tensor, pick: Pick, affordable: Tensor | None = None
    ) -> Choice:
        """Choose a legal action head by head, and return it with log-probabilities and entropy.

        `legal` is (..., ops, slots). `affordable` is (..., slots, blueprints), or None if all are.
        `pick` samples, takes the mode, or replays recorded indices, so acting and learning cannot
        disagree about an action's probability.
        """
        logits = self.logits(features, legal, affordable)
        distributions = [MaskedCategorical(logits.op, legal.any(-1))]
        op = pick(0, distributions[0])
        distributions.append(MaskedCategorical(logits.slot(op), row(legal, op)))
        slot = pick(1, distributions[1])
        blueprint, *others = logits.details(slot)
        within = None if affordable is None else row(affordable, slot)
        if within is not None:  # a slot where nothing is affordable still takes the other ops
            within = within | ~within.any(-1, keepdim=True)
        distributions.append(MaskedCategorical(blueprint, within))
        distributions += map(MaskedCategorical, others)
        indices = [op, slot, *(pick(n, distributions[n]) for n in range(2, len(HEADS)))]
        counts = self.head_counts[op]
        log_probs = torch.stack(list(map(MaskedCategorical.log_prob, distributions, indices)), -1)
        entropies = torch.stack([distribution.entropy() for distribution in distributions], -1)
        free = torch.stack([each.mask.sum(-1) > 1 for each in distributions], -1) & counts
        return Choice(torch.stack(indices, -1), log_probs * counts, entropies * counts, free)

    def replay(
        self, features: Any, legal: Tensor, indices: Tensor, affordable: Tensor | None = None
    ) -> Choice:
        """Compute the log-probabilities and entropies of recorded actions, given as `indices`."""
        return self.choose(features, legal, lambda head, _: indices[..., head], affordable)


def row(table: Tensor, index: Tensor) -> Tensor:
    """Return row `index` of each matrix in a batch: (..., rows, n) gives (..., n)."""
    return table.take_along_dim(index[..., None, None], dim=-2).squeeze(-2)
