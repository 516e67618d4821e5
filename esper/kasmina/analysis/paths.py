"""This module counts the layers between a model's input and each tensor, in one forward pass."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from esper.kasmina.calls import Inputs, tensors_in
from esper.leyline.reports import PathSummary

# These match the names of PyTorch's functions.
_CONVOLUTION = re.compile(r"conv(_transpose)?[123]d")
_PRODUCT = re.compile(r"linear|(add|baddb|b)?mm|(__r?)?matmul(__)?|einsum")
_ATTENTION = re.compile(r"scaled_dot_product_attention")
_WHOLE_LAYER = re.compile(r"multi_head_attention_forward|lstm|gru|rnn_(tanh|relu)")
_POOL = re.compile(r".*pool[123]d.*|mean|amax")
# A norm that is written as a formula, as Llama's is, is recognised by its square root.
_NORM = re.compile(r"(batch|group|instance|layer|rms)_norm|normalize|r?sqrt|std")
_ACTIVATION = re.compile(r"(leaky_|p)?relu6?_?|[gs]?elu|silu|mish|hard(swish|tanh)_?|tanh|sigmoid")


class PathTracer(TorchFunctionMode):
    """This mode counts the layers, norms and activations on the way to each tensor in a model."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._up_to = WeakIdKeyDictionary()
        for tensor in tensors_in(inputs):
            self._up_to[tensor] = PathSummary()
        self.whole = PathSummary()  # up to the deepest layer
        self._marks = WeakIdKeyDictionary()  # the marks that every path to a tensor passes
        self.unavoidable: frozenset[str] = frozenset()  # the marks of the deepest layer

    def mark(self, tensor: Tensor, name: str) -> None:
        """Label a tensor, to learn later whether any skip connection in the model bypasses it."""
        self._marks[tensor] = self._marks.get(tensor, frozenset()) | {name}
        if self.up_to(tensor).layers == self.whole.layers:  # the model may end here
            self.unavoidable = self._marks[tensor]

    def up_to(self, tensor: Tensor) -> PathSummary:
        """Return counts of the layers, norms and activations from the model's input to a tensor."""
        path: PathSummary = self._up_to.get(tensor, PathSummary())
        return path

    def after(self, first: PathSummary) -> PathSummary:
        """Return the whole model's counts of layers, norms and activations, minus `first`."""
        pairs = zip(astuple(self.whole), astuple(first), strict=True)
        rest = PathSummary(*(max(whole - own, 0) for whole, own in pairs))
        return replace(rest, width=self.whole.width)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        given = list(tensors_in((args, kwargs)))
        if followed := [each for each in given if each in self._up_to]:
            dilation = (kwargs or {}).get("dilation", args[5] if len(args) > 5 else 1)
            for tensor in tensors_in(output):
                # A mask or a gate is smaller than what it scales, and skips nothing.
                full = [each for each in followed if each.numel() == tensor.numel()] or followed
                path = before = self._joined(followed, full)
                marks = frozenset.intersection(*(self._marks.get(h, frozenset()) for h in full))
                with suppress(Exception):  # a quantized function may share only the name
                    name = func.__name__
                    path = _through(name, before, given, followed, tensor, dilation)
                if path.layers > self.whole.layers:
                    self.whole, self.unavoidable = path, marks
                self._up_to[tensor], self._marks[tensor] = path, marks
        return output

    def _joined(self, followed: list[Tensor], full_sized: list[Tensor]) -> PathSummary:
        """Merge the layer counts of an operator's inputs into one, based on the deepest input."""
        paths, full = list(map(self.up_to, followed)), list(map(self.up_to, full_sized))
        return replace(
            max(paths, key=lambda path: (path.layers, path.norms, path.activations)),
            unskipped=min(path.unskipped for path in full),
            reach=max(path.reach for path in paths),
            pooled=min(path.pooled for path in full),
        )


def _through(
    name: str,
    path: PathSummary,
    given: list[Tensor],
    followed: list[Tensor],
    out: Tensor,
    dilation: Any,
) -> PathSummary:
    h = followed[0]
    if _CONVOLUTION.fullmatch(name):
        spacing = 1 if "transpose" in name else dilation
        spacing = spacing if isinstance(spacing, int) else spacing[-1]
        return _layer(path, out.size(1), (given[1].size(-1) - 1) * spacing / h.size(-1))
    if _WHOLE_LAYER.fullmatch(name):
        return _layer(path, out.size(-1), reach=1)
    if _PRODUCT.fullmatch(name) and len(followed) == 1 and given[-1] is not h:
        return _layer(path, out.size(-1) if out.dim() else 1)
    if _PRODUCT.fullmatch(name) or _ATTENTION.fullmatch(name):  # it mixes positions
        return replace(path, reach=path.reach + 1)
    if _POOL.fullmatch(name) and out.numel():
        is_map = "pool" in name and out.size(-1) > 1
        reach = max(1 / out.size(-1) - 1 / h.size(-1), 0) if is_map else 0
        merged = max(math.log2(max(h.numel(), 1) / out.numel()), 0)
        return replace(path, reach=path.reach + reach, pooled=path.pooled + merged)
    return replace(
        path,
        norms=path.norms + bool(_NORM.fullmatch(name)),
        activations=path.activations + bool(_ACTIVATION.fullmatch(name)),
    )


def _layer(path: PathSummary, width: int, reach: float = 0) -> PathSummary:
    layers, unskipped = path.layers + 1, path.unskipped + 1
    return replace(path, layers=layers, unskipped=unskipped, reach=path.reach + reach, width=width)
