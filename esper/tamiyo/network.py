"""This module has the network of `policy=lstm`: an LSTM, eight action heads and a value head."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn

from esper.leyline.actions import LifecycleOp
from esper.tamiyo.heads import Logits, Memory, PolicyNetwork, row
from esper.tamiyo.layers import RunningMeanStd, linear, lstm, value_head
from esper.tamiyo.space import HEADS, ActionSpace

# These are the ops' initial logits. With uniform ones, the policy would prune nearly every seed
# before it could help, and spend its first twenty rounds learning not to.
OP_PRIOR = {LifecycleOp.GERMINATE: 1.0, LifecycleOp.SET_ALPHA_TARGET: -2.5, LifecycleOp.PRUNE: -2.5}
# A network that also sizes its model begins by adding few seeds, or the whole model would look bad
# for their cost. It seldom wakes, and accepts about one offer in four, which tries every size.
SIZING_OP_PRIOR = OP_PRIOR | {LifecycleOp.GERMINATE: -4.0}
WAKE_PRIOR, START_PRIOR = -3.5, -1.2


def op_prior(logits: Mapping[LifecycleOp, float], wakes: bool) -> list[float]:
    """Return the op head's initial logits, with those of sizing if the network `wakes`."""
    return [logits.get(op, 0.0) for op in LifecycleOp] + [WAKE_PRIOR, START_PRIOR] * wakes


class _ConditionalHead(nn.Module):
    """This head adds shared logits to logits that depend on an earlier head's choice."""

    def __init__(self, inputs: int, values: int, conditions: int) -> None:
        super().__init__()
        self.values = values
        self.logits = linear(inputs, (1 + conditions) * values, gain=0.01)

    def forward(self, features: Tensor, condition: Tensor) -> Tensor:
        """Return this action head's logits, conditioned on the choice of an earlier head."""
        logits: Tensor = self.logits(features).unflatten(-1, (-1, self.values))
        return logits[..., 0, :] + row(logits, condition + 1)


class ActorCritic(PolicyNetwork):
    """This is the LSTM policy's actor-critic network.

    To replace it, name a subclass in `policy.network._target_`.

    Args:
        space: The slots and blueprints that the policy chooses among.
        observation_size: Features in an observation.
        memory_size: The width of `feature_net`'s output, and of the LSTM.
    """

    def __init__(self, space: ActionSpace, observation_size: int, memory_size: int) -> None:
        super().__init__()
        self.space = space
        self.normalizer = RunningMeanStd(observation_size, space.wakes)
        self.feature_net = nn.Sequential(
            linear(observation_size, memory_size), nn.ReLU(), nn.LayerNorm(memory_size)
        )
        self.lstm = lstm(memory_size)
        self.memory_norm = nn.LayerNorm(memory_size)
        slots, *details = (len(space.values[head]) for head in HEADS[1:])
        prior = op_prior(SIZING_OP_PRIOR if space.wakes else OP_PRIOR, space.wakes)
        self.op_head = linear(memory_size, len(prior), gain=0.01)
        self.op_head.bias.data = torch.tensor(prior)
        self.slot_head = _ConditionalHead(memory_size, slots, conditions=len(prior))
        self.detail_heads = nn.ModuleList(
            _ConditionalHead(memory_size, size, slots) for size in details
        )
        self.value_head = value_head(memory_size)

    def forward(self, observations: Tensor, memory: Memory | None = None) -> tuple[Tensor, Memory]:
        """Encode sequences of observations, and return the features and the LSTM's new state.

        `observations` is (episodes, steps, size).
        """
        output, new_memory = self.lstm(self.feature_net(self.normalizer(observations)), memory)
        return self.memory_norm(output), new_memory

    def logits(self, features: Tensor, legal: Tensor, affordable: Tensor | None) -> Logits:
        """Return the logits of every action head, given the LSTM's output."""
        return Logits(
            self.op_head(features),
            partial(self.slot_head, features),
            lambda slot: [head(features, slot) for head in self.detail_heads],
        )

    def policy_biases(self) -> list[Tensor]:
        """Return the action heads' bias parameters, which may get their own learning rate."""
        heads = (each for each in self.modules() if isinstance(each, _ConditionalHead))
        return [*(head.logits.bias for head in heads), self.op_head.bias]

    def adjust_scale(self, observations: Tensor) -> None:
        """Update the running mean and variance that normalise the network's observations."""
        self.normalizer.update(observations)
