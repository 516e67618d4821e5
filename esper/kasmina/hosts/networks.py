"""This module has Esper's built-in models: a CNN image classifier and a causal transformer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.kasmina.hosts.layers import Attention, Residual, channel_means, max_pool, mlp
from esper.leyline.slots import SLOT_ORDER, SlotSite


class SegmentedHost(nn.Module, ABC):
    """This is the base class of networks that can be run up to, or onwards from, a chosen block."""

    def __init__(self, blocks: Iterable[nn.Module], widths: Sequence[int], layout: str) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        depths = (0, len(widths) // 2, len(widths) - 1)
        self._depth = dict(zip(SLOT_ORDER, depths, strict=True))
        self.sites = {
            slot: SlotSite(f"blocks.{depth}", widths[depth], layout)
            for slot, depth in self._depth.items()
        }

    def forward(self, x: Tensor) -> Tensor:
        """Run the whole network, and return its logits."""
        return self._logits(self._through_blocks(self._embed(x), 0, None))

    def forward_to_segment(self, slot: str, x: Tensor) -> Tensor:
        """Run the network up to and including the block named by `slot`, and return its output."""
        return self._through_blocks(self._embed(x), 0, self._depth[slot] + 1)

    def forward_from_segment(self, slot: str, h: Tensor) -> Tensor:
        """Run the layers after the block named by `slot` on its output `h`; return the logits."""
        return self._logits(self._through_blocks(h, self._depth[slot] + 1, None))

    def _through_blocks(self, h: Tensor, start: int, stop: int | None) -> Tensor:
        for block in list(self.blocks)[start:stop]:
            h = block(h)
        return h

    def _embed(self, x: Tensor) -> Tensor:
        return x

    @abstractmethod
    def _logits(self, h: Tensor) -> Tensor: ...


class ConvBlock(nn.Module):
    """This block is a convolution, an optional max pool and batch norm, and a ReLU."""

    def __init__(self, inputs: int, outputs: int, kernel: int, pool: int, norm: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=not norm)
        self.norm = nn.BatchNorm2d(outputs) if norm else nn.Identity()
        self.pools = pool == 2
        if not norm:  # with the default initialisation, activations shrink in each block
            nn.init.kaiming_normal_(self.conv.weight)

    def forward(self, x: Tensor) -> Tensor:
        """Apply the convolution, any pooling and batch norm, and the ReLU."""
        h = self.conv(x)
        # Pooling first leaves the norm a quarter of the work.
        return torch.relu_(self.norm(max_pool(h) if self.pools else h))


class CNNHost(SegmentedHost):
    """This image classifier has convolutional blocks, a global average and a linear layer.

    Given the `positions` of the last block's map, it flattens that map and does not average it.
    """

    def __init__(
        self,
        in_channels: int,
        classes: int,
        channels: Sequence[int],
        kernels: Sequence[int],
        pools: Sequence[int],
        norm: bool = True,
        positions: int | None = None,
    ) -> None:
        block = partial(ConvBlock, norm=norm)
        blocks = map(block, [in_channels, *channels], channels, kernels, pools)
        super().__init__(blocks, channels, "2d")
        self.head = nn.Linear(channels[-1] * (positions or 1), classes)
        self._flattens = positions is not None

    def adapt(self, seed: nn.Module) -> None:
        """Convert a newly added module to the channels-last memory format that this CNN uses."""
        seed.to(memory_format=torch.channels_last)

    def _logits(self, h: Tensor) -> Tensor:
        logits: Tensor = self.head(h.flatten(1) if self._flattens else channel_means(h))
        return logits


class TransformerBlock(nn.Sequential):
    """This pre-norm block has causal self-attention and, unless `mlp_ratio` is 0, an MLP."""

    def __init__(self, width: int, heads: int, mlp_ratio: int) -> None:
        super().__init__(Residual(nn.LayerNorm(width), Attention(width, heads)))
        if mlp_ratio:
            self.append(Residual(nn.LayerNorm(width), *mlp(width, mlp_ratio * width)))


class TransformerHost(SegmentedHost):
    """This is a GPT-style transformer language model, with tied input and output embeddings."""

    def __init__(
        self, vocab_size: int, context: int, width: int, depth: int, heads: int, mlp_ratio: int = 4
    ) -> None:
        blocks = (TransformerBlock(width, heads, mlp_ratio) for _ in range(depth))
        super().__init__(blocks, [width] * depth, "tokens_causal")
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.norm = nn.LayerNorm(width)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.5 / width**0.5)

    def _embed(self, x: Tensor) -> Tensor:
        h: Tensor = self.tokens(x) + self.positions.weight[: x.size(1)]  # (B, T, width)
        # The embedding is scaled for the output layer, which is too small for the first block.
        return h * math.sqrt(h.size(2))

    def _logits(self, h: Tensor) -> Tensor:
        return F.linear(self.norm(h), self.tokens.weight)  # (B, T, vocabulary)
