"""The one size that a set's images get, and whether the set then fits in memory."""

from collections.abc import Sequence
from statistics import median_low

import torch
import torch.nn.functional as F

from esper.errors import ConfigError
from esper.machine import free_memory, gigabytes
from esper.tasks.images.data import Images

LONGEST_SIDE = 64
COPIES = 3  # as read, as split, and in the file that the workers map
CHUNK = 256


def common_size(sizes: Sequence[tuple[int, int]], wanted: int | None) -> tuple[int, int]:
    """Height and width: the square that is wanted, or else the median, shrunk if it is large."""
    if wanted:
        return wanted, wanted
    height, width = map(median_low, zip(*sizes, strict=True))
    scale = min(1, LONGEST_SIDE / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def resized(splits: Sequence[Images], wanted: int | None) -> list[Images]:
    _, height, width, channels = splits[0].pixels.shape
    size, dtype = common_size([(height, width)], wanted), splits[0].pixels.dtype
    if size == (height, width):
        return list(splits)
    values = sum(map(len, splits)) * size[0] * size[1] * channels
    check_memory(values * dtype.itemsize, "The resized set", "Lower task.image_size")

    def resize(pixels: torch.Tensor) -> torch.Tensor:
        maps = F.interpolate(pixels.permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
        return maps.permute(0, 2, 3, 1).contiguous()

    return [Images(torch.cat(list(map(resize, s.pixels.split(CHUNK)))), s.labels) for s in splits]


def check_memory(size: int, what: str, remedy: str) -> None:
    if COPIES * size > (free := free_memory()):
        raise ConfigError(
            f"{what} is too large for memory: loading it takes {gigabytes(COPIES * size)}, and "
            f"{gigabytes(free)} are free. {remedy}."
        )
