"""This module traces a model into a graph that takes any size of input that the model takes."""

import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from esper.kasmina.analysis.survey import probe
from esper.kasmina.calls import (
    Inputs,
    arguments,
    call,
    map_tensors,
    plain,
    prediction_of,
    tensors_in,
    with_batch_size,
)


def traced(model: nn.Module, example: Inputs) -> ExportedProgram:
    """Trace a model with `torch.export`, keeping input sizes dynamic where outputs stay right."""
    others = list(_other_sizes(model, example))
    with suppress(Exception):  # the model's own code; if it cannot be traced at all, see below
        program = _trace_at_any_size(model, example, {axis for axis, _ in others})
        run = partial(_run, program.module())
        if agrees(run, model, example) and not any(_misleads(run, model, x) for _, x in others):
            return program
    return _trace(model, example, None)


def agrees(run: Callable[[Inputs], Any], model: nn.Module, inputs: Inputs) -> bool:
    """Tell whether an exported model, `run`, matches the original's outputs, up to rounding."""
    expected = tensors_in(_plain_output(probe(model, inputs)))
    return all(map(_is_close, tensors_in(run(inputs)), expected))


def misleads_at_other_sizes(
    run: Callable[[Inputs], Any], model: nn.Module, example: Inputs
) -> bool:
    """Tell whether an exported model silently gives wrong outputs when input sizes change."""
    return any(_misleads(run, model, inputs) for _, inputs in _other_sizes(model, example))


def axes_wrong_at_one(program: ExportedProgram, model: nn.Module, example: Inputs) -> list[int]:
    """Return the first input's axes along which the model treats a size of 1 in its own way.

    Tracing assumes that no size is 1, so it records no such branch. An axis that the model only
    squeezes away changes no value, and does not count.
    """
    run, wrong = program.module(), []
    for axis in (n for n, size in enumerate(_first(example).shape) if size > 1):
        with suppress(Exception):  # an error misleads no one
            inputs = _resized(example, axis, 1) if axis else with_batch_size(example, 1)
            found = map(Tensor.flatten, tensors_in(_run(run, inputs)))
            expected = map(Tensor.flatten, tensors_in(_plain_output(probe(model, inputs))))
            wrong += [] if all(map(_is_close, found, expected)) else [axis]
    return wrong


@contextmanager
def quietly() -> Iterator[None]:
    """Silence the warnings and logs of PyTorch's exporters, which no user can act on."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


class _Plain(nn.Module):
    """This wraps a model for export, so its inputs and outputs use only built-in containers."""

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        super().__init__()
        self.model = model
        self._like_example = partial(map_tensors, value=example)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        return _plain_output(call(self.model, self._like_example(lambda _: next(given))))


def _plain_output(output: Any) -> Any:
    is_foreign = isinstance(output, Mapping) and type(output) is not dict
    names = output.keys() if is_foreign and "logits" not in output else ()
    if several := tuple(output[name] for name in names if name.endswith("_logits")):
        return several  # such as those of an answer's start and of its end
    if not isinstance(output, tuple) and (is_foreign or hasattr(output, "logits")):
        return prediction_of(output)
    return output if type(output) is list else plain(output)


def _trace(model: nn.Module, example: Inputs, free: Collection[int] | None) -> ExportedProgram:
    """Export the model so that it takes any batch size, and any size on the axes in `free`."""
    args, kwargs = arguments(plain(example))
    first, *others = (each for each in tensors_in((args, kwargs)) if each.dim())
    shapes = torch.export.ShapesCollection()
    shapes[first] = {0: Dim.DYNAMIC} | dict.fromkeys(free or (), Dim.AUTO)
    for tensor in others:
        shapes[tensor] = dict.fromkeys(range(1 if free is None else tensor.dim()), Dim.AUTO)
    with quietly():
        program = torch.export.export(
            _Plain(model, example), args, kwargs, dynamic_shapes=shapes, strict=False
        )
    program.example_inputs = None  # they are the user's data
    return program


def _trace_at_any_size(model: nn.Module, example: Inputs, free: set[int]) -> ExportedProgram:
    """Trace a model with dynamic sizes, retrying on a larger example if the sizes are capped."""
    program, larger = _trace(model, example, free), example
    is_capped = any(sizes.upper != int_oo for sizes in program.range_constraints.values())
    if is_capped and _first(example).dim() > 2:
        for axis in free:
            larger = _resized(larger, axis, 2 * _first(example).size(axis))
        with suppress(Exception):  # the cap may be the model's own
            program = _trace(model, larger, free)
    for size, sizes in program.range_constraints.items():
        program.range_constraints[size] = ValueRanges(min(sizes.lower, 2), sizes.upper)
    return program


def _other_sizes(model: nn.Module, example: Inputs) -> Iterator[tuple[int, Inputs]]:
    """Yield resized copies of an example input that the model accepts, with the changed axis."""
    for axis, size in list(enumerate(_first(example).shape))[1:]:
        for new in (size + 1, 2 * size, size // 2) if size > 1 else ():
            with suppress(Exception):
                probe(model, inputs := _resized(example, axis, new))
                yield axis, inputs


def _resized(inputs: Inputs, axis: int, size: int) -> Inputs:
    """Return the inputs, cut or repeated to `size` along one axis, such as sequence length."""
    old = _first(inputs).size(axis)

    def resized(tensor: Tensor) -> Tensor:
        fits = tensor.dim() > axis and tensor.size(axis) == old
        return tensor.index_select(axis, torch.arange(size) % old) if fits else tensor

    return map_tensors(resized, inputs)


def _first(inputs: Inputs) -> Tensor:
    return next(each for each in tensors_in(inputs) if each.dim())


def _run(program: nn.Module, inputs: Inputs) -> Any:
    with torch.no_grad():
        return call(program, plain(inputs))


def _misleads(run: Callable[[Inputs], Any], model: nn.Module, inputs: Inputs) -> bool:
    try:
        return not agrees(run, model, inputs)
    except Exception:  # an error misleads no one
        return False


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or not expected.numel():
        return found.shape == expected.shape
    share = 1e-3 if expected.element_size() >= 4 else 5e-2
    margin = share * float(expected.double().nan_to_num(0, 0, 0).abs().max()) + 1e-6
    return torch.allclose(found.double(), expected.double(), 0, margin, equal_nan=True)
