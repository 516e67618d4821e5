"""This module calls any model on any inputs, and finds the tensors in what it takes and returns."""

import inspect
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from copy import copy
from dataclasses import fields, is_dataclass
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence
from torch.utils._pytree import KeyPath, tree_map_with_path

Inputs = Any  # a tensor, a sequence of positional arguments, or a mapping of keyword arguments
LENGTH_TYPES = torch.int64, torch.int32
_SCALARS = frozenset({bool, int, float, str, type(None)})
_BATCH_AXIS = "_esper_batch_axis"  # an attribute of a tensor whose shape would mislead


class Examples(list[Any]):
    """This list has one item for each example of a batch, as a detector's list of images does."""


def arguments(inputs: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Split a batch's inputs into positional and keyword arguments."""
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    are_several = isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence)
    return (tuple(inputs) if are_several else (inputs,)), {}


def call(model: Callable[..., Any], inputs: Inputs) -> Any:
    """Call a model on a tensor, a sequence of arguments, or a mapping of keyword arguments."""
    if hasattr(inputs, "_fields") and isinstance(model, nn.Module):  # a named tuple
        inputs = (inputs,) if len(parameter_names(model)) == 1 else inputs
    positional, keywords = arguments(inputs)
    return model(*positional, **keywords)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Put a model in evaluation mode inside a `with` block, then restore each submodule's mode.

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
    """Return the argument names of a module's `forward`, or of the one module that it wraps."""
    try:
        names = tuple(inspect.signature(module.forward).parameters)
    except (TypeError, ValueError):  # one that is written in C++ has no signature
        return ()
    inner = list(module.children())
    return parameter_names(inner[0]) if names == ("args", "kwargs") and len(inner) == 1 else names


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return a copy of nested containers, with each tensor replaced by `function(tensor)`."""
    return map_with_paths(lambda _path, tensor: function(tensor), value, (Tensor,))


def map_with_paths(
    function: Callable[[KeyPath, Any], Any],
    value: Any,
    leaves: tuple[type, ...] = (Tensor, PackedSequence),
    path: KeyPath = (),
) -> Any:
    """Return a copy of nested containers, with each tensor replaced by `function(path, tensor)`."""
    if isinstance(value, leaves):
        return function(path, value)

    def mapped(keys: KeyPath, leaf: Any) -> Any:
        if isinstance(leaf, leaves):
            return function(path + keys, leaf)
        if parts := _parts_of(leaf):
            return _with_parts(leaf, map_with_paths(function, parts, leaves, path + keys))
        return leaf

    return tree_map_with_path(mapped, value, is_leaf=lambda x: isinstance(x, leaves) or _is_leaf(x))


def map_parts(function: Callable[[Any], Any], value: Any) -> Any:
    """Return a copy of one container with `function` applied to its items, or any other value."""
    parts = {} if isinstance(value, PackedSequence) else _parts_of(value)
    return _with_parts(value, {k: function(v) for k, v in parts.items()}) if parts else value


def tensors_in(value: Any) -> Iterator[Tensor]:
    """Yield each tensor in nested containers, in order."""
    if isinstance(value, Tensor):
        yield value
        return
    for part in value if isinstance(value, tuple | list) else _parts_of(value).values():
        if type(part) not in _SCALARS:
            yield from tensors_in(part)


def plain(value: Any) -> Any:
    """Convert nested lists, mappings and dataclasses into plain tuples and dictionaries."""
    if isinstance(value, tuple | list):
        return tuple(map(plain, value))
    return {key: plain(item) for key, item in _parts_of(value).items()} or value


def lists_of_examples(value: Any) -> list[Examples]:
    """Return the lists in nested containers that are known to have an item for each example."""
    if isinstance(value, Examples):
        return [value]
    return [each for part in _parts_of(value).values() for each in lists_of_examples(part)]


def with_batch_axis(tensor: Tensor, axis: int | None) -> Tensor:
    """Return a view of a tensor that is marked with its batch's axis, or with None for no batch."""
    view = tensor[...] if tensor.layout is torch.strided else tensor.clone()
    setattr(view, _BATCH_AXIS, axis)
    return view


def marked_batch_axis(inputs: Inputs) -> int | None:
    """Return the batch axis with which the first tensor of some inputs is marked, if it is."""
    return getattr(next(tensors_in(inputs), None), _BATCH_AXIS, None)


def batch_size_of(inputs: Inputs, axis: int = 0) -> int | None:
    """Return the number of examples in a batch of inputs, or None if no tensor shows it."""
    for examples in lists_of_examples(inputs):
        return len(examples)
    sizes: list[int] = []

    def note(_path: KeyPath, part: Tensor | PackedSequence) -> Any:
        if isinstance(part, PackedSequence):
            sizes.append(int(part.batch_sizes[0]))
        elif part.dim() > axis:
            sizes.append(part.size(axis))
        return part

    map_with_paths(note, inputs)
    return next(iter(sizes), None)


def with_batch_size(inputs: Inputs, size: int | None, axis: int = 0) -> Inputs:
    """Return a copy of a batch, cut or repeated to `size` examples unless `size` is None.

    The first tensor has the batch on `axis`. Another may have it elsewhere, as a recurrent net's
    state does, or not at all, as a causal mask. Marks from `with_batch_axis` overrule the shapes.
    """

    def copied(tensor: Tensor) -> Tensor:
        return _marked_like(tensor, tensor.detach().clone(memory_format=torch.contiguous_format))

    axis = axis if (marked := marked_batch_axis(inputs)) is None else marked
    batch = batch_size_of(inputs, axis) if size else None
    if not (size and batch):
        return map_tensors(copied, inputs)
    # In order, since packed sequences may have to be sorted by length.
    rows = (torch.arange(size) % batch).sort().values
    if size < batch:  # a model may count on one sequence that fills the padded length
        rows[-1] = max(size - 1, longest_example(inputs, axis) or 0)

    def resized(_path: KeyPath, part: Tensor | PackedSequence | Examples) -> Any:
        if isinstance(part, Examples):
            return Examples(part[n] for n in rows.tolist()) if len(part) == batch else part
        if isinstance(part, PackedSequence):
            sequences, is_sorted = unpack_sequence(part), part.sorted_indices is None
            if len(sequences) != batch:
                return part
            return pack_sequence([sequences[n] for n in rows.tolist()], enforce_sorted=is_sorted)
        found = [n for n in (axis, 1 - axis) if n < part.dim() and part.size(n) == batch]
        if (own := getattr(part, _BATCH_AXIS, found[0] if found else None)) is None:
            return part
        return _marked_like(part, part.index_select(own, rows.to(part.device)))

    return map_tensors(copied, map_with_paths(resized, inputs, (Tensor, PackedSequence, Examples)))


def _marked_like(original: Tensor, copy: Tensor) -> Tensor:
    if hasattr(original, _BATCH_AXIS):
        setattr(copy, _BATCH_AXIS, getattr(original, _BATCH_AXIS))
    return copy


def longest_example(inputs: Inputs, axis: int = 0) -> int | None:
    """Return the index of the longest sequence in a padded batch, or None if that is unknown."""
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
    """Return the main tensor of a submodule's output, which for a tuple is its first item."""
    if isinstance(output, tuple | list) and output:
        output = output[0]
    if isinstance(output, PackedSequence):
        return output.data
    return output.to_padded_tensor(0.0) if _is_ragged(output) else output


def with_features(output: Any, features: Tensor) -> Any:
    """Return a submodule's output with its main tensor replaced by `features`."""
    if isinstance(output, tuple | list):
        return _rebuilt(output, [with_features(output[0], features), *output[1:]])
    if _is_ragged(output):
        rows = zip(features, output.unbind(), strict=True)
        return torch.nested.as_nested_tensor([new[: len(old)] for new, old in rows])
    return features


def prediction_of(output: Any) -> Any:
    """Return the prediction in a model's output: its logits, or else its first item."""
    if isinstance(output, Mapping):
        return output["logits"] if "logits" in output else next(iter(output.values()))
    return getattr(output, "logits", features_of(output))


def _is_leaf(value: Any) -> bool:
    """Tell whether a value is anything other than a tuple, a list or a plain `dict`."""
    return not (isinstance(value, tuple | list) or type(value) is dict)


def _parts_of(value: Any) -> dict[Any, Any]:
    """Return the items of a mapping, dataclass, tuple or list as a dictionary, or else `{}`."""
    if isinstance(value, Mapping):
        return dict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {f.name: getattr(value, f.name) for f in fields(value) if hasattr(value, f.name)}
    return dict(enumerate(value)) if isinstance(value, tuple | list) else {}


def _with_parts(like: Any, parts: dict[Any, Any]) -> Any:
    """Return a copy of a container with its items replaced by `parts`."""
    if isinstance(like, tuple | list):
        return _rebuilt(like, list(parts.values()))
    if isinstance(like, Mapping) and not isinstance(like, MutableMapping):
        return parts
    like = copy(like)
    setter: Any = setitem if isinstance(like, Mapping) else object.__setattr__  # it may be frozen
    for key, item in parts.items():
        setter(like, key, item)
    return like


def _rebuilt(like: tuple[Any, ...] | list[Any], items: list[Any]) -> Any:
    return getattr(like, "_make", type(like))(items)  # `_make` builds a named tuple


def _is_ragged(output: Any) -> bool:
    """Tell whether an output is a nested tensor, whose sequences may differ in length."""
    return isinstance(output, Tensor) and output.is_nested
