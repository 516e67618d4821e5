"""Many small CNNs on many small image tasks, for a policy that has to read its host."""

import random
from dataclasses import dataclass, replace

import torch

from esper.config import HostConfig, TaskConfig
from esper.tasks.images.data import resized
from esper.tasks.images.loading import digits
from esper.tasks.images.task import ImageTask, image_task

SIDES = (8, 16)
VALIDATION, STEP_VALIDATION, TEST = 500, 100, 2000  # at most


@dataclass(frozen=True)
class ImageMix:
    sources: tuple[ImageTask, ...]  # the digits, then the run's own images at each of SIDES

    @classmethod
    def around(cls, task: ImageTask) -> "ImageMix":
        sources = [digits(TaskConfig("digits", val_size=360, flip=False, shift=0))]
        for side in SIDES:
            splits = task.train[:20_000], task.validation, task.test
            train, validation, test = resized(splits, side)
            config = replace(task.config, shift=0)
            sources.append(image_task(config, train, validation, test, task.classes))
        return cls(tuple(sources))

    def draw_host(self, draw: random.Random, large: bool) -> HostConfig:
        depth = draw.choice((3, 3, 4, 5))
        halved = draw.sample(range(3), draw.randint(1, 2))
        if large:
            channels = [draw.choice((16, 24, 32, 40)) for _ in range(depth)]
            channels[-1] = draw.choice((32, 40, 48))
            kernels, halved = [draw.choice((3, 3, 5)) for _ in channels], sorted({0, *halved})[:2]
        else:
            width, growth = draw.choice((4, 6, 8, 12, 16)), draw.choice((1, 1.5, 2))
            channels = [min(round(width * growth**block), 32) for block in range(depth)]
            if draw.random() < 0.4:  # one stage is the bottleneck
                channels[draw.randrange(depth)] = draw.randint(2, 4)
            blind = draw.choice((0, 0.3, 0.6, 1))
            kernels = [1 if draw.random() < blind else draw.choice((3, 3, 5)) for _ in channels]
        pools = [2 if block in halved else 1 for block in range(depth)]
        norm = large or draw.random() < 0.75
        return HostConfig(channels=channels, kernels=kernels, pools=pools, norm=norm)

    def draw_task(self, draw: random.Random, host: HostConfig, large: bool) -> ImageTask:
        """A large host gets the digits, and learns nearly all of them by itself."""
        source = self.sources[0] if large else draw.choices(self.sources, (5, 3, 1))[0]
        every = range(len(source.classes))
        count = len(every) if source is self.sources[0] else draw.choice((2, 4, 10))
        kept = torch.tensor(sorted(draw.sample(every, min(count, len(every)))))
        optimizer, lr = draw.choice((("sgd", 0.05 if host.norm else 0.02), ("adamw", 0.01)))
        config = replace(
            source.config,
            host=host,
            batches_per_step=draw.choice((4, 6, 8)),
            step_val_size=STEP_VALIDATION,
            optimizer=optimizer,
            lr=lr,
        )
        train = source.train.of_classes(kept, draw.choice((500, 1000, 4000)))
        validation = source.validation.of_classes(kept, VALIDATION)
        names = tuple(source.classes[number] for number in kept)
        return image_task(config, train, validation, source.test.of_classes(kept, TEST), names)
