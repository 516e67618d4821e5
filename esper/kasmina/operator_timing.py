"""Prices an operator that has no formula by its time, against that of a matrix product."""

import math
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from esper.kasmina.calls import map_tensors, tensors_in
from esper.seeding import seeded

REPEATS = 5  # the quickest counts, since a busy machine only ever adds time
# Each call is timed once in a process, so that a model and its twin get the same price.
_FLOPS: dict[tuple[object, ...], float] = {}


def timed_flops(func: Callable[..., Any], args: Any, kwargs: Any, output: Any) -> float:
    """Give the FLOPs that a matrix product does in the time that this call takes.

    The result is rounded to a power of two, so that other processes usually find the same.
    """
    key = func, tuple(map(_signature, tree_leaves((args, kwargs, output))))
    if key not in _FLOPS:
        device = next(tensors_in((args, kwargs)), torch.empty(0)).device
        with torch.no_grad(), seeded(0):
            args, kwargs = map_tensors(Tensor.clone, (args, kwargs))  # it may write to them
            overhead, flops_per_second = _speed(device)
            seconds = _seconds(partial(func, *args, **kwargs), device) - overhead
        _FLOPS[key] = 2.0 ** round(math.log2(max(seconds * flops_per_second, 1)))
    return _FLOPS[key]


def _signature(value: Any) -> object:
    """Give what a call's time depends on, and what a copy of the model has too."""
    if isinstance(value, Tensor):
        return value.numel() if value.is_nested else value.shape, value.dtype, value.device
    return value if isinstance(value, int | str) else type(value)


@cache
def _speed(device: torch.device) -> tuple[float, float]:
    """Measure the seconds that any call takes on a device, and its FLOPs in a second."""
    size = 256 if device.type in ("cpu", "meta") else 2048
    matrix = torch.ones(size, size, device=device)
    overhead = _seconds(partial(torch.ops.aten.neg.default, matrix[0, :1]), device)
    return overhead, 2 * size**3 / _seconds(partial(torch.mm, matrix, matrix), device)


def _seconds(function: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def once() -> float:
        started = now()
        function()
        return now() - started

    return min(once() for _ in range(REPEATS))
