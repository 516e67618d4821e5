"""This module undoes what a user's code changes, so that a callback can run it an extra time."""

import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from esper.kasmina.calls import tensors_in

# A longer container or a larger array is taken to be data, and not a running total.
MOST_ITEMS, MOST_VALUES = 2**16, 2**22
_PYTORCHS_OWN = vars(nn.Module()).keys() - {"_buffers"}


def copy_of_batch(batch: Any) -> Any:
    """Return a deep copy of a batch, of any class, for code that may change it."""
    # `deepcopy` alone would copy the whole data set that a batch is a slice of.
    tensors = tensors_in([batch, getattr(batch, "__dict__", ())])
    clones = {
        id(each): each.detach().clone().requires_grad_(each.requires_grad) for each in tensors
    }
    return deepcopy(batch, clones)


@contextmanager
def restoring_random_state(device: torch.device) -> Iterator[None]:
    """Restore the global generators of Python, NumPy and PyTorch at the end of a `with` block."""
    with ExitStack() as undo, torch.random.fork_rng([device] if device.type == "cuda" else []):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        yield


@contextmanager
def restoring_attributes(owners: Iterable[object]) -> Iterator[None]:
    """Restore the attributes of some objects at the end of a `with` block.

    That covers a counter, a tensor that is added to, and a list or a dictionary that collects
    outputs. It does not cover parameters, or what changes inside the items of a list.
    """
    with ExitStack() as undo:
        seen: set[int] = set()
        for owner in owners:
            skipped = _PYTORCHS_OWN if isinstance(owner, nn.Module) else set()
            attributes = vars(owner)
            undo.callback(_refill, attributes, dict(attributes))
            for name in attributes.keys() - skipped:
                _remember(attributes[name], undo, seen)
        yield


def _remember(value: Any, undo: ExitStack, seen: set[int]) -> None:
    """Arrange for `undo` to give a container or an array its present contents back."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, dict) and len(value) <= MOST_ITEMS:
        undo.callback(_refill, value, dict(value))
        for item in value.values():
            _remember(item, undo, seen)
    elif isinstance(value, list | set | deque) and len(value) <= MOST_ITEMS:
        undo.callback(_refill, value, list(value))
    elif type(value) is np.ndarray and value.flags.writeable and value.size <= MOST_VALUES:
        undo.callback(np.copyto, value, value.copy())
    elif type(value) is Tensor and not value.is_inference() and value.numel() <= MOST_VALUES:
        undo.callback(_rewrite, value, value._version, value.detach().clone())


def _refill(container: Any, items: Any) -> None:
    """Give a container its earlier items, unless it still has them, as a frozen one does."""
    is_dict = isinstance(container, dict)
    now, before = (container.values(), items.values()) if is_dict else (container, items)
    if [*map(id, now)] == [*map(id, before)]:
        return
    container.clear()
    if is_dict or isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)


def _rewrite(tensor: Tensor, version: int, values: Tensor) -> None:
    if tensor._version != version:
        tensor.detach().copy_(values)
