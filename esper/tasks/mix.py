"""This module draws a random model and task for each group of training runs (`vary_hosts`).

One architecture in five is held out from training, for evaluation.
"""

import random
import zlib
from dataclasses import dataclass
from typing import Any, Protocol

from esper.config import HostConfig
from esper.tasks.assorted.mix import AssortedTask, Host
from esper.tasks.task import StoredTask, Task

LARGE_SHARE = 1 / 3
FEWER_SLOTS_SHARE = 0.1  # a user's model may have only one or two
HELD_OUT_ONE_IN = 5


class Mix(Protocol):
    """This is the interface for sampling random model architectures, and data to train each on."""

    def draw_host(self, draw: random.Random, large: bool) -> Any:
        """Draw a random architecture; if `large`, one with little to gain from added capacity."""

    def draw_task(self, draw: random.Random, host: Any, large: bool) -> StoredTask[Any]:
        """Draw the data and the training settings for an architecture."""


@dataclass(frozen=True)
class Variant:
    """This is one randomly drawn training setup: a model with its data, and a run length."""

    task: StoredTask[Any]
    large: bool  # already big enough for its task
    episode_length: int
    slots: int  # how many of the enabled ones it has, counted from the last


def mix_of(task: Task) -> Mix:
    """Return a task's sampler of random model architectures and data sets."""
    assert isinstance(task, AssortedTask)
    return task.mix


def draw_variant(mix: Mix, rng_seed: int, longest_episode: int, held_out: bool) -> Variant:
    """Sample a model, its data and a run length; `held_out` picks evaluation-only models."""
    draw = random.Random(rng_seed)
    large = draw.random() < LARGE_SHARE
    while is_held_out(host := mix.draw_host(draw, large)) != held_out:
        pass
    shortest = max(1, round(longest_episode * 0.4))
    length = round(draw.triangular(shortest, longest_episode, shortest))
    slots = draw.randint(1, 2) if draw.random() < FEWER_SLOTS_SHARE else 3
    return Variant(mix.draw_task(draw, host, large), large, length, slots)


def is_held_out(host: HostConfig | Host) -> bool:
    """Tell whether an architecture is reserved for evaluating the policy, and never trained on.

    Only its layers' shapes count, so that no near copy of it is ever trained on.
    """
    model = host.model if isinstance(host, Host) else host
    names = "width", "depth", "channels", "kernels", "mlp_ratio", "widths"
    shapes = tuple(getattr(model, name) for name in names if hasattr(model, name))
    return zlib.crc32(repr(shapes).encode()) % HELD_OUT_ONE_IN == 0
