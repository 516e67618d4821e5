"""A mix of small CNNs on the digits tests `vary_hosts` without the data of `task=assorted`."""

from dataclasses import dataclass, replace

from esper.config import HostConfig
from esper.tasks.images.task import ImageTask


@dataclass(frozen=True)
class DigitsMix:
    source: ImageTask

    def draw_host(self, draw, large):
        channels = [draw.randint(2, 8) for _ in range(3)]
        return HostConfig(channels=channels, kernels=[3, 1, 1], pools=[1, 2, 1])

    def draw_task(self, draw, host, large):
        return replace(self.source, config=replace(self.source.config, host=host))
