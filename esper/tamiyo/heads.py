"""From logits to an action of eight heads, under the masks. Every network chooses this way."""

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
    def __init__(self, logits: Tensor, mask: Tensor | None = None, check: bool = True) -> None:
        """`logits` and `mask` are (..., values). No mask means that every value is legal."""
        if mask is None:
            mask = torch.ones_like(logits, dtype=torch.bool)
        elif check and not mask.any(-1).all():
            raise InvalidStateMachineError("A mask leaves no legal action.")
        self.mask = mask
        self.log_probs = logits.masked_fill(~mask, MASKED_LOGIT).log_softmax(-1)

    def sample(self, stream: torch.Generator | None = None) -> Tensor:
        probs = self.log_probs.exp() * self.mask
        drawn = torch.multinomial(probs.reshape(-1, probs.size(-1)), 1, generator=stream)
        return drawn.view(probs.shape[:-1])

    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.log_probs.gather(-1, value[..., None]).squeeze(-1)

    def entropy(self) -> Tensor:
        """As a share of the most that the legal values allow: 1 if uniform, 0 if there is one."""
        entropy = -(self.log_probs.exp() * self.log_probs * self.mask).sum(-1)
        return entropy / self.mask.sum(-1).clamp(min=2).log()


Memory = tuple[Tensor, Tensor]
Pick = Callable[[int, MaskedCategorical], Tensor]  # from a head's number and its distribution
PRIVILEGED_FEATURES = 3  # what the value head alone is told; see esper.simic.buffer


@dataclass(frozen=True)
class Choice:
    """Each is (..., heads). A head that does not count has log-probability and entropy 0."""

    indices: Tensor
    log_probs: Tensor
    entropies: Tensor
    free: Tensor  # whether the head counted and had more than one legal value


@dataclass(frozen=True)
class Logits:
    op: Tensor
    slot: Callable[[Tensor], Tensor]  # given the op
    details: Callable[[Tensor], Sequence[Tensor]]  # of the other six heads, given the slot


class PolicyNetwork(nn.Module, ABC):
    """What PPO trains. Its `forward` turns observations and a memory into features and a memory."""

    head_counts: Tensor
    value_head: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("head_counts", torch.tensor(HEAD_COUNTS), persistent=False)

    @abstractmethod
    def logits(self, features: Any, legal: Tensor, affordable: Tensor | None) -> Logits: ...

    @abstractmethod
    def policy_biases(self) -> list[Tensor]: ...

    @abstractmethod
    def adjust_scale(self, observations: Tensor) -> None:
        """Take in states that she has met, one to a row, to normalise later ones by."""

    def value(self, features: Any, privileged: Tensor) -> Tensor:
        value: Tensor = self.value_head(torch.cat([features, privileged], -1))
        return value.squeeze(-1)

    def choose(
        self, features: Any, legal: Tensor, pick: Pick, affordable: Tensor | None = None
    ) -> Choice:
        """Op, then a slot where that op is legal, then the rest for that slot.

        `legal` is (..., ops, slots), and `affordable`, if any is not, (..., slots, blueprints).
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
        # Unchecked, since a slot where nothing is affordable still takes the other ops.
        distributions.append(MaskedCategorical(blueprint, within, check=False))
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
        return self.choose(features, legal, lambda head, _: indices[..., head], affordable)


def row(table: Tensor, index: Tensor) -> Tensor:
    """From (..., rows, n) and (...,) to (..., n)."""
    return table.take_along_dim(index[..., None, None], dim=-2).squeeze(-2)
