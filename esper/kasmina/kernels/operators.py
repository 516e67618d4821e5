"""This module registers the functions that call kernels as PyTorch operators, `torch.ops.esper.*`.

Such a function allocates its results and then calls `launch`, so it also describes them to a
tracer. PyTorch's dispatcher is slow beside a small batch, so Esper's own calls go through it only
under a profiler or a tracer.
"""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from esper.kasmina.kernels.layout import in_lanes
from esper.kasmina.kernels.library import kernel

Inputs = ParamSpec("Inputs")
Result = TypeVar("Result")
Gradients = Callable[..., Sequence[Tensor | None]]

_LIBRARY = torch.library.Library("esper", "FRAGMENT")


def launch(name: str, numbers: Sequence[float], *tensors: Tensor | None) -> None:
    """Run the named C++ kernel on some numbers and on the memory addresses of some tensors.

    The address is null for None or an empty tensor.
    """
    if type(tensors[-1]) is not FakeTensor:
        kernel(name)(*numbers, *[0 if each is None else each.data_ptr() for each in tensors])


def dense(values: Tensor, *shape: int) -> Tensor:
    """Check that a tensor is float32 on the CPU with that shape, and return it contiguous."""
    return checked(values, shape).contiguous()


def maps(h: Tensor, shape: Sequence[int]) -> Tensor:
    """Check the shape and type of feature maps, and return them in the kernels' memory layout."""
    return in_lanes(checked(h, shape))


def checked(values: Tensor, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a tensor if it is on the CPU with that shape and type, or else raise an error."""
    if values.shape != shape or values.dtype is not dtype or not values.is_cpu:
        raise RuntimeError(
            f"Expected {dtype} of shape {tuple(shape)} on the CPU; got {values.dtype} of shape "
            f"{tuple(values.shape)} on {values.device}."
        )
    return values


def operator(function: Callable[Inputs, Result]) -> Callable[Inputs, Result]:
    """Register a function as a custom PyTorch operator that has no gradient."""
    registered = _register(function)

    def call(*inputs: Inputs.args, **named: Inputs.kwargs) -> Result:
        chosen: Callable[Inputs, Result] = registered if _is_watched() else function
        return chosen(*inputs, **named)

    return call


def differentiable(
    gradients: Gradients, tensors: int, mutates: Sequence[str] = ()
) -> Callable[[Callable[Inputs, tuple[Tensor, Tensor]]], Callable[Inputs, Tensor]]:
    """Return a decorator that registers a PyTorch operator with `gradients` as its backward pass.

    Its first `tensors` inputs can have gradients: `gradients(wanted, gradient, kept, *inputs)`.
    """

    def save(ctx: Any, kept: Tensor, inputs: Sequence[Any]) -> None:
        ctx.save_for_backward(kept, *inputs[:tensors])
        ctx.others = inputs[tensors:]

    def backward(ctx: Any, gradient: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("The fused kernels have no second derivative.")
        wanted = ctx.needs_input_grad
        found = gradients(wanted, gradient, *ctx.saved_tensors, *ctx.others)
        return tuple([found[n] if is_wanted else None for n, is_wanted in enumerate(wanted)])

    def recorded(name: str, forward: Callable[..., Any]) -> Any:
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        node: Any = type(name, (torch.autograd.Function,), methods)
        return super(torch.autograd.Function, node).apply  # without the checks for torch.func

    def decorate(function: Callable[Inputs, tuple[Tensor, Tensor]]) -> Callable[Inputs, Tensor]:
        def directly(ctx: Any, *inputs: Any) -> Tensor:
            result, kept = plain(*inputs)
            save(ctx, kept, inputs)
            return result

        def dispatched(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
            with torch._C._AutoDispatchBelowAutograd():
                result, kept = registered(*inputs)
            save(ctx, kept, inputs)
            ctx.mark_non_differentiable(kept)
            return result, kept

        def call(*inputs: Any) -> Any:
            if _is_watched():
                return registered(*inputs)[0]
            return direct(*inputs) if torch.is_grad_enabled() else plain(*inputs)[0]

        plain: Callable[..., tuple[Tensor, Tensor]] = function
        registered, direct = _register(function, mutates), recorded(function.__name__, directly)
        _LIBRARY.impl(registered, recorded(function.__name__, dispatched), "Autograd")
        untyped: Callable[..., Tensor] = call
        return untyped

    return decorate


def _is_watched() -> bool:
    return torch._C._autograd._profiler_enabled() or torch._C._len_torch_dispatch_stack() > 0


def _register(function: Callable[..., Any], mutates: Sequence[str] = ()) -> Any:
    name = function.__name__.lstrip("_")
    _LIBRARY.define(name + torch.library.infer_schema(function, mutates_args=mutates))
    _LIBRARY.impl(name, function, "CPU")
    torch.library.register_fake(f"esper::{name}", function, lib=_LIBRARY)
    return getattr(torch.ops.esper, name).default
