"""This module estimates the work that one call of a PyTorch operator does.

An operator that is in none of these tables has no formula. It is never assumed to be cheap.
"""

import math
import re
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from esper.kasmina.calls import map_tensors, tensors_in
from esper.seeding import seeded

REPEATS = 5  # the quickest counts, since a busy machine only ever adds time
# Each call is timed once in a process, so that a model and its twin get the same price.
_FLOPS: dict[tuple[object, ...], float] = {}


class Work(NamedTuple):
    """This is the cost of one operator's forward pass, in arithmetic and in memory traffic.

    Attributes:
        flops: Its arithmetic, as in a matrix product.
        factors: The operands whose gradient takes that arithmetic again.
        values: The values that it passes through memory, as a norm or an activation does.
    """

    flops: float = 0
    factors: Sequence[Tensor] = ()
    values: int = 0


Formula = Callable[[Any, Any, Any], Work]  # of a call's arguments, its keywords and its output


def _names(*patterns: str) -> Callable[[str], object]:
    return re.compile("|".join(" ".join(patterns).split())).fullmatch


# Operators go by their names without the underscores at either end.
_FREE_LIBRARIES = _names("prim profiler _?c10d.* fsdp")
_FREE = _names("unsafe_view unsafe_split.* empty")
_ELEMENTWISE = _names(
    # Reductions, norms and losses.
    "sum nansum prod mean var.* std.* a?(max|min) aminmax arg(max|min) all any is_a.*_true dist",
    "count_nonzero trace cum.* log(cum)?sumexp .*softmax.* .*norm (native_)?batch_norm.*",
    "weight_norm_interface .*_loss.* binary_cross_entropy.* segment_reduce hist.* bincount",
    # Activations and arithmetic that PyTorch does not tag as pointwise.
    ".*elu.* glu silu mish hard.* soft(plus|shrink) log_sigmoid.* threshold special_.* foreach_.*",
    "abs eq ne [lg][et] rsub floor_divide copysign xlogy heaviside complex polar addr",
    "linalg_cross isin (de|fake_)?quantize_per.* dequantize fused_moving_avg.*",
    # Pooling and resampling.
    r".*pool\dd.* upsample.* (cudnn_)?(grid_sampler|affine_grid).* im2col col2im .*shuffle",
    # Copies and look-ups.
    ".*copy.* .*clone cat stack chunk_cat block_diag diag_embed .*_pad.* pad.* repeat.* roll",
    "flip rot90 tri[lu].* (unsafe_)?(index|masked).* gather .*scatter.* take put embedding",
    "nonzero.* searchsorted bucketize lu_unpack resize.* set lift.* detach squeeze unsqueeze t",
    "transpose as_strided to_.* coalesced? convert_indices.* nested_.* pin_memory",
    "sparse_(coo|compressed)_tensor.* sparse_(mask|sum)",
    # New tensors.
    "new_.* empty.* zeros?(_like)? ones(_like)? full.* fill scalar_tensor a?range (lin|log)space",
    "eye .*_window fft_r?fftfreq efficientzerotensor .*dropout rand.* uniform .*normal.*",
    "bernoulli multinomial exponential cauchy geometric poisson binomial standard_gamma",
    "sample_dirichlet",
)
_SORT = _names("sort topk kthvalue (nan)?median mode unique.*")
_PRODUCT = _names(
    "b?mm mv v?dot matmul linear int_mm hspmm sparse_sparse_matmul sparse_mm_reduce_impl",
    "(scaled_)?(grouped_)?mm(_v2)? grouped_mm_fallback weight_int[48]pack_mm.*",
)
_SUM_AND_PRODUCT = _names("(sparse_|sparse_sampled_|ssp)?addmm b?addbmm addmv addmm_activation")
_PER_COORDINATE = {"euclidean_dist": 2, "cdist_forward": 3, "pdist_forward": 3}
# Multiples of m n min(m, n) for an m × n matrix, after Golub and Van Loan's counts for square ones.
_FACTORIZATIONS = {
    **dict.fromkeys(("cholesky", "linalg_cholesky_ex", "linalg_ldl_factor_ex"), 1 / 3),
    **dict.fromkeys(("linalg_lu", "linalg_lu_factor_ex", "linalg_det", "linalg_slogdet"), 2 / 3),
    **dict.fromkeys(("linalg_solve_ex", "cholesky_inverse"), 2 / 3),
    **dict.fromkeys(("geqrf", "linalg_householder_product", "linalg_lstsq"), 4 / 3),
    "linalg_inv_ex": 2,
    "linalg_qr": 8 / 3,
    "linalg_eigh": 9,
    "linalg_eigvals": 10,
    "linalg_matrix_exp": 12,
    "linalg_svd": 21,
    "linalg_pinv": 23,
    "linalg_eig": 25,
}
# Multiples of n for each value of the solution of n equations.
_SUBSTITUTIONS = {
    **dict.fromkeys(("linalg_solve_triangular", "triangular_solve"), 1),
    **dict.fromkeys(("linalg_solve_ex", "linalg_lu_solve", "linalg_ldl_solve"), 2),
    **dict.fromkeys(("linalg_lstsq", "cholesky_solve"), 2),
}


def formula_for(func: Any) -> Formula | None:
    """Return the function that estimates an operator's FLOPs, or None if there is none."""
    registered = flop_registry.get(func.overloadpacket)
    return _own_formula(func) or (registered and partial(_registered, func.__name__, registered))


def flex_attention_work(
    query: Tensor, key: Tensor, value: Tensor, _score_mod: Any, block_mask: Any
) -> Work:
    """Estimate the FLOPs of a `flex_attention` call, without the blocks that its mask skips."""
    partial_blocks, indices, full_blocks = block_mask[2:5]
    blocks = partial_blocks if full_blocks is None else partial_blocks + full_blocks
    share = blocks.double().mean().item() / indices.size(-1)
    scores = round(share * math.prod(query.shape[:-1]) * key.size(-2))
    return Work(2 * scores * (query.size(-1) + value.size(-1)), (query, key, value), scores)


@cache
def _own_formula(func: Any) -> Formula | None:
    name = func.overloadpacket.__name__.strip("_")
    if func.is_view or _FREE_LIBRARIES(func.namespace):
        return _nothing
    if func.namespace != "aten" and func.name() != "transformers::grouped_mm_fallback":
        return None
    if _FREE(name) or not any("Tensor" in str(each.type) for each in func._schema.returns):
        return _nothing  # a size, a check, or one number
    formulas: list[tuple[object, Callable[..., Work]]] = [
        (_PRODUCT(name) or _SUM_AND_PRODUCT(name), _product),
        (name == "trilinear", _bilinear),
        (name in _PER_COORDINATE, _distances),
        (name in _FACTORIZATIONS or name in _SUBSTITUTIONS, _linear_algebra),
        (name in ("fft_c2c", "fft_r2c", "fft_c2r"), _fourier_transform),
        (name in ("embedding_bag", "embedding_bag_forward_only"), _embedding_bag),
        (_SORT(name), _sort),
        (torch.Tag.pointwise in func.tags, _elementwise),
        (_ELEMENTWISE(name.removesuffix("_backward")), _elementwise),
    ]
    found = next((formula for applies, formula in formulas if applies), None)
    return found and partial(_with_first_output, found, name)


def _nothing(_args: Any, _kwargs: Any, _output: Any) -> Work:
    return Work()


def _with_first_output(
    formula: Callable[..., Work], name: str, args: Any, _kwargs: Any, output: Any
) -> Work:
    first = next(tensors_in(output), None)
    return Work() if first is None else formula(name, args, first)


def _registered(name: str, formula: Any, args: Any, kwargs: Any, output: Any) -> Work:
    operands = list(tensors_in(args))
    factors = operands[:2] if "conv" in name else operands  # and no bias
    return Work(formula(*args, **kwargs, out_val=output) * _per_product(operands), factors)


def _elementwise(_name: str, _args: Any, output: Tensor) -> Work:
    """Estimate an elementwise operator's cost as the number of non-integer values it writes."""
    parts = 2 if output.is_complex() else int(output.is_floating_point() or output.is_quantized)
    return Work(values=parts * _stored(output))


def _product(name: str, args: Any, output: Tensor) -> Work:
    left, right = args[1:3] if _SUM_AND_PRODUCT(name) else args[:2]
    terms = output.numel() * left.size(-1)
    if name == "addbmm":
        terms *= len(left)
    elif "grouped" in name and left.dim() == right.dim() == 2:  # the groups share the inner axis
        terms //= len(output)
    for operand in (left, right, output) if "sampled" in name else (left, right):
        terms = terms * _stored(operand) // max(operand.numel(), 1)
    return Work(2 * terms * _per_product([left]), (left, right))


def _bilinear(_name: str, args: Any, output: Tensor) -> Work:
    """Count the FLOPs of a bilinear layer, whose weight is (outputs, left, right)."""
    _, left, right = args[1].shape[-3:]
    return Work(2 * output.numel() * (left + 1) * right * _per_product([output]), args[:3])


def _distances(name: str, args: Any, output: Tensor) -> Work:
    points = list(tensors_in(args))
    return Work(_PER_COORDINATE[name] * output.numel() * points[0].size(-1), points)


def _linear_algebra(name: str, args: Any, output: Tensor) -> Work:
    matrix = args[1] if name in ("triangular_solve", "cholesky_solve") else args[0]
    flops = _FACTORIZATIONS.get(name, 0) * matrix.numel() * min(matrix.shape[-2:])
    flops += _SUBSTITUTIONS.get(name, 0) * output.numel() * matrix.size(-2)
    return Work(flops * _per_product([matrix]), list(tensors_in(args)))


def _fourier_transform(name: str, args: Any, output: Tensor) -> Work:
    """Count an FFT's FLOPs: 5 n log2(n) for n complex values, and half of that for real ones."""
    signal = output if name == "fft_c2r" else args[0]
    length = math.prod(signal.size(axis) for axis in args[1])
    per_value = 5 if signal.is_complex() else 2.5
    return Work(round(per_value * math.log2(max(length, 2))) * signal.numel(), args[:1])


def _embedding_bag(_name: str, args: Any, output: Tensor) -> Work:
    """Estimate an embedding bag's cost as that of an `nn.Embedding` and a sum."""
    return Work(values=args[1].numel() * output.size(-1) + output.numel())


def _sort(name: str, args: Any, output: Tensor) -> Work:
    """Estimate the comparisons in a sort, n log2(n), or in a selection such as top-k, about n."""
    axis = next((each for each in args[1:] if type(each) is int), -1)
    length = args[0].size(axis) if name == "sort" and args[0].dim() else 2
    comparisons = args[0].numel() * math.ceil(math.log2(max(length, 2)))
    return Work(comparisons, values=_elementwise(name, args, output).values)


def _stored(tensor: Tensor) -> int:
    """Count the values that a tensor keeps, which for a sparse one leaves out its zeros."""
    if tensor.is_sparse:
        return tensor._values().numel()
    return (tensor.values() if "sparse" in str(tensor.layout) else tensor).numel()


def _per_product(operands: Sequence[Tensor]) -> int:
    return 4 if any(each.is_complex() for each in operands) else 1


def timed_flops(func: Callable[..., Any], args: Any, kwargs: Any, output: Any) -> float:
    """Estimate a call's FLOPs by timing it against a matrix product on the same device.

    The result is rounded to a power of two, so that other processes usually find the same.
    """
    key = func, tuple(map(_signature, tree_leaves((args, kwargs, output))))
    if key not in _FLOPS:
        device = next(tensors_in((args, kwargs)), torch.empty(0)).device
        with torch.no_grad(), seeded(0):
            args, kwargs = map_tensors(Tensor.clone, (args, kwargs))  # it may write to them
            overhead, flops_per_second = _speed(device)
            seconds = _seconds(partial(func, *args, **kwargs), device) - overhead
        _FLOPS[key] = 2.0 ** round(math.log2(max(seconds * flops_per_second, 1)))
    return _FLOPS[key]


def _signature(value: Any) -> object:
    """Return a cache key for an operator's argument, such as a tensor's shape, type and device."""
    if isinstance(value, Tensor):
        return value.numel() if value.is_nested else value.shape, value.dtype, value.device
    return value if isinstance(value, int | str) else type(value)


@cache
def _speed(device: torch.device) -> tuple[float, float]:
    """Measure a device's overhead per call, in seconds, and its FLOPs per second."""
    size = 256 if device.type in ("cpu", "meta") else 2048
    matrix = torch.ones(size, size, device=device)
    overhead = _seconds(partial(torch.ops.aten.neg.default, matrix[0, :1]), device)
    return overhead, 2 * size**3 / _seconds(partial(torch.mm, matrix, matrix), device)


def _seconds(function: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type not in ("cpu", "meta"):
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    def once() -> float:
        started = now()
        function()
        return now() - started

    return min(once() for _ in range(REPEATS))
