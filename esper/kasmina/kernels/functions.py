"""This module says how the fused kernels serve each of PyTorch's functions on feature maps.

Each function here takes PyTorch's own arguments. It returns the result, or the content of new
`Maps`, or `NotImplemented` to leave the call to PyTorch.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.kasmina.hosts import layers
from esper.kasmina.kernels import operators, windows
from esper.kasmina.kernels.maps import Maps, are_vectors, is_live, is_plain, unwrapped
from esper.kasmina.kernels.operators import Activation, Features, Kind
from esper.kasmina.seeds import seed

_FLOATS = torch.empty(0, dtype=torch.float32, device="cpu")  # what maps are made of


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
    batch, channels, height, width = input.content.shape
    is_tracked = running_mean is not None and running_var is not None
    is_valid = batch * height * width > 1 if training else is_tracked
    if not (is_valid and are_vectors(channels, running_mean, running_var, weight, bias)):
        return NotImplemented
    features, statistics = input.stored(measures=training), (running_mean, running_var)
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
    shape = input.content.shape
    if weight is None or bias is None or not are_vectors(shape[1], weight, bias):
        return NotImplemented
    if num_groups < 1 or shape[1] % num_groups:
        return NotImplemented
    z = operators.group_norm(input.stored().z, weight, bias, shape, num_groups, eps)
    return Features(shape, z)


def _activate(activation: Activation, input: Maps) -> Features:
    features = input.stored() if input.features().activation else input.features()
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
    if input.content.shape != other.content.shape:
        return _pointwise(torch.add, input, other)
    if input.features().activation or input.features().is_stored:
        input, other = other, input
    residual, features = other.stored().z, input.features()
    if features.activation or features.residual is not None:
        features = input.stored()
    return features._replace(residual=residual, statistics=None)


def _pointwise(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    """Run one of PyTorch's elementwise functions on the blocks themselves."""
    tensors = [each for each in args if isinstance(each, Tensor)]
    live = [each for each in tensors if is_live(each)]
    if not live or "out" in kwargs or any(isinstance(each, Tensor) for each in kwargs.values()):
        return NotImplemented
    batch = live[0].content.shape[0]
    others = [unwrapped(each) for each in tensors if not is_live(each)]
    if any(each.content.shape[0] != batch for each in live) or not all(
        is_plain(each) and each.numel() and (each.dim() < 4 or each.shape[:-3] in [(1,), (batch,)])
        for each in others
    ):
        return NotImplemented
    blocks = [_in_blocks(each) if isinstance(each, Tensor) else each for each in args]
    z = function(*blocks, **kwargs)
    is_real = z.dtype is torch.float32
    return Features.in_blocks(batch, z.contiguous()) if is_real else NotImplemented


def _in_blocks(x: Tensor) -> Tensor:
    """Return maps in blocks, or a tensor that broadcasts over blocks as it would over examples."""
    if is_live(x):
        return x.stored().z
    x = unwrapped(x)
    return operators.to_blocks(x) if x.dim() == 4 and len(x) > 1 else x.unsqueeze(-1)


def _cat(tensors: Sequence[Tensor], dim: Any = 0, **options: Any) -> Any:
    live = [each for each in tensors if is_live(each)]
    sizes = {(each.content.shape[0], *each.content.shape[2:]) for each in live}
    if options or dim != 1 or len(live) < len(tensors) or len(sizes) != 1:
        return NotImplemented
    z = torch.cat([each.stored().z for each in live], 1)
    return Features.in_blocks(live[0].content.shape[0], z)


def _dropout(input: Maps, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return input if 0 <= p <= 1 and not (training and p) else NotImplemented


def _unchanged(input: Maps, *args: Any, **kwargs: Any) -> Any:
    """Serve a conversion to the type that the maps have already."""
    is_same = all(each is torch.float32 for each in (*args, *kwargs.values()))
    return input if is_same else NotImplemented


def _requires_grad(input: Maps) -> bool:
    terms = input.features().terms
    return input.is_recorded and any(each is not None and each.requires_grad for each in terms)


def _at_slot(h: Maps) -> Maps:
    """Store the features and forget their statistics, as a seed after them would.

    So a model rounds in the same way whether or not a seed is there.
    """
    h.content = h.stored()._replace(statistics=None)
    return h


def _straight_through(h: Maps, unseen: Tensor) -> Features:
    features = h.stored()
    return Features(features.shape, seed.straight_through(features.z, _in_blocks(unseen)))


def _of_shape(function: Callable[..., Any], input: Maps, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return function(input, *args, **kwargs)


def _of_type(function: Callable[..., Any], input: Maps, *args: Any, **kwargs: Any) -> Any:
    return function(_FLOATS, *args, **kwargs)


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
    F.max_pool2d: windows.max_pool2d,
    F.avg_pool2d: windows.avg_pool2d,
    F.adaptive_avg_pool2d: partial(windows.adaptive_pool, Kind.MEAN_POOL),
    F.adaptive_max_pool2d: partial(windows.adaptive_pool, Kind.MAX_POOL),
    **dict.fromkeys(_named("mean"), windows.mean),
    **dict.fromkeys((F.dropout, F.dropout2d), _dropout),
    **dict.fromkeys((Tensor.to, Tensor.float), _unchanged),
    **dict.fromkeys(_named("requires_grad"), _requires_grad),
    **{each: partial(_of_shape, each) for each in _named(*_SHAPES)},
    **{each: partial(_of_type, each) for each in _named(*_TYPES, "new_empty", "new_zeros")},
    Tensor.clone: lambda input, **_: input.features(),
    Tensor.detach: lambda input: Features(input.content.shape, input.stored().z.detach()),
    layers.channel_means: partial(windows.cell_means, cells=1),
    layers.cell_means: windows.cell_means,
    layers.max_pool: partial(windows.max_pool2d, kernel_size=2),
    seed.at_slot: _at_slot,
    seed.straight_through: _straight_through,
}
# These take other values first.
OTHERS: dict[Any, Callable[..., Any]] = {
    torch.conv2d: windows.conv2d,
    torch.cat: _cat,
    torch.concat: _cat,
}
