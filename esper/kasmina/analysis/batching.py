"""This module finds where a model's inputs have their batch, if their shapes do not show it.

A detector takes a list of single images, and a causal mask may happen to be as long as the batch.
Running the model at other batch sizes tells which reading is right.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from torch import Tensor, nn

from esper.kasmina.analysis.survey import probe, short_example
from esper.kasmina.calls import (
    Examples,
    Inputs,
    batch_size_of,
    lists_of_examples,
    map_parts,
    map_tensors,
    prediction_of,
    tensors_in,
    with_batch_axis,
    with_batch_size,
)

MOST_TRIES = 64  # readings of one batch
SIZES = 3, 2  # of the batches that are tried


@dataclass(frozen=True)
class Batching:
    """This says how one model's inputs hold their examples, and marks each batch accordingly.

    Attributes:
        is_one_argument: The inputs are a list that the model takes whole.
        has_lists: Lists whose items are alike have one item for each example.
        axes: Each tensor's batch axis, or None if it has none; empty if the shapes tell.
    """

    is_one_argument: bool = False
    has_lists: bool = False
    axes: tuple[int | None, ...] = ()

    def marked(self, inputs: Inputs) -> Inputs:
        """Return the inputs in a form that `with_batch_size` cuts and repeats rightly."""
        if self.has_lists:
            return map_parts(_as_examples, (inputs,) if self.is_one_argument else inputs)
        if not self.axes:
            return inputs
        axes = iter(self.axes)
        return map_tensors(lambda tensor: with_batch_axis(tensor, next(axes, 0)), inputs)


def batching_of(model: nn.Module, inputs: Inputs) -> Batching:
    """Return how a model's inputs hold their examples: by default, on each tensor's first axis."""
    for lists in _readings_as_lists(inputs):
        if _is_right_as_lists(model, inputs, lists):
            return lists
    others = list(islice(_readings_of_axes(inputs), MOST_TRIES))
    if others and not _outputs(model, short_example(model, inputs)):
        return next((each for each in others if _outputs(model, each.marked(inputs))), Batching())
    return Batching()


def _outputs(model: nn.Module, inputs: Inputs) -> list[Any]:
    """Return a model's output at each of the trial sizes, or nothing if it fails at one."""
    with suppress(Exception):  # the user's model, on a batch that may make no sense
        return [probe(model, with_batch_size(inputs, size)) for size in SIZES]
    return []


def _readings_as_lists(inputs: Inputs) -> Iterator[Batching]:
    """Yield the readings under which the inputs have a list of examples."""
    is_lone_argument = isinstance(inputs, tuple) and len(inputs) == 1
    if isinstance(inputs, tuple | list) and _are_alike(inputs) and not is_lone_argument:
        yield Batching(is_one_argument=True, has_lists=True)
    if lists_of_examples((inside := Batching(has_lists=True)).marked(inputs)):
        yield inside


def _is_right_as_lists(model: nn.Module, inputs: Inputs, lists: Batching) -> bool:
    """Tell whether a list's items are single examples, and not whole batches, such as two views."""
    if not (outputs := _outputs(model, lists.marked(inputs))):
        return False
    answers = (each if isinstance(each, list) else prediction_of(each) for each in outputs)
    rows = tuple(len(each) if isinstance(each, list) else batch_size_of(each) for each in answers)
    if rows == SIZES or not _outputs(model, inputs):
        return True
    found = lists_of_examples(lists.marked(inputs))
    return any(len(set(map(batch_size_of, each))) > 1 for each in found)


def _as_examples(value: Any) -> Any:
    """Return nested containers in which each outermost list of like items is an `Examples`."""
    if isinstance(value, tuple | list) and _are_alike(value):
        return Examples(value)
    return map_parts(_as_examples, value)


def _are_alike(items: tuple[Any, ...] | list[Any]) -> bool:
    """Tell whether all items of a sequence hold tensors of the same ranks and types."""
    forms = {tuple((x.dim(), x.dtype) for x in tensors_in(each)) for each in items}
    return len(forms) == 1 and bool(forms.pop()) and not hasattr(items, "_fields")


def _readings_of_axes(inputs: Inputs) -> Iterator[Batching]:
    """Yield each way of placing the batch on the tensors, if one may only seem to have it."""
    tensors = list(tensors_in(inputs))
    if all(_is_plainly_batched(each, tensors[0]) for each in tensors[1:]):
        return
    first, *rest = tensors
    for axis in range(min(first.dim(), 2)):
        size = first.size(axis)
        places = (
            [*(n for n in (axis, 1 - axis) if n < each.dim() and each.size(n) == size), None]
            for each in rest
        )
        for axes in islice(product(*places), MOST_TRIES // 2):
            yield Batching(axes=(axis, *axes))


def _is_plainly_batched(tensor: Tensor, first: Tensor) -> bool:
    """Tell whether a tensor's shape leaves no doubt about whether and where it has the batch."""
    sizes = first.shape[:2]
    return set(sizes).isdisjoint(tensor.shape[:2]) or (
        tensor.shape[:2] == sizes and len(set(sizes)) == 2
    )
