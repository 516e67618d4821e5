"""Which axis of each tensor holds its channels, followed through one forward pass."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from esper.kasmina.calls import tensors_in

# PyTorch's functions that take their channels, and give them, on a known axis.
_FIRST = {
    *(f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)),
    *("batch_norm", "group_norm", "instance_norm"),
}
_LAST = {
    "linear",
    "embedding",
    "multi_head_attention_forward",
    "lstm",
    "gru",
    "rnn_tanh",
    "rnn_relu",
}
_LAST_WITH_A_WEIGHT = {"matmul", "addmm"}
_NORMS = {"layer_norm", "rms_norm"}  # a norm over one axis is over the channels
_RESHAPES = {"reshape", "flatten", "unflatten", "einsum"}  # these may move axes without a view


class ChannelAxes(TorchFunctionMode):
    """This mode finds each tensor's channel axis from the layers, and tracks it as it moves."""

    def __init__(self) -> None:
        super().__init__()
        self._axes = WeakIdKeyDictionary()
        self.has_2d_convolutions = False
        self.flags = 0  # the values in masks that the model computes, such as `tokens != 0`

    def of(self, tensor: Tensor) -> int | None:
        """Return the channel axis of a tensor, or None if no layer has shown it."""
        axis: int | None = self._axes.get(tensor)
        return axis

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        name, given = getattr(func, "__name__", ""), list(tensors_in((args, kwargs)))
        self.has_2d_convolutions |= name == "conv2d"
        for tensor in tensors_in(output):
            if tensor.dim() < 2 or tensor.is_nested or not given:
                continue
            if tensor.dtype is torch.bool and (tensor.dim() == 2 or given[0].dtype is torch.long):
                self.flags += tensor.numel()
            elif (axis := _layers_axis(name, args, given)) is not None:
                self._axes[tensor] = axis % tensor.dim()
                if given[0].is_floating_point() and given[0].dim() == tensor.dim():
                    self._axes.setdefault(given[0], axis % tensor.dim())
            elif tensor not in self._axes:
                self._inherit(tensor, given, moved=name in _RESHAPES or tensor._is_view())
        return output

    def _inherit(self, tensor: Tensor, given: list[Tensor], moved: bool) -> None:
        for source in sorted(given, key=lambda each: each.shape != tensor.shape):
            if (axis := self.of(source)) is None:
                continue
            if not moved and source.dim() == tensor.dim():
                self._axes[tensor] = axis
                return
            found = [n for n, size in enumerate(tensor.shape) if size == source.size(axis)]
            if len(found) > 1 or (not found and source.dim() == tensor.dim()):  # a tie, or a slice
                among = found or range(tensor.dim())
                found = [n for n in among if tensor.stride(n) == source.stride(axis)]
                found = [n for n in found if tensor.size(n) > 1] or found
            if len(found) == 1:
                self._axes[tensor] = found[0]
                return


def _layers_axis(name: str, args: Any, given: list[Tensor]) -> int | None:
    if name in _FIRST:
        return 1
    is_linear = name in _LAST_WITH_A_WEIGHT and isinstance(given[-1], nn.Parameter)
    is_norm = name in _NORMS and len(args) > 1 and len(args[1]) == 1
    return -1 if name in _LAST or is_linear or is_norm else None
