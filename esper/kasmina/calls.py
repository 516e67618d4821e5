"""How any model is called, and where its answer is, whatever it takes and returns."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

Inputs = Any  # a tensor, a sequence of positional arguments, or a mapping of keyword arguments


def arguments(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return (tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)), {}


def call(model: Callable[..., Any], inputs: Inputs) -> Any:
    positional, keywords = arguments(inputs)
    return model(*positional, **keywords)


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


def with_batch_size(inputs: Inputs, size: int) -> Inputs:
    """A copy with the first examples, repeated if there are too few."""

    def resized(tensor: Tensor) -> Tensor:
        if not tensor.dim():
            return tensor
        rows = tensor.detach()[torch.arange(size) % len(tensor)]
        return rows.clone(memory_format=torch.contiguous_format)

    return map_tensors(resized, inputs)


def features_of(output: Any) -> Any:
    """A submodule's output or, of a tuple, the first part."""
    if isinstance(output, tuple | list) and output:
        output = output[0]
    return output.to_padded_tensor(0.0) if _is_ragged(output) else output


def with_features(output: Any, features: Tensor) -> Any:
    if isinstance(output, tuple | list):
        rebuild = getattr(output, "_make", type(output))  # a named tuple has its own way
        return rebuild([with_features(output[0], features), *output[1:]])
    if _is_ragged(output):
        rows = zip(features, output.unbind(), strict=True)
        return torch.nested.as_nested_tensor([new[: len(old)] for new, old in rows])
    return features


def prediction_of(output: Any) -> Any:
    """A model's output or, where it has several, its logits or else the first."""
    if isinstance(output, Mapping):
        return output["logits"] if "logits" in output else next(iter(output.values()))
    return getattr(output, "logits", features_of(output))


def _is_ragged(output: Any) -> bool:
    """As in an `nn.TransformerEncoder` that evaluates with a padding mask."""
    return isinstance(output, Tensor) and output.is_nested
