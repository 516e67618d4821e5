"""What lies between a model's input and each of its tensors, followed through one forward pass."""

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
from esper.leyline.structure import Stretch

# By the names of PyTorch's functions.
_CONVOLUTION = re.compile(r"conv(_transpose)?[123]d")
_PRODUCT = re.compile(r"linear|(add|baddb|b)?mm|(__r?)?matmul(__)?|einsum")
_ATTENTION = re.compile(r"scaled_dot_product_attention")
_WHOLE_LAYER = re.compile(r"multi_head_attention_forward|lstm|gru|rnn_(tanh|relu)")
_POOL = re.compile(r".*pool[123]d.*|mean|amax")
# One that is written out, as Llama's is, shows by the root that it takes.
_NORM = re.compile(r"(batch|group|instance|layer|rms)_norm|normalize|r?sqrt|std")
_ACTIVATION = re.compile(r"(leaky_|p)?relu6?_?|[gs]?elu|silu|mish|hard(swish|tanh)_?|tanh|sigmoid")


class Stretches(TorchFunctionMode):
    """It only watches. What it cannot see into, such as TorchScript, counts as nothing."""

    def __init__(self, inputs: Inputs) -> None:
        super().__init__()
        self._up_to = WeakIdKeyDictionary()
        for tensor in tensors_in(inputs):
            self._up_to[tensor] = Stretch()
        self.whole = Stretch()  # up to the deepest layer
        self._marks = WeakIdKeyDictionary()  # those that every way to a tensor passes
        self.unavoidable: frozenset[str] = frozenset()  # those of the deepest layer

    def mark(self, tensor: Tensor, name: str) -> None:
        self._marks[tensor] = self._marks.get(tensor, frozenset()) | {name}
        if self.up_to(tensor).layers == self.whole.layers:  # the model may end here
            self.unavoidable = self._marks[tensor]

    def up_to(self, tensor: Tensor) -> Stretch:
        stretch: Stretch = self._up_to.get(tensor, Stretch())
        return stretch

    def after(self, first: Stretch) -> Stretch:
        pairs = zip(astuple(self.whole), astuple(first), strict=True)
        rest = Stretch(*(max(whole - own, 0) for whole, own in pairs))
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
                stretch = before = self._joined(followed, full)
                marks = frozenset.intersection(*(self._marks.get(h, frozenset()) for h in full))
                with suppress(Exception):  # a namesake with other arguments, as a quantized one
                    name = func.__name__
                    stretch = _through(name, before, given, followed, tensor, dilation)
                if stretch.layers > self.whole.layers:
                    self.whole, self.unavoidable = stretch, marks
                self._up_to[tensor], self._marks[tensor] = stretch, marks
        return output

    def _joined(self, followed: list[Tensor], full_sized: list[Tensor]) -> Stretch:
        """Where ways meet."""
        ways, full = list(map(self.up_to, followed)), list(map(self.up_to, full_sized))
        return replace(
            max(ways, key=lambda way: (way.layers, way.norms, way.activations)),
            unskipped=min(way.unskipped for way in full),
            reach=max(way.reach for way in ways),
            pooled=min(way.pooled for way in full),
        )


def _through(
    name: str, way: Stretch, given: list[Tensor], followed: list[Tensor], out: Tensor, dilation: Any
) -> Stretch:
    h = followed[0]
    if _CONVOLUTION.fullmatch(name):
        spacing = 1 if "transpose" in name else dilation
        spacing = spacing if isinstance(spacing, int) else spacing[-1]
        return _layer(way, out.size(1), (given[1].size(-1) - 1) * spacing / h.size(-1))
    if _WHOLE_LAYER.fullmatch(name):
        return _layer(way, out.size(-1), reach=1)
    if _PRODUCT.fullmatch(name) and len(followed) == 1 and given[-1] is not h:
        return _layer(way, out.size(-1) if out.dim() else 1)
    if _PRODUCT.fullmatch(name) or _ATTENTION.fullmatch(name):  # it mixes positions
        return replace(way, reach=way.reach + 1)
    if _POOL.fullmatch(name) and out.numel():
        is_map = "pool" in name and out.size(-1) > 1
        reach = max(1 / out.size(-1) - 1 / h.size(-1), 0) if is_map else 0
        merged = max(math.log2(max(h.numel(), 1) / out.numel()), 0)
        return replace(way, reach=way.reach + reach, pooled=way.pooled + merged)
    return replace(
        way,
        norms=way.norms + bool(_NORM.fullmatch(name)),
        activations=way.activations + bool(_ACTIVATION.fullmatch(name)),
    )


def _layer(way: Stretch, width: int, reach: float = 0) -> Stretch:
    layers, unskipped = way.layers + 1, way.unskipped + 1
    return replace(way, layers=layers, unskipped=unskipped, reach=way.reach + reach, width=width)
