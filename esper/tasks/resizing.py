"""Rebuilds a task's built-in model at another width and depth, as a baseline without growth."""

from dataclasses import dataclass, replace

from esper.config import HostConfig
from esper.kasmina.hosts import ConvBlock
from esper.tasks.custom import TensorTask
from esper.tasks.images.task import ImageTask
from esper.tasks.task import StoredTask, Task


@dataclass(frozen=True)
class Resize:
    """Describes how to resize a model: a width multiplier, and extra blocks to append."""

    widening: float = 1.0
    more_blocks: tuple[int, ...] = ()  # in a CNN, their widths, in multiples of the last block's
    flattens: bool = False  # a CNN's head reads the whole last map, and not its average


def can_resize(task: Task) -> bool:
    """Tell whether the task's model is a built-in one, the only kind that can be resized."""
    is_built_in = isinstance(task, StoredTask) and not isinstance(task, TensorTask)
    return is_built_in and task.config.host.is_built_in


def resized(task: Task, size: Resize) -> Task:
    """Return the task with its built-in model widened or deepened as `size` says."""
    host = _cnn(task, size) if isinstance(task, ImageTask) else _of_one_width(task, size)
    return replace(task, config=replace(task.config, host=host))


def _cnn(task: ImageTask, size: Resize) -> HostConfig:
    """Return a resized CNN's settings. New blocks have the last one's kernel, and do not pool."""
    blocks = [block for block in task.builtin_host().blocks if isinstance(block, ConvBlock)]
    channels = [block.conv.out_channels for block in blocks]
    kernels = [block.conv.kernel_size[0] for block in blocks]
    channels += [channels[-1] * times for times in size.more_blocks]
    more = len(size.more_blocks)
    return HostConfig(
        channels=[max(round(each * size.widening), 1) for each in channels],
        kernels=kernels + kernels[-1:] * more,
        pools=[1 + block.pools for block in blocks] + [1] * more,
        norm=task.config.host.norm,
        flatten=size.flattens or task.config.host.flatten,
    )


def _of_one_width(task: Task, size: Resize) -> HostConfig:
    host, width = task.config.host, next(iter(task.sites.values())).width
    width = max(round(width * size.widening / host.heads), 1) * host.heads
    return replace(host, width=width, depth=host.blocks + len(size.more_blocks))
