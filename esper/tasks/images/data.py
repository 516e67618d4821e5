"""Labelled images held once, and turned into batches without per-image Python."""

from dataclasses import dataclass

import torch
from torch import Tensor

from esper.errors import ConfigError


@dataclass(frozen=True)
class Images:
    pixels: Tensor  # (N, H, W, C), uint8 or float32
    labels: Tensor  # (N,), int64

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | Tensor) -> "Images":
        return Images(self.pixels[index], self.labels[index])

    def to(self, device: torch.device) -> "Images":
        return Images(self.pixels.to(device), self.labels.to(device))

    def of_classes(self, kept: Tensor, most: int) -> "Images":
        """The first `most` of them, with the classes numbered anew. `kept` is sorted."""
        chosen = self[torch.isin(self.labels, kept).nonzero()[:most, 0]]
        return Images(chosen.pixels, torch.searchsorted(kept, chosen.labels))


def hold_out(images: Images, size: int) -> tuple[Images, Images]:
    """Split into the rest and `size` images, the same ones in every run."""
    if size > len(images) - 2:
        raise ConfigError(
            f"task.val_size must be at most {len(images) - 2:,}, so that some of the "
            f"{len(images):,} images are left to train on; got {size:,}."
        )
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images[order[size:]], images[order[:size]]


def gather_augmented(pixels: Tensor, index: Tensor, offsets: Tensor, mirrored: Tensor) -> Tensor:
    """Pick, shift and mirror images in one gather. Edge pixels fill what a shift uncovers.

    `index` and `mirrored` are (B,), `offsets` is (B, 2), and the result is (B, H, W, C).
    """
    _, height, width, channels = pixels.shape
    rows = torch.arange(height, device=pixels.device) + offsets[:, :1]  # (B, H)
    columns = torch.arange(width, device=pixels.device) + offsets[:, 1:]  # (B, W)
    columns = torch.where(mirrored[:, None], columns.flip(1), columns).clamp_(0, width - 1)
    row_starts = (index[:, None] * height + rows.clamp_(0, height - 1)) * width
    sources = row_starts[:, :, None] + columns[:, None, :]  # (B, H, W)
    gathered = pixels.view(-1, channels).index_select(0, sources.flatten())
    return gathered.view(-1, height, width, channels)
