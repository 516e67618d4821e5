"""The built-in hosts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from esper.kasmina.pooling import channel_means, max_pool
from esper.leyline.slots import SLOT_ORDER


@dataclass(frozen=True)
class SlotSite:
    """Where a slot sits: on the output of this submodule, which has this many channels."""

    submodule: str
    width: int


@runtime_checkable
class Segmented(Protocol):
    """A host that can run up to a slot, or on from one. The two compose to `forward`."""

    def forward_to_segment(self, slot: str, x: Tensor) -> Tensor: ...

    def forward_from_segment(self, slot: str, h: Tensor) -> Tensor: ...


class ConvBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, pool: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
        self.norm = nn.BatchNorm2d(outputs)
        self.pools = pool == 2

    def forward(self, x: Tensor) -> Tensor:
        h = self.conv(x)
        # Pooling first leaves the norm a quarter of the work.
        return torch.relu_(self.norm(max_pool(h) if self.pools else h))


class CNNHost(nn.Module):
    """Conv blocks, a global average and a linear layer, with slots after three of the blocks."""

    def __init__(
        self,
        in_channels: int,
        classes: int,
        channels: Sequence[int],
        kernels: Sequence[int],
        pools: Sequence[int],
    ) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            map(ConvBlock, [in_channels, *channels], channels, kernels, pools)
        )
        self.head = nn.Linear(channels[-1], classes)
        depths = (0, len(channels) // 2, len(channels) - 1)
        self._depth = dict(zip(SLOT_ORDER, depths, strict=True))
        self.sites = {
            slot: SlotSite(f"blocks.{depth}", channels[depth])
            for slot, depth in self._depth.items()
        }

    def forward(self, x: Tensor) -> Tensor:
        return self._classify(self._through_blocks(x, 0, None))

    def forward_to_segment(self, slot: str, x: Tensor) -> Tensor:
        """The features that leave `slot`, its seed included."""
        return self._through_blocks(x, 0, self._depth[slot] + 1)

    def forward_from_segment(self, slot: str, h: Tensor) -> Tensor:
        return self._classify(self._through_blocks(h, self._depth[slot] + 1, None))

    def _through_blocks(self, h: Tensor, start: int, stop: int | None) -> Tensor:
        for block in list(self.blocks)[start:stop]:
            h = block(h)
        return h

    def _classify(self, h: Tensor) -> Tensor:
        logits: Tensor = self.head(channel_means(h))  # (B, classes)
        return logits
