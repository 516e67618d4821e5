"""This module has the policy network that predicts how much adding each module would help.

Each slot is a token. Attention mixes the tokens, and an LSTM carries their mean across steps.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from esper.leyline.actions import LifecycleOp
from esper.tamiyo.features import reads_sizes
from esper.tamiyo.heads import MASKED_LOGIT, Logits, Memory, PolicyNetwork, row
from esper.tamiyo.layers import RunningMeanStd, linear, lstm, value_head
from esper.tamiyo.network import op_prior
from esper.tamiyo.plans import quick_germination
from esper.tamiyo.slotwise.features import MARKS, PAIR
from esper.tamiyo.space import HEADS, ActionSpace

GERMINATE = list(LifecycleOp).index(LifecycleOp.GERMINATE)
# These initial logits make the policy handle a seed as the forked episodes that it is fitted to
# did, so that the predicted gains apply.
OP_PRIOR = {
    LifecycleOp.GERMINATE: -3.0,
    LifecycleOp.ADVANCE: 3.0,
    LifecycleOp.FOSSILIZE: 1.0,
    LifecycleOp.SET_ALPHA_TARGET: -6.0,
    LifecycleOp.PRUNE: -6.0,
}
DEFAULT_DETAILS = quick_germination("", "").to_dict()
DEFAULT_LOGIT = 4.0
LOGITS_PER_POINT = 10.0
# This is the predicted gain, after asinh, at which growing is as likely as waiting.
BREAK_EVEN = -OP_PRIOR[LifecycleOp.GERMINATE] / LOGITS_PER_POINT


@dataclass(frozen=True)
class Encoding:
    """This is the policy encoder's output: embeddings, and each possible new module's benefit.

    Its leading axes are episodes and steps, and it can be indexed by them like a tensor.
    """

    whole: Tensor  # (..., size)
    slots: Tensor  # (..., slots, size)
    pairs: Tensor  # (..., slots, blueprints, size)
    gains: Tensor  # (..., slots, blueprints): asinh of predicted points, less the parameter penalty

    def __getitem__(self, index: Any) -> "Encoding":
        return Encoding(*(part[index] for part in vars(self).values()))


class SlotwiseNetwork(PolicyNetwork):
    """This actor-critic predicts how much each kind of module would help after each layer.

    After the supervised fit to forked episodes, only the action and value heads are trained, so
    that the predicted gains stay calibrated.
    """

    is_fitted: Tensor

    def __init__(self, features: Sequence[str], size: int) -> None:
        super().__init__()
        of_pairs = sum(name in PAIR for name in features)
        self.parts = [len(features) - of_pairs, of_pairs]
        self.normalizer = RunningMeanStd(len(features), reads_sizes(features))
        self.token = nn.Sequential(linear(self.parts[0], size), nn.GELU(), linear(size, size, 1))
        self.attention = nn.TransformerEncoderLayer(
            size, math.gcd(size, 4), 2 * size, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.token_norm, self.lstm = nn.LayerNorm(size), lstm(size)
        self.seed = linear(of_pairs, size, 1)
        self.pair = nn.Sequential(nn.GELU(), linear(size, size), nn.GELU())
        self.gain = linear(size, 1, gain=0)
        self.register_buffer("is_fitted", torch.tensor(False))

        prior = op_prior(OP_PRIOR, reads_sizes(features))
        self.op_head, self.slot_head = _head(size, prior), _head(size, [0.0] * len(prior))
        self.pair_head = _head(size, [0.0])
        values = ActionSpace((), ()).values
        self.detail_heads = nn.ModuleList(
            _head(
                size, [DEFAULT_LOGIT * (each == DEFAULT_DETAILS.get(head)) for each in values[head]]
            )
            for head in HEADS[3:]
        )
        self.value_head = value_head(size)

    def forward(
        self, observations: Tensor, memory: Memory | None = None
    ) -> tuple[Encoding, Memory]:
        """Return embeddings, the predicted benefit of each possible new module, and LSTM state.

        `observations` is (episodes, steps, slots, blueprints, MARKS + features).
        """
        with torch.set_grad_enabled(torch.is_grad_enabled() and not self.is_fitted):
            around, seeds = self.normalizer(observations[..., MARKS:]).split(self.parts, -1)
            absent = observations[..., 0, 0] == 0  # (E, T, slots)
            absent[..., 0] = False  # after an episode's end there would be nothing to attend to
            tokens = self.token(around[..., 0, :]).flatten(0, 1)
            tokens = self.attention(tokens, src_key_padding_mask=absent.flatten(0, 1))
            tokens = self.token_norm(tokens).unflatten(0, absent.shape[:2])
            present = ~absent[..., None]
            whole, memory = self.lstm((tokens * present).sum(-2) / present.sum(-2), memory)
            slots = tokens + whole[..., None, :]
            pairs = self.pair(slots[..., None, :] + self.seed(seeds))
            return Encoding(whole, slots, pairs, self.gain(pairs).squeeze(-1)), memory

    def logits(self, features: Encoding, legal: Tensor, affordable: Tensor | None) -> Logits:
        """Compute the logits of every action head.

        GERMINATE is scored by its best legal pair alone, so more pairs do not make it more
        probable.
        """
        assert affordable is not None
        pairs = LOGITS_PER_POINT * features.gains.detach() + self.pair_head(features.pairs)[..., 0]
        is_open = affordable & legal[..., GERMINATE, :, None]
        best = pairs.masked_fill(~is_open, MASKED_LOGIT / 2).amax(-1)  # (..., slots)
        grows = torch.arange(self.op_head.out_features) == GERMINATE
        slots = torch.where(grows[:, None], best[..., None, :], self.slot_head(features.slots).mT)

        def details(slot: Tensor) -> list[Tensor]:
            own = row(features.slots, slot)
            return [row(pairs, slot), *(head(own) for head in self.detail_heads)]

        ops = self.op_head(features.whole) + grows * best.amax(-1, keepdim=True)
        return Logits(ops, lambda op: row(slots, op), details)

    def value(self, features: Encoding, privileged: Tensor) -> Tensor:
        """Estimate the return from the whole model's embedding and the critic-only inputs."""
        return super().value(features.whole, privileged)

    def policy_biases(self) -> list[Tensor]:
        """Return the action-head bias parameters that may get their own learning rate."""
        return [head.get_parameter("bias") for head in (self.op_head, *self.detail_heads)]

    def adjust_scale(self, observations: Tensor) -> None:
        """Update the running statistics that normalise observations, unless they are frozen."""
        if not self.is_fitted:
            self.normalizer.update(observations[observations[..., 1] > 0][:, MARKS:])


def _head(size: int, prior: list[float]) -> nn.Linear:
    head = linear(size, len(prior), gain=0.01)
    head.bias.data = torch.tensor(prior)
    return head
