"""This module switches a built-in CNN, and the modules added to it, to the fused CPU kernels.

`fuse` gives each module that has a kernel a subclass, which calls that kernel for inputs that suit
it and otherwise runs the module's own code. Weights and `state_dict` keys stay as they are.
"""

from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from esper.kasmina.hosts import CNNHost, ConvBlock
from esper.kasmina.hosts.attention import AttentionContext
from esper.kasmina.kernels.classifier import head
from esper.kasmina.kernels.convolution import BatchNorm, bias_inputs, conv_unit, norm_inputs, serves
from esper.kasmina.kernels.layout import in_lanes, is_fused
from esper.kasmina.kernels.seed_operators import gated_blend, grid_dense, group_norm, squeeze_excite
from esper.kasmina.seeds.cnn_blueprints import (
    CNN_BLUEPRINTS,
    ConvResidual,
    Depthwise,
    GridDense,
    SampleNorm,
    SqueezeExcite,
)
from esper.kasmina.seeds.seed import SampleGate, Seed, blend
from esper.leyline.actions import BlendStyle

M = TypeVar("M", bound=nn.Module)


def fuse(model: M) -> M:
    """Switch a model, and any module added to it later, to the fused CPU kernels, in place."""
    for module in model.modules():
        module.__class__ = _FUSED.get(type(module), type(module))
    return model


def fused_blend(
    style: BlendStyle, h: Tensor, s: Tensor, alpha: float, gate: nn.Module | None
) -> Tensor:
    """Return features `h` with an added module's output `s` mixed in, by a kernel if possible."""
    if not is_fused(h):
        return blend(style, h, s, alpha, gate)
    if style is BlendStyle.GATED_GATE and isinstance(gate, SampleGate):
        return gated_blend(h, s.to(h.dtype), gate.score.weight, gate.score.bias, alpha)
    return in_lanes(blend(style, h, in_lanes(s), alpha, gate))


class _FusedHost(CNNHost):
    """This CNN runs its classifier head, and each module added to it, with fused kernels."""

    def adapt(self, seed: nn.Module) -> None:
        super().adapt(fuse(seed))

    def _logits(self, h: Tensor) -> Tensor:
        return head(h, self.head.weight, self.head.bias) if is_fused(h) else super()._logits(h)


class _FusedConvBlock(ConvBlock):
    """This block runs its convolution, pool, norm and ReLU as one kernel."""

    def forward(self, x: Tensor) -> Tensor:
        if not serves(x, conv := self.conv):
            return super().forward(x)
        bias, norm = conv.bias, cast(BatchNorm, self.norm)
        then = norm_inputs(norm) if bias is None else bias_inputs(bias)
        return conv_unit(x, conv.weight, then, self.pools)


class _FusedSeed(Seed):
    """This variant of an added module mixes its output in with the fused CPU kernels' layout."""

    def _blended(self, h: Tensor, alpha: float, context: AttentionContext | None) -> Tensor:
        if self._order or not is_fused(h):
            return super()._blended(h, alpha, context)
        is_built_in = self.blueprint in CNN_BLUEPRINTS  # a user's blueprint may rely on `view`
        given = h if is_built_in else h.contiguous(memory_format=torch.channels_last)
        return fused_blend(self.style, h, self._bodys_output(given, context), alpha, self.gate)


class _FusedSqueezeExcite(SqueezeExcite):
    """This runs a whole squeeze-and-excite block as one kernel."""

    def forward(self, h: Tensor) -> Tensor:
        norm, squeeze, _, expand = cast(Any, self.excite)
        return squeeze_excite(h, norm, squeeze, expand) if is_fused(h) else super().forward(h)


class _FusedSampleNorm(SampleNorm):
    """This normalises each example over its channels and pixels, in one C++ kernel."""

    def forward(self, h: Tensor) -> Tensor:
        if not is_fused(h):
            return super().forward(h)
        return group_norm(h, self.weight, self.bias, self.eps)


class _FusedConvResidual(ConvResidual):
    """This runs each convolution with its norm and ReLU as one kernel."""

    def forward(self, h: Tensor) -> Tensor:
        layers: list[Any] = list(self)
        convs, norms, added = layers[::3], layers[1::3], h
        if not serves(h, *convs):
            return super().forward(h)
        for conv, norm in zip(convs, norms, strict=True):
            residual = h if conv is convs[-1] else None
            added = conv_unit(added, conv.weight, norm_inputs(norm), residual=residual)
        return added


class _FusedDepthwise(Depthwise):
    """This runs a depthwise and a 1×1 convolution as one kernel."""

    def forward(self, h: Tensor) -> Tensor:
        spatial, mixing, norm, _ = cast(Any, self)
        if not serves(h, spatial, mixing):
            return super().forward(h)
        merged = mixing.weight * spatial.weight.transpose(0, 1)  # the two as one 3×3 convolution
        return conv_unit(h, merged, norm_inputs(norm), residual=h)


class _FusedGridDense(GridDense):
    """This runs `GridDense` (grid pooling, dense layers and a residual sum) as one kernel."""

    def forward(self, h: Tensor) -> Tensor:
        layers: list[Any] = list(self.dense)
        return grid_dense(h, self.CELLS, *layers) if is_fused(h) else super().forward(h)


_FUSED: dict[type, type[Any]] = {
    CNNHost: _FusedHost,
    ConvBlock: _FusedConvBlock,
    Seed: _FusedSeed,
    SqueezeExcite: _FusedSqueezeExcite,
    SampleNorm: _FusedSampleNorm,
    ConvResidual: _FusedConvResidual,
    Depthwise: _FusedDepthwise,
    GridDense: _FusedGridDense,
}
