"""How any model is called, and where its answer is, whatever it takes and returns."""

import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from copy import copy
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

Inputs = Any  # a tensor, a sequence of positional arguments, or a mapping of keyword arguments
TensorPath = tuple[Hashable, ...]  # the positions, keys and fields that lead to a tensor
PACKED_SIZES = PackedSequence, "batch_sizes"  # in a path; PyTorch keeps these on the CPU
LENGTH_TYPES = torch.int64, torch.int32


def arguments(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    are_several = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
    return (tuple(inputs) if are_several else (inputs,)), {}


def call(model: Callable[..., Any], inputs: Inputs) -> Any:
    if hasattr(inputs, "_fields") and isinstance(model, nn.Module):  # a named tuple
        inputs = (inputs,) if len(parameter_names(model)) == 1 else inputs
    positional, keywords = arguments(inputs)
    return model(*positional, **keywords)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode for a while, and then each submodule back in its own mode.

    That goes through their `train()`, in which some do work, as LoRA layers that merge weights do.
    """
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():  # parents first, since they set their children too
            if module.training != mode:
                module.train(mode)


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
    return map_with_paths(lambda _path, tensor: function(tensor), value)


def map_with_paths(
    function: Callable[[TensorPath, Tensor], Any], value: Any, path: TensorPath = ()
) -> Any:
    """Do as `map_tensors` does, with a function that is also told where each tensor is."""
    if isinstance(value, Tensor):
        return function(path, value)
    if isinstance(value, PackedSequence):
        steps = (0, PACKED_SIZES, 2, 3)
        pairs = zip(steps, value, strict=True)
        return _rebuilt(value, [map_with_paths(function, x, (*path, step)) for step, x in pairs])
    return _map_parts(lambda step, part: map_with_paths(function, part, (*path, step)), value)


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


def batch_size_of(inputs: Inputs, axis: int = 0) -> int | None:
    """Return the number of examples, from the first tensor that has `axis` or packed sequences."""
    sizes: list[int] = []

    def note(part: Tensor | PackedSequence) -> None:
        if isinstance(part, PackedSequence):
            sizes.append(int(part.batch_sizes[0]))
        elif part.dim() > axis:
            sizes.append(part.size(axis))

    _map_batched(note, inputs)
    return next(iter(sizes), None)


def with_batch_size(inputs: Inputs, size: int | None, axis: int = 0) -> Inputs:
    """A copy with the first examples, repeated if there are too few, or with None all of them.

    The first tensor has the batch on `axis`. Another may have it elsewhere, as a recurrent net's
    state does, or not at all, as a causal mask.
    """

    def copied(tensor: Tensor) -> Tensor:
        return tensor.detach().clone(memory_format=torch.contiguous_format)

    batch = batch_size_of(inputs, axis) if size else None
    if not (size and batch):
        return map_tensors(copied, inputs)
    # In order, since packed sequences may have to be sorted by length.
    rows = (torch.arange(size) % batch).sort().values
    if size < batch:  # a model may count on one sequence that fills the padded length
        rows[-1] = max(size - 1, longest_example(inputs, axis) or 0)

    def resized(part: Tensor | PackedSequence) -> Any:
        if isinstance(part, PackedSequence):
            sequences, is_sorted = unpack_sequence(part), part.sorted_indices is None
            if len(sequences) != batch:
                return part
            return pack_sequence([sequences[n] for n in rows.tolist()], enforce_sorted=is_sorted)
        found = [n for n in (axis, 1 - axis) if n < part.dim() and part.size(n) == batch]
        return part.index_select(found[0], rows.to(part.device)) if found else part

    return map_tensors(copied, _map_batched(resized, inputs))


def longest_example(inputs: Inputs, axis: int = 0) -> int | None:
    """Return the row of the longest sequence if the inputs are padded ones with lengths."""
    batch = batch_size_of(inputs, axis)
    tensors = [each for each in tensors_in(inputs) if not each.is_meta]
    sequences = [x.movedim(axis, 0) for x in tensors if x.dim() > 1 and x.size(axis) == batch]
    for lengths in (x for x in tensors if x.shape == (batch,) and x.dtype in LENGTH_TYPES):
        shortest, longest = int(lengths.min()), int(lengths.max())
        for padded in (x for x in sequences if 0 < shortest < longest == x.size(1)):
            padding = padded[int(lengths.argmin()), shortest:]
            if (padding == padding.flatten()[0]).all():
                return int(lengths.argmax())
    return None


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


def _map_batched(function: Callable[[Tensor | PackedSequence], Any], value: Any) -> Any:
    """Do as `map_tensors` does, but take packed sequences whole."""
    if isinstance(value, Tensor | PackedSequence):
        return function(value)
    return _map_parts(lambda _step, part: _map_batched(function, part), value)


def _map_parts(function: Callable[[Hashable, Any], Any], value: Any) -> Any:
    """Return a container of the same class, with each part mapped from its key and itself."""
    if isinstance(value, tuple | list):
        return _rebuilt(value, [function(n, item) for n, item in enumerate(value)])
    if isinstance(value, Mapping):
        mapped = copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapped[key] = function(key, item)
        return mapped
    if parts := _fields(value):
        value = copy(value)
        for name, item in parts.items():
            object.__setattr__(value, name, function(name, item))  # even if it is frozen
    return value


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
