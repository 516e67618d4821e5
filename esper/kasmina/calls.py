"""How any model is called, and where its answer is, whatever it takes and returns."""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

Inputs = Any  # a tensor, a sequence of positional arguments, or a mapping of keyword arguments


def arguments(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def call(model: Callable[..., Any], inputs: Inputs) -> Any:
    if hasattr(inputs, "_fields") and isinstance(model, nn.Module):  # a named tuple
        inputs = (inputs,) if len(parameter_names(model)) == 1 else inputs
    positional, keywords = arguments(inputs)
    return model(*positional, **keywords)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """In evaluation mode for a while. Each submodule then gets its own mode back."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def parameter_names(module: nn.Module) -> tuple[str, ...]:
    """Those of its `forward` or, if it only wraps another module, of that one's."""
    try:
        names = tuple(inspect.signature(module.forward).parameters)
    except (TypeError, ValueError):  # one that is written in C++ has no signature
        return ()
    inner = list(module.children())
    return parameter_names(inner[0]) if names == ("args", "kwargs") and len(inner) == 1 else names


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same containers, of the same classes, around other tensors."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, tuple | list):
        return _rebuilt(value, [map_tensors(function, item) for item in value])
    if isinstance(value, Mapping):
        mapped = copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = map_tensors(function, item)
        return mapped
    if parts := _fields(value):
        value = copy(value)
        for name, item in parts.items():
            object.__setattr__(value, name, map_tensors(function, item))  # even if it is frozen
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif parts := value if isinstance(value, Mapping) else _fields(value):
        yield from tensors_in(list(parts.values()))


def plain(value: Any) -> Any:
    """With tuples and dictionaries in place of all other containers."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    parts = value if isinstance(value, Mapping) else _fields(value)
    return {key: plain(item) for key, item in parts.items()} if parts else value


def with_batch_size(inputs: Inputs, size: int | None, axis: int = 0) -> Inputs:
    """A copy with the first examples, repeated if there are too few, or with None all of them.

    The first tensor has the batch on `axis`. Another may have it elsewhere, as a recurrent net's
    state does, or not at all, as a causal mask.
    """
    batch = next((each.size(axis) for each in tensors_in(inputs) if each.dim() > axis), None)

    def resized(tensor: Tensor) -> Tensor:
        tensor, axes = tensor.detach(), [n for n in (axis, 1 - axis) if n < tensor.dim()]
        if size and batch and (found := [n for n in axes if tensor.size(n) == batch]):
            # In order, since packed sequences may have to be sorted by length.
            rows = (torch.arange(size, device=tensor.device) % batch).sort().values
            tensor = tensor.index_select(found[0], rows)
        return tensor.clone(memory_format=torch.contiguous_format)

    return map_tensors(resized, inputs)


def features_of(output: Any) -> Any:
    """A submodule's output or, of a tuple, the first part. Of packed sequences, all their rows."""
    if isinstance(output, tuple | list) and output:
        output = output[0]
    if isinstance(output, PackedSequence):
        return output.data
    return output.to_padded_tensor(0.0) if _is_ragged(output) else output


def with_features(output: Any, features: Tensor) -> Any:
    if isinstance(output, tuple | list):
        return _rebuilt(output, [with_features(output[0], features), *output[1:]])
    if _is_ragged(output):
        rows = zip(features, output.unbind(), strict=True)
        return torch.nested.as_nested_tensor([new[: len(old)] for new, old in rows])
    return features


def prediction_of(output: Any) -> Any:
    """A model's output or, where it has several, its logits or else the first."""
    if isinstance(output, Mapping):
        return output["logits"] if "logits" in output else next(iter(output.values()))
    return getattr(output, "logits", features_of(output))


def _rebuilt(like: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    return getattr(like, "_make", type(like))(items)  # a named tuple has its own way


def _fields(value: Any) -> dict[str, Any]:
    if not is_dataclass(value) or isinstance(value, type):
        return {}
    return {
        each.name: getattr(value, each.name) for each in fields(value) if hasattr(value, each.name)
    }


def _is_ragged(output: Any) -> bool:
    """As in an `nn.TransformerEncoder` that evaluates with a padding mask."""
    return isinstance(output, Tensor) and output.is_nested
