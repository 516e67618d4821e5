"""Keeps the modules added to a model identical across the processes of a distributed run.

`DistributedDataParallel` ignores parameters that are added after it wraps a model, so the seeds'
gradients are averaged here.
"""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from esper.errors import ConfigError
from esper.kasmina.seeds.seed import Seed

T = TypeVar("T")
IGNORED = "_ddp_params_and_buffers_to_ignore"


class Ranks:
    """Synchronises a model's added modules across distributed ranks, through collective calls."""

    def __init__(self, host: nn.Module, group: "dist.ProcessGroup | None") -> None:
        self._host, self._group = host, group
        self.size, self.is_first = dist.get_world_size(group), dist.get_rank(group) == 0
        self._hooks: dict[Tensor, RemovableHandle] = {}
        self._has_new_gradients = False
        self._users_ignored = list(getattr(host, IGNORED, []))

    def gather(self, value: T) -> list[T]:
        """Gather a value from every distributed process, and return the list in rank order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    def mean(self, *values: float) -> list[float]:
        """Return each value averaged over all the distributed processes."""
        return [sum(column) / self.size for column in zip(*self.gather(values), strict=True)]

    def share_statistics(self, seeds: Iterable[Seed]) -> None:
        """Broadcast the added modules' buffers from rank 0, as DDP does for the model's."""
        for buffer in (buffer for seed in seeds for buffer in seed.buffers()):
            dist.broadcast(buffer, group=self._group, group_src=0)

    def check_same_host(self) -> None:
        """Raise an error if the distributed processes hold different model weights."""
        weight = next((each for each in self._host.parameters() if each.requires_grad), None)
        if weight is not None and len(set(self.gather(repr(weight.sum().item())))) > 1:
            raise ConfigError(
                "The ranks hold different weights. Train through DistributedDataParallel or, for a "
                "model on each rank, give attach a process_group of that rank alone."
            )

    def check_same_action(self, action: object) -> None:
        """Raise an error if the policy chose different actions on different ranks."""
        if len(set(actions := self.gather(repr(action)))) > 1:
            raise ConfigError(
                f"The policy chose differently on the ranks: {actions}. "
                "Its choices must depend only on what it is shown."
            )

    def average_gradients_of(self, seeds: Sequence[Seed]) -> None:
        """Install hooks that average just these added modules' gradients over the ranks.

        That happens as `backward` ends, and so before any clipping.
        """
        for hook in self._hooks.values():
            hook.remove()
        grown = dict.fromkeys(each for seed in seeds for each in seed.parameters())
        self._hooks = {
            each: each.register_post_accumulate_grad_hook(self._on_gradient)
            for each in grown
            if each.requires_grad
        }
        # A wrapper that is built later would go on expecting a seed that has been pruned.
        named = [*self._host.named_parameters(), *self._host.named_buffers()]
        buffers = {each for seed in seeds for each in seed.buffers()}
        names = [name for name, each in named if each in grown or each in buffers]
        setattr(self._host, IGNORED, self._users_ignored + names)

    def _on_gradient(self, _parameter: Tensor) -> None:
        self._has_new_gradients = True
        torch.autograd.Variable._execution_engine.queue_callback(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        if not self._has_new_gradients:
            return
        self._has_new_gradients = False
        gradients = [each.grad for each in self._hooks if each.grad is not None]
        flat = torch.cat([each.flatten() for each in gradients]) / self.size
        dist.all_reduce(flat, group=self._group)
        means = flat.split([each.numel() for each in gradients])
        for gradient, mean in zip(gradients, means, strict=True):
            gradient.copy_(mean.view_as(gradient))


def ranks_of(model: nn.Module, host: nn.Module, group: "dist.ProcessGroup | None") -> Ranks | None:
    """Return a helper that syncs added modules across distributed ranks, or None in one process."""
    if not (dist.is_available() and dist.is_initialized()):
        return None
    wrappers = (each for each in model.modules() if isinstance(each, DistributedDataParallel))
    group = group or next((each.process_group for each in wrappers), None)
    return Ranks(host, group) if dist.get_world_size(group) > 1 else None
