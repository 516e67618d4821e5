"""A task: data, the host that learns it, and the measure of how well it does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.config import TaskConfig
from esper.errors import ConfigError
from esper.kasmina.hosts import CNNHost
from esper.tasks.cifar import data_folder, load_cifar10
from esper.tasks.digits import load_digits
from esper.tasks.images import Batch, Images, gather_augmented, hold_out

# On a CPU, scoring is fastest while a batch's features fit in the core's cache.
SCORING_PIXELS = {"cpu": 64 * 32 * 32, "cuda": 2500 * 32 * 32}


@dataclass(frozen=True)
class Task:
    topology: ClassVar[str] = "cnn"
    config: TaskConfig
    train: Images
    validation: Images
    test: Images
    classes: int
    mean: float
    std: float

    @property
    def device(self) -> torch.device:
        return self.train.pixels.device

    @property
    def batch_size(self) -> int:
        return min(self.config.batch_size, len(self.train))

    @property
    def batches_per_step(self) -> int:
        return self.config.batches_per_step or len(self.train) // self.batch_size

    @property
    def step_validation(self) -> Images:
        return self.validation[: self.config.step_val_size]

    def to(self, device: torch.device) -> "Task":
        train, validation = self.train.to(device), self.validation.to(device)
        return replace(self, train=train, validation=validation, test=self.test.to(device))

    def build_host(self) -> CNNHost:
        host, in_channels = self.config.host, self.train.pixels.size(3)
        return CNNHost(in_channels, self.classes, host.channels, host.kernels, host.pools)

    def training_batches(self, index: Tensor, stream: torch.Generator) -> Iterator[Batch]:
        """Augmented batches of the training images in `index`, (batches, B)."""
        shift = self.config.shift
        offsets = torch.randint(-shift, shift + 1, (*index.shape, 2), generator=stream)
        mirrored = torch.rand(index.shape, generator=stream) < (0.5 if self.config.flip else 0)
        # Drawn on the CPU, so that every device sees the same batches.
        draws = (draw.to(self.device, non_blocking=True) for draw in (index, offsets, mirrored))
        for rows, offset, mirror in zip(*draws, strict=True):
            pixels = gather_augmented(self.train.pixels, rows, offset, mirror)
            yield self._normalised(pixels), self.train.labels[rows]

    def scoring_batches(self, images: Images) -> Iterator[Batch]:
        _, height, width, _ = images.pixels.shape
        size = max(SCORING_PIXELS[self.device.type] // (height * width), 1)
        for pixels, labels in zip(
            images.pixels.split(size), images.labels.split(size), strict=True
        ):
            yield self._normalised(pixels), labels

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(outputs, targets)

    def tally(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """A batch's summed loss, its summed quality and its size, (3,)."""
        loss = F.cross_entropy(outputs.float(), targets, reduction="sum").double()
        points = 100 * (outputs.argmax(1) == targets).sum(dtype=torch.float64)
        return torch.stack([loss, points, torch.full_like(loss, len(targets))])

    def _normalised(self, pixels: Tensor) -> Tensor:
        scaled = pixels.float().sub_(self.mean).mul_(1 / self.std)
        return scaled.permute(0, 3, 1, 2)  # (B, C, H, W), laid out channels last


def load_task(config: TaskConfig) -> Task:
    if config.dataset == "digits":
        train, test = load_digits()
    else:
        train, test = load_cifar10(data_folder(config.data_dir))
    side, halvings = min(train.pixels.shape[1:3]), config.host.pools.count(2)
    if 2**halvings > side:
        raise ConfigError(f"task.host.pools halves an image of {side} pixels {halvings} times.")
    classes = int(train.labels.max()) + 1
    train, validation = hold_out(train, config.val_size)
    sample = train.pixels[:2000].numpy()
    return Task(config, train, validation, test, classes, float(sample.mean()), float(sample.std()))
