"""This module says how the fused kernels serve each of PyTorch's functions on feature maps.

Each function here takes PyTorch's own arguments. It returns the result, or its `Features`, or
`NotImplemented` to leave the call to PyTorch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.kasmina.hosts import layers
from esper.kasmina.kernels import operators
from esper.kasmina.kernels.maps import WIDE, Maps
from esper.kasmina.kernels.operators import (
    STORING,
    Activation,
    Features,
    Kind,
    Layer,
    UnservedError,
    run_layer,
)
from esper.kasmina.seeds import seed

SMALLEST_BATCH = 8  # with fewer examples, so many lanes are empty that PyTorch is as quick
# PyTorch is at least as fast beyond these sizes of one group of filters, as measured on AVX2.
MOST_WINOGRAD_PAIRS, MOST_DIRECT_PAIRS, MOST_DIRECT_WEIGHTS = 256 * 256, 128 * 256, 2**17
# Each thread sums a gradient of its own, which pays for many weights only if it uses them often.
FEW_WEIGHTS, USES_A_THREAD = 9 * 64 * 64, 64
Pair = int | Sequence[int]


def is_live(x: object) -> TypeGuard[Maps]:
    """Tell whether a value is feature maps that are still in blocks, and can stay there."""
    return type(x) is Maps and x.ordinary is None and x.is_recorded == torch.is_grad_enabled()


def _is_plain(x: object) -> TypeGuard[Tensor]:
    """Tell whether a value is an ordinary float32 tensor on the CPU."""
    if not (type(x) is Tensor or type(x) is nn.Parameter):
        return False
    return x.dtype is torch.float32 and x.is_cpu and x.layout is torch.strided and not x.is_nested


def _are_vectors(channels: int, *vectors: Tensor | None) -> bool:
    """Tell whether each is None, or one contiguous value for each channel."""
    return all(
        each is None or (_is_plain(each) and each.shape == (channels,) and each.is_contiguous())
        for each in vectors
    )


def _pair(value: Pair) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


def _pending(x: Maps) -> Features:
    """Return features for a layer to read. A residual sum is stored, since it is read again."""
    return x.features if x.features.residual is None else x.stored()


def _windows(length: int, axis: operators.Axis, ceil_mode: bool = False) -> int:
    """Count the windows along one axis. With `ceil_mode`, the last may reach past the padding."""
    taps, stride, padding, dilation = axis
    room = length + 2 * padding - dilation * (taps - 1) - 1
    if not ceil_mode:
        return room // stride + 1
    return min(-(-room // stride), (length + padding - 1) // stride) + 1


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Any:
    """Convolve on a kernel if that is faster, and otherwise in PyTorch's faster memory format.

    The choice goes by shapes and not by timings, so that runs repeat.
    """
    x = input.as_ordinary() if type(input) is Maps and not is_live(input) else input
    shape = x.features.shape if type(x) is Maps else x.shape if _is_plain(x) else ()
    if len(shape) != 4 or not _is_plain(weight) or weight.dim() != 4 or 0 in shape:
        return NotImplemented
    outputs, inputs, *taps = weight.shape
    layer = _convolution(taps, stride, padding, dilation, groups)
    if not layer or inputs * groups != shape[1] or not outputs or outputs % groups:
        return NotImplemented
    result = shape[0], outputs, _windows(shape[2], layer.y), _windows(shape[3], layer.x)
    if min(result) < 1 or not _are_vectors(outputs, bias) or torch.is_autocast_enabled("cpu"):
        return NotImplemented
    if _is_faster(result, weight, layer):
        features = _pending(x) if type(x) is Maps else Features(shape, operators.to_blocks(x))
        return run_layer(features, layer, result, weight, bias)
    if min(shape[1], outputs) < WIDE:
        return NotImplemented
    x = _unwrapped(x).contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def _convolution(
    taps: Sequence[int], stride: Pair, padding: Pair | str, dilation: Pair, groups: int
) -> Layer | None:
    """Describe a convolution, or return None if its settings are invalid or its padding uneven."""
    strides, dilations = _pair(stride), _pair(dilation)
    if isinstance(padding, str):
        reach = [(n - 1) * gap for n, gap in zip(taps, dilations, strict=True)]
        is_even = padding == "same" and strides == (1, 1) and not (reach[0] % 2 or reach[1] % 2)
        padding = [each // 2 for each in reach] if is_even else 0 if padding == "valid" else -1
    y, x = zip(taps, strides, _pair(padding), dilations, strict=True)
    is_valid = min(*taps, *strides, *dilations, groups) > 0 and min(y[2], x[2]) >= 0
    return Layer(Kind.CONVOLUTION, groups, y, x) if is_valid else None


def _is_faster(result: operators.Shape, weight: Tensor, layer: Layer) -> bool:
    """Tell whether a kernel runs a convolution faster than PyTorch does."""
    batch, outputs, height, width = result
    is_repaid = batch * height * width >= USES_A_THREAD * torch.get_num_threads()
    if batch < SMALLEST_BATCH or not (is_repaid or weight.numel() <= FEW_WEIGHTS):
        return False
    pairs = outputs // layer.groups * weight.shape[1]
    if layer.groups == 1 and all(axis[:2] == (3, 1) and axis[3] == 1 for axis in layer[2:]):
        return pairs <= MOST_WINOGRAD_PAIRS
    return pairs <= MOST_DIRECT_PAIRS and weight.numel() <= MOST_DIRECT_WEIGHTS * layer.groups


def _batch_norm(
    input: Maps,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    batch, channels, height, width = input.features.shape
    is_tracked = running_mean is not None and running_var is not None
    is_valid = batch * height * width > 1 if training else is_tracked
    if not (is_valid and _are_vectors(channels, running_mean, running_var, weight, bias)):
        return NotImplemented
    features, statistics = input.features, (running_mean, running_var)
    if not features.is_stored or (training and not features.statistics):
        input.features = features = run_layer(features, STORING, features.shape, measures=training)
    if training:
        assert features.statistics
        statistics = features.statistics
        if running_mean is not None and running_var is not None:
            operators.track(features, running_mean, running_var, momentum)
    return Features(features.shape, features.z, None, *statistics, weight, bias, eps)


def _group_norm(
    input: Maps,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    shape = input.features.shape
    if weight is None or bias is None or not _are_vectors(shape[1], weight, bias):
        return NotImplemented
    if num_groups < 1 or shape[1] % num_groups:
        return NotImplemented
    z = operators.group_norm(input.stored().z, weight, bias, shape, num_groups, eps)
    return Features(shape, z)


def _activate(activation: Activation, input: Maps) -> Features:
    features = input.stored() if input.features.activation else input.features
    return features._replace(activation=activation, statistics=None)


def _gelu(input: Maps, approximate: str = "none") -> Any:
    if approximate == "none":
        return _activate(Activation.GELU, input)
    return _pointwise(F.gelu, input, approximate=approximate)


def _hardtanh(input: Maps, min_val: float = -1.0, max_val: float = 1.0) -> Any:
    if (min_val, max_val) == (0, 6):
        return _activate(Activation.RELU6, input)
    return _pointwise(F.hardtanh, input, min_val, max_val)


def _add(input: Any, other: Any, **options: Any) -> Any:
    """Leave a sum of two maps to be computed with the batch norm before it."""
    if options or not (is_live(input) and is_live(other)):
        return _pointwise(torch.add, input, other, **options)
    if input.features.shape != other.features.shape:
        return _pointwise(torch.add, input, other)
    if input.features.activation or input.features.is_stored:
        input, other = other, input
    residual, features = other.stored().z, input.features
    if features.activation or features.residual is not None:
        features = input.stored()
    return features._replace(residual=residual, statistics=None)


def _pointwise(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """Run one of PyTorch's elementwise functions on the blocks themselves."""
    tensors = [each for each in args if isinstance(each, Tensor)]
    live = [each for each in tensors if is_live(each)]
    if not live or "out" in kwargs or any(isinstance(each, Tensor) for each in kwargs.values()):
        return NotImplemented
    batch = live[0].features.shape[0]
    others = [_unwrapped(each) for each in tensors if not is_live(each)]
    if any(each.features.shape[0] != batch for each in live) or not all(
        _is_plain(each) and each.numel() and (each.dim() < 4 or each.shape[:-3] in [(1,), (batch,)])
        for each in others
    ):
        return NotImplemented
    blocks = [_in_blocks(each) if isinstance(each, Tensor) else each for each in args]
    z = function(*blocks, **kwargs)
    is_real = z.dtype is torch.float32
    return Features.in_blocks(batch, z.contiguous()) if is_real else NotImplemented


def _unwrapped(x: Tensor) -> Tensor:
    return x.as_ordinary() if type(x) is Maps else x


def _in_blocks(x: Tensor) -> Tensor:
    """Return maps in blocks, or a tensor that broadcasts over blocks as it would over examples."""
    if is_live(x):
        return x.stored().z
    x = _unwrapped(x)
    return operators.to_blocks(x) if x.dim() == 4 and len(x) > 1 else x.unsqueeze(-1)


def _cat(tensors: Sequence[Tensor], dim: Any = 0, **options: Any) -> Any:
    live = [each for each in tensors if is_live(each)]
    sizes = {(each.features.shape[0], *each.features.shape[2:]) for each in live}
    if options or dim != 1 or len(live) < len(tensors) or len(sizes) != 1:
        return NotImplemented
    z = torch.cat([each.stored().z for each in live], 1)
    return Features.in_blocks(live[0].features.shape[0], z)


def _pool(
    kind: Kind, input: Maps, taps: Pair, stride: Pair | None, padding: Pair, ceil_mode: bool = False
) -> Any:
    batch, channels, *sides = input.features.shape
    y, x = zip(_pair(taps), _pair(stride or taps), _pair(padding), (1, 1), strict=True)
    if not all(taps > 0 and stride > 0 and 0 <= 2 * pad <= taps for taps, stride, pad, _ in (y, x)):
        return NotImplemented
    result = batch, channels, _windows(sides[0], y, ceil_mode), _windows(sides[1], x, ceil_mode)
    if min(result) < 1:
        return NotImplemented
    return run_layer(input.features, Layer(kind, 1, y, x), result)


def _max_pool2d(
    input: Maps,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    if return_indices or _pair(dilation) != (1, 1):
        return NotImplemented
    return _pool(Kind.MAX_POOL, input, kernel_size, stride, padding, ceil_mode)


def _avg_pool2d(
    input: Maps,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if ceil_mode or divisor_override or not (count_include_pad or _pair(padding) == (0, 0)):
        return NotImplemented
    return _pool(Kind.MEAN_POOL, input, kernel_size, stride, padding)


def _adaptive_pool(kind: Kind, input: Maps, output_size: Any, return_indices: bool = False) -> Any:
    (_, _, height, width), (rows, columns) = input.features.shape, _pair(output_size)
    if return_indices or not (rows and columns) or height % rows or width % columns:
        return NotImplemented
    return _pool(kind, input, (height // rows, width // columns), None, 0)


def _mean(input: Maps, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    if options or not isinstance(dim, tuple | list) or sorted(n % 4 for n in dim) != [2, 3]:
        return NotImplemented
    means = _adaptive_pool(Kind.MEAN_POOL, input, 1)
    return means if keepdim else operators.from_blocks(means.z, means.shape, False).flatten(1)


def _cell_means(input: Maps, cells: int) -> Any:
    means = _adaptive_pool(Kind.MEAN_POOL, input, cells)
    if means is NotImplemented:
        return means
    return operators.from_blocks(means.z, means.shape, True).permute(0, 2, 3, 1).flatten(1)


def _dropout(input: Maps, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return input if 0 <= p <= 1 and not (training and p) else NotImplemented


def _unchanged(input: Maps, *args: Any, **kwargs: Any) -> Any:
    """Serve a conversion to the type that the maps have already."""
    is_same = all(each is torch.float32 for each in (*args, *kwargs.values()))
    return input if is_same else NotImplemented


def _requires_grad(input: Maps) -> bool:
    terms = input.features.terms
    return input.is_recorded and any(each is not None and each.requires_grad for each in terms)


def _at_slot(h: Maps) -> Maps:
    """Store the features and forget their statistics, as a seed after them would.

    So a model rounds in the same way whether or not a seed is there.
    """
    h.features = h.stored()._replace(statistics=None)
    return h


def _straight_through(h: Maps, unseen: Tensor) -> Features:
    features = h.stored()
    return Features(features.shape, seed.straight_through(features.z, _in_blocks(unseen)))


def _of_shape(function: Callable[..., Any], input: Maps, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return function(input, *args, **kwargs)


def _of_type(function: Callable[..., Any], input: Maps, *args: Any, **kwargs: Any) -> Any:
    return function(input.features.z, *args, **kwargs)


def _refuse_hooks(*_: Any) -> None:
    raise UnservedError("the model watches the gradient of a layer's output")


def _named(*names: str) -> list[Any]:
    """Return PyTorch's functions, methods and property getters of those names."""
    found = (getattr(owner, name, None) for name in names for owner in (torch, F, Tensor))
    found = (each for each in found if not isinstance(each, type | torch.dtype | None))
    return [each if callable(each) else each.__get__ for each in found]


_ARITHMETIC = "sub", "mul", "div", "neg", "lerp", "addcmul", "clamp", "sigmoid", "tanh"
_OTHER_ACTIVATIONS = "leaky_relu", "elu", "mish", "softplus", "hardswish", "hardsigmoid"
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "relu": partial(_activate, Activation.RELU),
    "relu6": partial(_activate, Activation.RELU6),
    "silu": partial(_activate, Activation.SILU),
    "gelu": _gelu,
    "hardtanh": _hardtanh,
    "add": _add,
    **{name: partial(_pointwise, getattr(torch, name)) for name in _ARITHMETIC},
    **{name: partial(_pointwise, getattr(F, name)) for name in _OTHER_ACTIVATIONS},
}
_SHAPES = "shape", "size", "dim", "ndim", "numel", "__len__"
_TYPES = "dtype", "device", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_floating_point"

# These take `Maps` as any of their arguments. Those whose names end in "_" work in place.
ELEMENTWISE = {
    function: serve for name, serve in _ELEMENTWISE.items() for function in _named(name, f"{name}_")
}
# These take `Maps` as their first argument.
LAYERS: dict[Any, Callable[..., Any]] = {
    F.batch_norm: _batch_norm,
    F.group_norm: _group_norm,
    F.max_pool2d: _max_pool2d,
    F.avg_pool2d: _avg_pool2d,
    F.adaptive_avg_pool2d: partial(_adaptive_pool, Kind.MEAN_POOL),
    F.adaptive_max_pool2d: partial(_adaptive_pool, Kind.MAX_POOL),
    **dict.fromkeys(_named("mean"), _mean),
    **dict.fromkeys((F.dropout, F.dropout2d), _dropout),
    **dict.fromkeys((Tensor.to, Tensor.float), _unchanged),
    **dict.fromkeys(_named("requires_grad"), _requires_grad),
    **dict.fromkeys((Tensor.register_hook, Tensor.retain_grad), _refuse_hooks),
    **{each: partial(_of_shape, each) for each in _named(*_SHAPES)},
    **{each: partial(_of_type, each) for each in _named(*_TYPES, "new_empty", "new_zeros")},
    Tensor.clone: lambda input, **_: input.features,
    Tensor.detach: lambda input: Features(input.features.shape, input.stored().z.detach()),
    layers.channel_means: partial(_mean, dim=(2, 3)),
    layers.cell_means: _cell_means,
    layers.max_pool: partial(_max_pool2d, kernel_size=2),
    seed.at_slot: _at_slot,
    seed.straight_through: _straight_through,
}
# These take other values first.
OTHERS: dict[Any, Callable[..., Any]] = {torch.conv2d: conv2d, torch.cat: _cat, torch.concat: _cat}
