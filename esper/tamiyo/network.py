"""Tamiyo's recurrent network: one memory, eight policy heads and a value."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from esper.leyline.actions import LifecycleOp
from esper.tamiyo.distributions import MaskedCategorical
from esper.tamiyo.normalizer import RunningMeanStd
from esper.tamiyo.space import HEAD_COUNTS, HEADS, ActionSpace

Memory = tuple[Tensor, Tensor]
Pick = Callable[[int, MaskedCategorical], Tensor]  # from a head's number and its distribution
PRIVILEGED_FEATURES = 3  # what the value head alone is told; see esper.simic.buffer
# Initial logits. Drawing ops evenly, she would undo nearly every seed before it could show its
# worth, and spend her first twenty rounds learning not to.
OP_PRIOR = {LifecycleOp.GERMINATE: 1.0, LifecycleOp.SET_ALPHA_TARGET: -2.5, LifecycleOp.PRUNE: -2.5}


@dataclass(frozen=True)
class Choice:
    """Each is (..., heads). A head that does not count has log-probability and entropy 0."""

    indices: Tensor
    log_probs: Tensor
    entropies: Tensor
    free: Tensor  # whether the head counted and had more than one legal value


def _linear(inputs: int, outputs: int, gain: float) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def _lstm(size: int) -> nn.LSTM:
    lstm = nn.LSTM(size, size, batch_first=True)
    weights = dict(lstm.named_parameters())
    for name, weight in weights.items():
        (nn.init.orthogonal_ if name.startswith("weight") else nn.init.zeros_)(weight)
    nn.init.ones_(weights["bias_ih_l0"][size : 2 * size])  # the forget gate
    return lstm


class _Head(nn.Module):
    """Logits that depend on an earlier choice: a shared part, plus one for each such choice."""

    def __init__(self, inputs: int, values: int, conditions: int) -> None:
        super().__init__()
        self.values = values
        self.logits = _linear(inputs, (1 + conditions) * values, gain=0.01)

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        logits: Tensor = self.logits(features).unflatten(-1, (-1, self.values))
        return logits[..., 0, :] + _row(logits, condition + 1)


def _row(table: Tensor, index: Tensor) -> Tensor:
    """From (..., rows, n) and (...,) to (..., n)."""
    return table.take_along_dim(index[..., None, None], dim=-2).squeeze(-2)


class ActorCritic(nn.Module):
    """Tamiyo's network. A subclass can stand in for it, as `policy.network._target_`.

    Args:
        space: The slots and blueprints that she chooses among.
        observation_size: Features in an observation.
        memory_size: The width of `feature_net`'s output, and of the LSTM.
    """

    head_counts: Tensor

    def __init__(self, space: ActionSpace, observation_size: int, memory_size: int) -> None:
        super().__init__()
        self.space = space
        self.normalizer = RunningMeanStd(observation_size)
        self.feature_net = nn.Sequential(
            _linear(observation_size, memory_size, math.sqrt(2)),
            nn.ReLU(),
            nn.LayerNorm(memory_size),
        )
        self.lstm = _lstm(memory_size)
        self.memory_norm = nn.LayerNorm(memory_size)
        sizes = [len(space.values[head]) for head in HEADS]
        ops, slots, *details = sizes
        self.op_head = _linear(memory_size, ops, gain=0.01)
        self.op_head.bias.data = torch.tensor([OP_PRIOR.get(op, 0.0) for op in LifecycleOp])
        self.slot_head = _Head(memory_size, slots, conditions=ops)
        self.detail_heads = nn.ModuleList(_Head(memory_size, size, slots) for size in details)
        self.value_head = nn.Sequential(
            _linear(memory_size + PRIVILEGED_FEATURES, memory_size, math.sqrt(2)),
            nn.Tanh(),
            _linear(memory_size, 1, gain=1.0),
        )
        self.register_buffer("head_counts", torch.tensor(HEAD_COUNTS), persistent=False)

    def forward(self, observations: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        """From raw observations, (episodes, steps, size), to features of `memory_size`."""
        output, new_memory = self.lstm(self.feature_net(self.normalizer(observations)), memory)
        return self.memory_norm(output), new_memory

    def policy_biases(self) -> list[Tensor]:
        """The part of her logits that is the same in every state."""
        heads = (each for each in self.modules() if isinstance(each, _Head))
        return [*(head.logits.bias for head in heads), self.op_head.bias]

    def value(self, features: Tensor, privileged: Tensor) -> Tensor:
        value: Tensor = self.value_head(torch.cat([features, privileged], -1))
        return value.squeeze(-1)

    def choose(
        self, features: Tensor, legal: Tensor, pick: Pick, affordable: Tensor | None = None
    ) -> Choice:
        """Op, then a slot where that op is legal, then the rest for that slot.

        `legal` is (..., ops, slots), and `affordable`, if any is not, (..., slots, blueprints).
        `pick` samples, takes the mode, or replays recorded indices, so acting and learning cannot
        disagree about an action's probability.
        """
        distributions = [MaskedCategorical(self.op_head(features), legal.any(-1))]
        op = pick(0, distributions[0])
        distributions.append(MaskedCategorical(self.slot_head(features, op), _row(legal, op)))
        slot = pick(1, distributions[1])
        blueprint, *others = (head(features, slot) for head in self.detail_heads)
        within = None if affordable is None else _row(affordable, slot)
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
        self, features: Tensor, legal: Tensor, indices: Tensor, affordable: Tensor | None = None
    ) -> Choice:
        return self.choose(features, legal, lambda head, _: indices[..., head], affordable)
