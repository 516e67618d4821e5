"""A categorical distribution over the legal values only."""

import torch
from torch import Tensor

from esper.leyline.stages import InvalidStateMachineError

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
