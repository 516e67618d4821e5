"""This module serves PyTorch's functions that slide a window over maps: convolutions and pools.

Each takes PyTorch's own arguments, and returns `NotImplemented` to leave the call to PyTorch.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.kasmina.kernels.maps import WIDE, Maps, are_vectors, is_live, is_plain, unwrapped
from esper.kasmina.kernels.operators import (
    BLOCK,
    Axis,
    Features,
    Kind,
    Layer,
    LayerCall,
    Shape,
    from_blocks,
    run_layer,
    to_blocks,
)

SMALLEST_BATCH = 12  # examples for each block. With more empty lanes, PyTorch may be as quick.
# PyTorch is at least as fast beyond these sizes of one group of filters, as measured on AVX2.
MOST_WINOGRAD_PAIRS, MOST_DIRECT_PAIRS, MOST_DIRECT_WEIGHTS = 256 * 256, 128 * 256, 2**17
# Each thread sums a gradient of its own, which pays for many weights only if it uses them often.
FEW_WEIGHTS, USES_A_THREAD = 9 * 64 * 64, 64
HALVING: Axis = 2, 2, 0, 1
Pair = int | Sequence[int]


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
    x = input if is_live(input) else unwrapped(input)
    if not (type(x) is Maps or is_plain(x)) or not is_plain(weight):
        return NotImplemented
    shape: Any = x.content.shape if type(x) is Maps else x.shape
    window = _pair(stride), padding if isinstance(padding, str) else _pair(padding), _pair(dilation)
    if not (found := _convolution(shape, weight.shape, *window, groups)):
        return NotImplemented
    layer, result = found
    if not are_vectors(result[1], bias) or torch.is_autocast_enabled("cpu"):
        return NotImplemented
    if result[2:] == (1, 1) and (taps := _taps_on_map(layer, shape)):
        weight = weight[:, :, taps[0], taps[1]]
        output = conv2d(x, weight, bias, groups=groups)
        return F.conv2d(x, weight, bias, groups=groups) if output is NotImplemented else output
    if _is_faster(layer, result, weight):
        features = _read_by_convolution(x) if type(x) is Maps else Features(shape, to_blocks(x))
        return LayerCall(features, layer, result, weight, bias)
    if min(shape[1], result[1]) < WIDE:
        return NotImplemented
    x = unwrapped(x).contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


@lru_cache(1024)
def _convolution(
    shape: Sequence[int],
    filters: Sequence[int],
    strides: tuple[int, int],
    padding: tuple[int, ...] | str,
    dilations: tuple[int, int],
    groups: int,
) -> tuple[Layer, Shape] | None:
    """Describe a convolution and its output, or return None if it is invalid or pads unevenly."""
    if len(shape) != 4 or len(filters) != 4 or min(*shape, *filters, *strides, *dilations) < 1:
        return None
    outputs, inputs, *taps = filters
    if isinstance(padding, str):
        reach = [(n - 1) * gap for n, gap in zip(taps, dilations, strict=True)]
        is_even = padding == "same" and strides == (1, 1) and not (reach[0] % 2 or reach[1] % 2)
        if not (is_even or padding == "valid"):
            return None
        padding = tuple(each // 2 * is_even for each in reach)
    y, x = zip(taps, strides, padding, dilations, strict=True)
    result = shape[0], outputs, _windows(shape[2], y), _windows(shape[3], x)
    fits = inputs * groups == shape[1] and not outputs % groups and min(*padding) >= 0
    return (Layer(Kind.CONVOLUTION, groups, y, x), result) if fits and min(result) > 0 else None


def _taps_on_map(layer: Layer, shape: Shape) -> list[slice] | None:
    """Return the taps of a single padded window that cover the map, or None if it is not one.

    The others only multiply zeros, as 8 of 9 do in the last layers of a ResNet on small images.
    """
    axes = list(zip((layer.y, layer.x), shape[2:], strict=True))
    covers = all(gap == 1 and pad + length <= taps for (taps, _, pad, gap), length in axes)
    is_padded = any(pad for (_, _, pad, _), _ in axes)
    return [slice(pad, pad + n) for (_, _, pad, _), n in axes] if covers and is_padded else None


def _is_faster(layer: Layer, result: Shape, weight: Tensor) -> bool:
    """Tell whether a kernel runs a convolution faster than PyTorch does."""
    (batch, outputs, height, width), weights = result, weight.numel()
    is_repaid = batch * height * width >= USES_A_THREAD * torch.get_num_threads()
    is_filled = batch >= SMALLEST_BATCH * math.ceil(batch / BLOCK)
    if not is_filled or not (is_repaid or weights <= FEW_WEIGHTS):
        return False
    if weights <= MOST_DIRECT_PAIRS:
        return True
    pairs = outputs // layer.groups * weight.shape[1]
    if layer.groups == 1 and all(a[:2] == (3, 1) and a[3] == 1 for a in (layer.y, layer.x)):
        return pairs <= MOST_WINOGRAD_PAIRS
    return pairs <= MOST_DIRECT_PAIRS and weights <= MOST_DIRECT_WEIGHTS * layer.groups


def _read_by_convolution(x: Maps) -> Features:
    """Return features as they are, but store a residual sum, since the next sum reads it again."""
    return x.features() if x.features().residual is None else x.stored()


def max_pool2d(
    input: Maps,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take the largest value in each window."""
    if return_indices or _pair(dilation) != (1, 1):
        return NotImplemented
    return _pool(Kind.MAX_POOL, input, kernel_size, stride, padding, ceil_mode)


def avg_pool2d(
    input: Maps,
    kernel_size: Pair,
    stride: Pair | None = None,
    padding: Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    """Take the mean of each window."""
    if ceil_mode or divisor_override is not None:
        return NotImplemented
    pool = _pool(Kind.MEAN_POOL, input, kernel_size, stride, padding)
    if pool is NotImplemented or count_include_pad or _pair(padding) == (0, 0):
        return pool
    ones = pool.features.z.new_ones(1, *pool.features.shape[2:])
    inside = F.avg_pool2d(ones, _pair(kernel_size), _pair(stride or kernel_size), _pair(padding))
    return Features(pool.shape, run_layer(*pool).z / inside.unsqueeze(-1))


def adaptive_pool(kind: Kind, input: Maps, output_size: Any, return_indices: bool = False) -> Any:
    """Pool the maps to a size that divides theirs."""
    (_, _, height, width), (rows, columns) = input.content.shape, _pair(output_size)
    if return_indices or not (rows and columns) or height % rows or width % columns:
        return NotImplemented
    return _pool(kind, input, (height // rows, width // columns), None, 0)


def mean(input: Maps, dim: Any = None, keepdim: bool = False, **options: Any) -> Any:
    """Take the mean over the height and the width."""
    if options or not isinstance(dim, tuple | list) or sorted(n % 4 for n in dim) != [2, 3]:
        return NotImplemented
    return adaptive_pool(Kind.MEAN_POOL, input, 1) if keepdim else cell_means(input, 1)


def cell_means(input: Maps, cells: int) -> Any:
    """Take the means over a grid of cells, as an ordinary tensor with a row for each example."""
    if (pool := adaptive_pool(Kind.MEAN_POOL, input, cells)) is NotImplemented:
        return pool
    return from_blocks(run_layer(*pool).z, pool.shape, True).permute(0, 2, 3, 1).flatten(1)


def _pool(
    kind: Kind, input: Maps, taps: Pair, stride: Pair | None, padding: Pair, ceil_mode: bool = False
) -> Any:
    batch, channels, height, width = (before := input.content).shape
    y, x = zip(_pair(taps), _pair(stride or taps), _pair(padding), (1, 1), strict=True)
    if not all(taps > 0 and stride > 0 and 0 <= 2 * pad <= taps for taps, stride, pad, _ in (y, x)):
        return NotImplemented
    result = batch, channels, _windows(height, y, ceil_mode), _windows(width, x, ceil_mode)
    if min(result) < 1:
        return NotImplemented
    halves = kind is Kind.MAX_POOL and y == x == HALVING and not (height % 2 or width % 2)
    if halves and isinstance(before, LayerCall) and _can_end_in_pooling(before.layer):
        return before._replace(layer=before.layer._replace(pools=True), shape=result)
    return LayerCall(input.features(), Layer(kind, 1, y, x), result)


def _can_end_in_pooling(layer: Layer) -> bool:
    return layer.kind is Kind.CONVOLUTION and not layer.pools


def _windows(length: int, axis: Axis, ceil_mode: bool = False) -> int:
    """Count the windows along one axis. With `ceil_mode`, the last may reach past the padding."""
    taps, stride, padding, dilation = axis
    room = length + 2 * padding - dilation * (taps - 1) - 1
    if not ceil_mode:
        return room // stride + 1
    return min(-(-room // stride), (length + padding - 1) // stride) + 1


def _pair(value: Any) -> tuple[int, int]:
    return (value[0], value[-1]) if isinstance(value, tuple | list) else (value, value)
