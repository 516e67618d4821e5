"""This module defines image classification, with a CNN that fits the images and classes."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from esper.config import HostConfig, TaskConfig
from esper.errors import ConfigError
from esper.kasmina.hosts import CNNHost
from esper.kasmina.kernels.operators import BLOCK, gather
from esper.leyline.measures import Measure
from esper.tasks.batches import send
from esper.tasks.images.data import Images, gather_augmented
from esper.tasks.objective import Objective
from esper.tasks.task import Batch, StoredTask

# On a CPU, scoring is fastest while a batch's features fit in the core's cache.
SCORING_PIXELS, GPU_SCORING_PIXELS = 64 * 32 * 32, 2500 * 32 * 32
FUSED_SCORING_FACTOR = 4  # the fused kernels work in small patches, so fewer calls are better
WIDTH, DOUBLINGS, SMALLEST_SIDE = 8, 4, 4
CLASSES_SHOWN = 100
INPUTS_FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class ImageTask(StoredTask[Images]):
    """This image-classification task supplies normalised batches, and a default CNN to train."""

    classes: tuple[str, ...]
    mean: float
    std: float

    def builtin_host(self) -> CNNHost:
        """Build the default image classifier, a CNN sized by the `task.host` settings."""
        host, (_, height, width, in_channels) = self.config.host, self.train.pixels.shape
        blocks = range(host.blocks)
        channels = host.channels or [(host.width or WIDTH) << min(n, DOUBLINGS) for n in blocks]
        kernels, pools = host.kernels or [3] * host.blocks, _pools(host, min(height, width))
        halvings = pools.count(2)
        positions = (height >> halvings) * (width >> halvings) if host.flatten else None
        sizes = in_channels, len(self.classes), channels, kernels, pools
        built = CNNHost(*sizes, host.norm, positions)
        return built.to(memory_format=torch.channels_last)

    def with_classes(self, count: int, draw: random.Random) -> Self:
        """Return the task with only `count` random classes. The model keeps all of its outputs."""
        if count >= len(self.classes):
            return self
        kept = torch.tensor(
            sorted(draw.sample(range(len(self.classes)), count)), device=self.device
        )
        splits = {name: getattr(self, name) for name in ("train", "validation", "test")}
        return self.with_same_model(**{k: s.of_classes(kept, len(s)) for k, s in splits.items()})

    def host_arguments(self) -> dict[str, int]:
        """Return the data's sizes, which a user's own model may take as constructor arguments."""
        _, height, _, channels = self.train.pixels.shape
        return {"in_channels": channels, "num_classes": len(self.classes), "image_size": height}

    def files_for_use(self) -> dict[str, Any]:
        """Return the content of `inputs.json`, which says how to prepare new images."""
        _, height, width, channels = self.train.pixels.shape
        about = {"shape": [channels, height, width], "mean": self.mean, "std": self.std}
        return {"inputs.json": {"format": INPUTS_FORMAT, **about, "classes": self.classes}}

    def training_batches(self, index: Tensor, stream: torch.Generator) -> Iterator[Batch]:
        """Yield a batch of augmented images and their labels for each row of indices in `index`."""
        shift = self.config.shift
        offsets = torch.randint(-shift, shift + 1, (*index.shape, 2), generator=stream)
        mirrored = torch.rand(index.shape, generator=stream) < (0.5 if self.config.flip else 0)
        # Drawn on the CPU, so that every device sees the same batches.
        draws = (send(draw, self.device) for draw in (index, offsets, mirrored))
        for rows, offset, mirror in zip(*draws, strict=True):
            if self.fused and self.device.type == "cpu":
                images = gather(self.train.pixels, rows, offset, mirror, self.mean, self.std)
            else:
                images = self._normalised(gather_augmented(self.train.pixels, rows, offset, mirror))
            yield self._for_host(images), self.train.labels[rows]

    def scoring_batches(self, split: Images) -> Iterator[Batch]:
        """Yield a whole split in batches, without augmentation."""
        _, height, width, _ = split.pixels.shape
        most = SCORING_PIXELS if self.device.type == "cpu" else GPU_SCORING_PIXELS
        size = max(most // (height * width), 1)
        size = max(FUSED_SCORING_FACTOR * size // BLOCK, 1) * BLOCK if self.fused else size
        for pixels, labels in zip(split.pixels.split(size), split.labels.split(size), strict=True):
            yield self._for_host(self._normalised(pixels)), labels

    def _normalised(self, pixels: Tensor) -> Tensor:
        scaled = pixels.to(torch.float32, copy=True).sub_(self.mean).mul_(1 / self.std)
        return scaled.permute(0, 3, 1, 2)  # (B, C, H, W), laid out channels last

    def _for_host(self, images: Tensor) -> Tensor:
        # A user's host may rely on `view`, which needs the usual layout.
        return images.clone(memory_format=torch.contiguous_format) if self.own_host else images


def image_task(
    config: TaskConfig, train: Images, validation: Images, test: Images, classes: tuple[str, ...]
) -> ImageTask:
    """Build an image-classification task from three splits, normalised by training statistics."""
    _, height, width, channels = train.pixels.shape
    sample = train.pixels[:2000].numpy()
    names = ", ".join(classes[:CLASSES_SHOWN]) + ", ..." * (len(classes) > CLASSES_SHOWN)
    return ImageTask(
        config=config,
        objective=Objective(Measure.ACCURACY),
        summary=f"{len(train):,} training, {len(validation):,} validation and {len(test):,} test "
        f"images of {channels}×{height}×{width}, in {len(classes):,} classes: {names}",
        train=train,
        validation=validation,
        test=test,
        classes=classes,
        mean=float(sample.mean(dtype=float)),
        std=float(sample.std(dtype=float)) or 1.0,
    )


def _pools(host: HostConfig, side: int) -> list[int]:
    if host.pools is None:
        return [2 if side >> (block + 1) >= SMALLEST_SIDE else 1 for block in range(host.blocks)]
    if 2 ** (halvings := host.pools.count(2)) > side:
        raise ConfigError(f"task.host.pools halves an image of {side} pixels {halvings} times.")
    return host.pools
