"""This module calls the kernels on feature maps in blocks, and gives them their gradients.

Maps *in blocks* have the shape (blocks, channels, height, width, 16), so that 16 examples lie side
by side in memory and fill the vector lanes. Nothing here checks its arguments.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from esper.kasmina.kernels.launching import launch, team

BLOCK = 16
Axis = tuple[int, int, int, int]  # a window's taps, stride, padding and dilation
Shape = tuple[int, int, int, int]  # batch, channels, height and width


class UnservedError(RuntimeError):
    """This error says that a model does something that only PyTorch's own tensors can do."""


class Activation(IntEnum):
    """These are the activation functions that a kernel applies as it reads its input."""

    IDENTITY, RELU, RELU6, SILU, GELU = range(5)


class Kind(IntEnum):
    """These are the kinds of layer that the kernels run."""

    CONVOLUTION, MAX_POOL, MEAN_POOL = range(3)


class Layer(NamedTuple):
    """This describes how a convolution or a pool slides over its input."""

    kind: Kind
    groups: int
    y: Axis
    x: Axis
    pools: bool = False  # a convolution may end in max pooling of 2×2


STORING = Layer(Kind.MEAN_POOL, 1, (1, 1, 0, 1), (1, 1, 0, 1))  # it only computes its input


class Features(NamedTuple):
    """This stands for `activation(batch_norm(z) + residual)`, which may not be computed yet.

    The layer that reads the features computes them on the way, so they need never be stored.

    Attributes:
        mean: With `variance`, `scale`, `shift` and `eps`, the batch norm's, if there is one.
        statistics: The mean and the variance of each channel of `z`, if they have been measured.
    """

    shape: Shape
    z: Tensor
    residual: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    scale: Tensor | None = None
    shift: Tensor | None = None
    eps: float = 0.0
    activation: Activation = Activation.IDENTITY
    statistics: tuple[Tensor, Tensor] | None = None

    @classmethod
    def in_blocks(cls, batch: int, z: Tensor) -> "Features":
        """Return the features that are stored in `z`, for a batch of that size."""
        _, channels, height, width, _ = z.shape
        return cls((batch, channels, height, width), z)

    @property
    def terms(self) -> tuple[Tensor | None, ...]:
        """Return the tensors that the features are made of, in the order that kernels take them."""
        return self.z, self.residual, self.mean, self.variance, self.scale, self.shift

    @property
    def is_stored(self) -> bool:
        """Tell whether the features are simply `z`."""
        return self.mean is None and self.residual is None and not self.activation


class LayerCall(NamedTuple):
    """This is a layer with its input and weights, which has not run yet."""

    features: Features
    layer: Layer
    shape: Shape  # of its output
    weight: Tensor | None = None
    bias: Tensor | None = None

    @property
    def terms(self) -> tuple[Tensor | None, ...]:
        """Return the tensors that the layer's output is made of."""
        return *self.features.terms, self.weight, self.bias


def run_layer(
    features: Features,
    layer: Layer,
    shape: Shape,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    measures: bool = False,
) -> Features:
    """Return a layer's output, which has that shape. With `measures` it has its statistics."""
    sizes = (*layer[:2], *layer.y, *layer.x, layer.pools, *features.shape, *shape)
    numbers, inputs = (*sizes, features.activation, features.eps), (*features.terms, weight)
    if torch.is_grad_enabled():
        z, mean, variance = _run_layer(*inputs, bias, numbers, shape, measures, layer.pools)
    else:
        z, mean, variance, _ = _forward(inputs, bias, numbers, shape, measures, False)
    return Features(shape, z, statistics=None if mean is None else (mean, variance))


def _laid_out(weight: Tensor | None) -> tuple[Tensor | None, tuple[int, int, int]]:
    """Return weights in either memory format, and the steps between outputs, inputs and taps."""
    if weight is None:
        return None, (0, 0, 0)
    _, inputs, height, width = weight.shape
    if _is_channels_last(weight):
        return weight, (inputs * height * width, 1, inputs)
    return weight.contiguous(), (inputs * height * width, height * width, 1)


def _forward(
    inputs: tuple[Any, ...],
    bias: Tensor | None,
    numbers: tuple[float, ...],
    shape: Shape,
    measures: bool,
    keeps_winners: bool,
) -> tuple[Any, ...]:
    like, channels = inputs[0], shape[1]
    statistics = (like.new_empty(channels), like.new_empty(channels)) if measures else (None, None)
    winners = _new_blocks(like, shape) if keeps_winners else None
    outputs = _new_blocks(like, shape), *statistics, winners
    weight, steps = _laid_out(inputs[-1])
    launch("layer", (*numbers, *steps, *team()), *inputs[:-1], weight, *outputs, bias)
    return outputs


class _Layer(Function):
    """Runs a layer. Its statistics are outputs too, so that a batch norm's gradient is exact."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        *inputs, bias, ctx.numbers, shape, measures, pools = arguments
        outputs = _forward(tuple(inputs), bias, ctx.numbers, shape, measures, pools)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *outputs)
        return outputs[:3]

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        d_z, d_mean, d_variance = gradients
        *terms, weight, z, mean, variance, winners = ctx.saved_tensors
        *for_terms, for_weight, for_bias = ctx.needs_input_grad[: len(terms) + 2]
        d_z = torch.zeros_like(z) if d_z is None else d_z.contiguous()
        weight, steps = _laid_out(weight)
        needs_terms = any(for_terms)
        found = [None if t is None or not needs_terms else torch.empty_like(t) for t in terms]
        found.append(torch.empty_like(weight) if weight is not None and for_weight else None)
        if needs_terms or for_weight:
            given = *terms, weight, z, mean, variance, winners, d_z, d_mean, d_variance
            launch("layer_backward", (*ctx.numbers, *steps, *team()), *given, *found)
        d_bias = d_z.flatten(2).sum((0, 2)) if for_bias else None
        if d_bias is not None and d_mean is not None:
            d_bias += d_mean
        return *found, d_bias, None, None, None, None


class _ToBlocks(Function):
    """Moves a PyTorch tensor into blocks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape, ctx.channels_last = x.shape, _is_channels_last(x)
        return _into_blocks(x, is_gradient=False)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        _refuse_second_derivative()
        return _out_of_blocks(gradients[0], ctx.shape, ctx.channels_last)


class _FromBlocks(Function):
    """Moves maps in blocks into a PyTorch tensor of that shape, which may have channels last."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, shape: Shape, channels_last: bool) -> Tensor:
        return _out_of_blocks(z, shape, channels_last)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        _refuse_second_derivative()
        return _into_blocks(gradients[0], is_gradient=True), None, None


def _is_channels_last(x: Tensor) -> bool:
    return not x.is_contiguous() and x.is_contiguous(memory_format=torch.channels_last)


def _into_blocks(x: Tensor, is_gradient: bool) -> Tensor:
    x = x.clone() if x._is_zerotensor() or x.is_neg() else x  # whose values are not in memory
    channels_last, z = _is_channels_last(x), _new_blocks(x, x.shape)
    numbers = (*x.shape, channels_last, is_gradient, *team())
    launch("to_blocks", numbers, x if channels_last else x.contiguous(), z)
    return z


def _out_of_blocks(z: Tensor, shape: Shape, channels_last: bool) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    x = torch.empty(shape, dtype=z.dtype, device=z.device, memory_format=layout)
    launch("from_blocks", (*shape, channels_last, *team()), z.contiguous(), x)
    return x


class _GroupNorm(Function):
    """Normalises each example's groups of channels."""

    @staticmethod
    def forward(
        ctx: Any, z: Tensor, scale: Tensor, shift: Tensor, shape: Shape, groups: int, eps: float
    ) -> Tensor:
        normed, kept = torch.empty_like(z), z.new_empty(len(z), groups, 2, BLOCK)
        launch("group_norm", (*shape, groups, eps, *team()), z, scale, shift, normed, kept)
        ctx.save_for_backward(z, scale, kept)
        ctx.numbers = *shape, groups
        return normed

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivative()
        z, scale, kept = ctx.saved_tensors
        found = [torch.empty_like(each) for each in (z, scale, scale)]
        given = gradients[0].contiguous(), z, scale, kept
        launch("group_norm_backward", (*ctx.numbers, *team()), *given, *found)
        return *found, None, None, None


def track(features: Features, running_mean: Tensor, running_var: Tensor, momentum: float) -> None:
    """Move a batch norm's running statistics towards those that were measured on the features."""
    batch, channels, height, width = features.shape
    assert features.statistics
    numbers = channels, batch * height * width, momentum
    launch("track", numbers, *features.statistics, running_mean, running_var)


def gather(
    pixels: Tensor, index: Tensor, offsets: Tensor, mirrored: Tensor, mean: float, std: float
) -> Tensor:
    """Return the images at `index`, shifted, mirrored and normalised, with their channels last.

    `pixels` is (N, H, W, C), `index` and `mirrored` are (B,), and `offsets` is (B, 2).
    """
    (count, height, width, channels), batch = pixels.shape, len(index)
    images = index.new_empty(batch, height, width, channels, dtype=torch.float32)
    name = {torch.uint8: "gather_bytes", torch.float32: "gather_floats"}[pixels.dtype]
    given = [each.contiguous() for each in (pixels, index, offsets, mirrored)]
    launch(name, (batch, channels, height, width, count, mean, 1 / std), *given, images)
    return images.permute(0, 3, 1, 2)


def _new_blocks(like: Tensor, shape: Any) -> Tensor:
    return like.new_empty(-(-shape[0] // BLOCK), *shape[1:], BLOCK)


def _refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise UnservedError("the model takes a second derivative")


def _applier(function: Any) -> Callable[..., Any]:
    """Return an autograd function's `apply`, without its slow checks for `torch.func`."""
    return super(Function, function).apply  # type: ignore[no-any-return]


_run_layer = _applier(_Layer)
to_blocks: Callable[[Tensor], Tensor] = _applier(_ToBlocks)
from_blocks: Callable[[Tensor, Shape, bool], Tensor] = _applier(_FromBlocks)
group_norm: Callable[[Tensor, Tensor, Tensor, Shape, int, float], Tensor] = _applier(_GroupNorm)
