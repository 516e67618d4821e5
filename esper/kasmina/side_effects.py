"""This module undoes what a user's code changes, so that Esper can run it an extra time."""

import gc
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from logging import Logger
from queue import Queue
from threading import Thread
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from esper.kasmina.calls import tensors_in

# A longer container or a larger array is taken to be data, and not a running total.
MOST_ITEMS, MOST_VALUES = 2**16, 2**22
# The search for random generators follows this many references, through containers this short.
DEEPEST, WIDEST = 8, 2**10
_FRAMEWORKS_OWN = {*vars(nn.Module()), "_trainer"}  # the last is Lightning's
_HOOKS = [name for name in vars(nn.Module()) if "_hooks" in name]
_OPAQUE = (Tensor, ModuleType, Logger, Queue, Thread, Optimizer)
_NO_TOTALS = (*_OPAQUE, nn.Module, DataLoader, Dataset)


def copy_of_batch(batch: Any) -> Any:
    """Return a deep copy of a batch, of any class, for code that may change it."""
    # `deepcopy` alone would copy the whole data set that a batch is a slice of.
    tensors = tensors_in([batch, getattr(batch, "__dict__", ())])
    clones = {
        id(each): each.detach().clone().requires_grad_(each.requires_grad) for each in tensors
    }
    return deepcopy(batch, clones)


@contextmanager
def leaving_no_trace(model: nn.Module, *others: object) -> Iterator[None]:
    """Restore all generators, and the attributes of a model and `others`, after a `with` block."""
    owners = [*model.modules(), *others]
    device = next(model.parameters()).device
    with restoring_attributes(owners), restoring_random_state(device, owners):
        yield


@contextmanager
def restoring_random_state(device: torch.device, users: Iterable[object] = ()) -> Iterator[None]:
    """Restore the global generators, and those that `users` refer to, after a `with` block."""
    with ExitStack() as undo, torch.random.fork_rng([device] if device.type == "cuda" else []):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for each in _reachable(users):
            _remember_generator(each, undo)
        yield


def _remember_generator(value: Any, undo: ExitStack) -> None:
    """Arrange for `undo` to give a value its present state back, if it is a random generator."""
    kind = type(value)  # `isinstance` would run the code of a proxy
    if torch.Generator in kind.__mro__ or kind is np.random.RandomState:
        undo.callback(value.set_state, value.get_state())
    elif kind is np.random.Generator:
        undo.callback(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif kind is random.Random:
        undo.callback(value.setstate, value.getstate())
    elif hasattr(kind, "create_rng") and vars(value).get("generator", 0) is None:
        undo.callback(setattr, value, "generator", None)  # a Transformers collator makes it late


def _reachable(roots: Iterable[object]) -> Iterable[Any]:
    """Return some objects, and whatever they refer to directly or through a few others."""
    found = {id(each): each for each in roots}
    latest = found.copy()
    for _ in range(DEEPEST):
        held = (each for holder in latest.values() for each in _references_of(holder))
        latest = {id(each): each for each in held if id(each) not in found}
        found |= latest
    return found.values()


def _references_of(value: Any) -> list[Any]:
    """Return an object's attributes and items, or the variables that a user's function reads."""
    kind = type(value)
    if issubclass(kind, _OPAQUE) or (issubclass(kind, type) and _is_a_librarys(value)):
        return []
    if kind is FunctionType:
        names = () if _is_a_librarys(value) else value.__code__.co_names
        return [value.__closure__, value.__defaults__, *map(value.__globals__.get, names)]
    return held if len(held := gc.get_referents(value)) <= WIDEST else []


def _is_a_librarys(code: Any) -> bool:
    package = str(getattr(code, "__module__", "")).partition(".")[0]
    file = str(getattr(sys.modules.get(package), "__file__", ""))
    return package == "esper" or package in sys.stdlib_module_names or "-packages" in file


@contextmanager
def restoring_attributes(owners: Iterable[object]) -> Iterator[None]:
    """Restore the attributes of some objects, and of their helper objects, after a `with` block.

    That covers a counter, a tensor that is added to, a list or a dictionary that collects outputs,
    and hooks. It does not cover weights, or what changes inside the items of a list. A module that
    builds its weights in the block stays as it then is, and so do the hooks on its layers.
    """
    with ExitStack() as undo:
        by_id = {id(owner): owner for owner in owners}
        seen, built = set(by_id), list[nn.Module]()
        _remember_hooks([e for e in by_id.values() if isinstance(e, nn.Module)], undo, built)
        for owner in by_id.values():
            if isinstance(owner, nn.Module):
                _remember_module(owner, undo, seen, built)
            else:
                _remember(getattr(owner, "__dict__", None), undo, seen)
        yield


def _remember_hooks(modules: list[nn.Module], undo: ExitStack, built: list[nn.Module]) -> None:
    """Arrange for `undo` to restore the modules' hooks, except within those that are then `built`.

    A model may install hooks on its first call and set a flag, as Transformers does to record
    `hidden_states`. If only the flag were restored, the next call would install them again.
    """
    tables = ((module, vars(module).get(name)) for module in modules for name in _HOOKS)
    before = [(module, hooks, dict(hooks)) for module, hooks in tables if isinstance(hooks, dict)]

    def restore() -> None:
        kept = {id(layer) for module in built for layer in module.modules()}
        for module, hooks, items in before:
            if id(module) not in kept:
                _refill(hooks, items)

    undo.callback(restore)


def _remember_module(
    module: nn.Module, undo: ExitStack, seen: set[int], built: list[nn.Module]
) -> None:
    """Arrange for `undo` to restore a module, or to add it to `built` if it gains weights."""
    attributes, weights = vars(module), list(module.parameters(recurse=False))
    buffers = list(module.buffers(recurse=False))
    if any(map(is_lazy, weights + buffers)):
        built.append(module)
        return
    parts, own = len(module._modules) + len(module._parameters), ExitStack()

    def restore_unless_built() -> None:
        if len(module._modules) + len(module._parameters) <= parts:
            own.close()
        else:
            built.append(module)

    undo.callback(restore_unless_built)
    own.callback(_refill, attributes, dict(attributes))
    if isinstance(module._buffers, dict):  # a scripted module's is not
        own.callback(_refill, module._buffers, dict(module._buffers))
    counters = [each for each in weights if each.numel() == 1 and not each.requires_grad]
    for tensor in buffers + counters:
        _remember_tensor(tensor, own)
    for name in attributes.keys() - _FRAMEWORKS_OWN:
        _remember(attributes[name], own, seen)


def _remember(value: Any, undo: ExitStack, seen: set[int], in_helper: bool = False) -> None:
    """Arrange for `undo` to give a container, an array or a helper its present contents back."""
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, dict) and len(value) <= MOST_ITEMS:
        undo.callback(_refill, value, dict(value))
        for item in value.values():
            _remember(item, undo, seen, in_helper)
    elif isinstance(value, list | set | deque) and len(value) <= MOST_ITEMS:
        undo.callback(_refill, value, list(value))
    elif type(value) is np.ndarray and value.flags.writeable and value.size <= MOST_VALUES:
        undo.callback(np.copyto, value, value.copy())
    elif type(value) is Tensor and value.numel() <= MOST_VALUES:
        _remember_tensor(value, undo)
    elif not (in_helper or isinstance(value, _NO_TOTALS)):  # such as a running mean
        _remember(getattr(value, "__dict__", None), undo, seen, in_helper=True)


def _remember_tensor(tensor: Tensor, undo: ExitStack) -> None:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    if is_plain and not (tensor.is_inference() or tensor.is_meta or tensor.is_nested):
        undo.callback(_rewrite, tensor, tensor.detach().clone())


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


def _rewrite(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor its earlier values. Its version would not show a change through `.data`."""
    if tensor.shape != values.shape:
        tensor.data = values
    elif not torch.equal(tensor, values):
        tensor.data.copy_(values)
