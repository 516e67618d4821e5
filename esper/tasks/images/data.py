"""This module holds labelled images in tensors, and resizes and augments them in bulk."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median_low

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.errors import ConfigError
from esper.machine import free_memory, gigabytes

LONGEST_SIDE = 64
COPIES = 3  # as read, as split, and in the file that the workers map
CHUNK = 256


@dataclass(frozen=True)
class Images:
    """This class holds a set of images and their class labels."""

    pixels: Tensor  # (N, H, W, C), uint8 or float32
    labels: Tensor  # (N,), int64

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | Tensor) -> "Images":
        return Images(self.pixels[index], self.labels[index])

    def to(self, device: torch.device) -> "Images":
        """Return the images and labels on a device."""
        return Images(self.pixels.to(device), self.labels.to(device))

    def of_classes(self, kept: Tensor, most: int) -> "Images":
        """Return up to `most` images of the classes in `kept`, with labels renumbered from 0."""
        chosen = self[torch.isin(self.labels, kept).nonzero()[:most, 0]]
        return Images(chosen.pixels, torch.searchsorted(kept, chosen.labels))


def hold_out(images: Images, size: int) -> tuple[Images, Images]:
    """Split images at random, reproducibly, into a training set and a held-out set of `size`."""
    if size > len(images) - 2:
        raise ConfigError(
            f"task.val_size must be at most {len(images) - 2:,}, so that some of the "
            f"{len(images):,} images are left to train on; got {size:,}."
        )
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
    return images[order[size:]], images[order[:size]]


def gather_augmented(pixels: Tensor, index: Tensor, offsets: Tensor, mirrored: Tensor) -> Tensor:
    """Return a batch of the images at `index`, augmented with the given shifts and mirrorings.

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


def common_size(sizes: Sequence[tuple[int, int]], wanted: int | None) -> tuple[int, int]:
    """Return the height and width to resize all images to: `wanted`, or their capped median."""
    if wanted:
        return wanted, wanted
    height, width = map(median_low, zip(*sizes, strict=True))
    scale = min(1, LONGEST_SIDE / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def resized(splits: Sequence[Images], wanted: int | None) -> list[Images]:
    """Return the splits with images resized to `wanted` pixels square, or shrunk if too large."""
    _, height, width, channels = splits[0].pixels.shape
    size, dtype = common_size([(height, width)], wanted), splits[0].pixels.dtype
    if size == (height, width):
        return list(splits)
    values = sum(map(len, splits)) * size[0] * size[1] * channels
    check_memory(values * dtype.itemsize, "The resized set", "Lower task.image_size")
    chunks = ([resize(chunk, size) for chunk in split.pixels.split(CHUNK)] for split in splits)
    return [Images(torch.cat(own), split.labels) for own, split in zip(chunks, splits, strict=True)]


def resize(pixels: Tensor, size: tuple[int, int]) -> Tensor:
    """Return images of the shape (N, H, W, C) with another height and width."""
    maps = F.interpolate(pixels.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
    return maps.permute(0, 2, 3, 1).contiguous()


def check_memory(size: int, what: str, remedy: str) -> None:
    """Raise a `ConfigError` if loading `size` bytes of images would exhaust the memory."""
    if COPIES * size > (free := free_memory()):
        raise ConfigError(
            f"{what} is too large for memory: loading it takes {gigabytes(COPIES * size)}, and "
            f"{gigabytes(free)} are free. {remedy}."
        )
