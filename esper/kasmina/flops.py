"""Counts the floating-point operations of a model, from one forward pass that leaves no trace."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from esper.kasmina.calls import Inputs, call

# For each value that any other operator writes. It is what a norm takes, and more than a ReLU
# does, but both wait for memory.
PER_ACTIVATION = 4
_FREE = (torch.ops.aten._unsafe_view, torch.ops.aten.empty)


@dataclass(frozen=True)
class Flops:
    inference: float = 0.0
    training: float = 0.0  # forward and backward


def count_flops(model: nn.Module, inputs: Inputs, examples: int) -> Flops:
    """For each of the `examples` in `inputs`. The caller has put the model in evaluation mode.

    Products count as in PyTorch's `FlopCounterMode`, and again for each factor's gradient.
    """
    counter = _Counter()  # type: ignore[no-untyped-call]
    with _in_plain_operators(), torch.enable_grad(), counter:
        call(model, inputs)
    return Flops(counter.forward / examples, (counter.forward + counter.backward) / examples)


class _Counter(TorchDispatchMode):
    forward = backward = 0

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        first = output[0] if isinstance(output, tuple) and output else output
        operands = [each for each in args if isinstance(each, Tensor)]
        if formula := flop_registry.get(func.overloadpacket):
            flops = formula(*args, **(kwargs or {}), out_val=output)
            factors = operands[:2] if "conv" in func.__name__ else operands[-2:]  # and no bias
            gradients = sum(each.requires_grad for each in factors)
        elif func.is_view or func.overloadpacket in _FREE or not _is_float(first):
            return output
        else:
            flops = PER_ACTIVATION * first.numel()
            gradients = 2 * any(each.requires_grad for each in operands)
        self.forward += flops
        self.backward += flops * gradients
        return output


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


@contextmanager
def _in_plain_operators() -> Iterator[None]:
    """Fused attention, transformer layers and recurrences hide their products."""
    backends = torch.backends
    before = backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, backends.cudnn.enabled
    _allow_fused(False, False, False)
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        _allow_fused(*before)


def _allow_fused(attention: bool, mkldnn: Any, cudnn: Any) -> None:
    torch.backends.mha.set_fastpath_enabled(attention)
    torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled = mkldnn, cudnn
