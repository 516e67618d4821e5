"""This module counts a model's floating-point operations (FLOPs), without changing the model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn
from torch._ops import HigherOrderOperator
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from esper.kasmina.analysis.operator_work import Work, flex_attention_work, formula_for, timed_flops
from esper.kasmina.calls import Inputs, call, tensors_in

# These FLOPs are charged for each value that an elementwise operator writes. A ReLU does fewer
# than a norm, but memory traffic limits both.
PER_ACTIVATION = 4
EXAMPLES = 2  # in the smallest batch that is measured
_KEYS = torch._C.DispatchKey


@dataclass(frozen=True)
class Flops:
    """This is a model's or module's FLOP count for one example, at inference and in training."""

    inference: float = 0.0
    training: float = 0.0  # forward and backward


@dataclass(frozen=True)
class Count:
    """This is the FLOP count of one whole batch, split into its forward and backward passes.

    Attributes:
        forward: Those of its forward pass.
        backward: Those of its backward pass.
        constants: The part of `forward` that fills tensors from nothing, as for a causal mask.
        is_timed: Whether some operator had no formula.
    """

    forward: float
    backward: float
    constants: float
    is_timed: bool

    def per_example(self, examples: int) -> Flops:
        """Return the FLOPs for each of the batch's examples."""
        return Flops(self.forward / examples, (self.forward + self.backward) / examples)


def count_flops(model: nn.Module, inputs: Inputs, examples: int) -> Flops:
    """Count a model's inference and training FLOPs per example, by running it on `inputs`."""
    return count_batch(model, inputs).per_example(examples)


def flops_in_batches(batch_size: int, pair: Count, count: Callable[[int], Count]) -> Flops:
    """Estimate the FLOPs per example at `batch_size`, from two small batches where possible.

    Work on weights, such as a weight norm's, is done once for a batch. Two small batches tell it
    from the work on examples. Constants cost little, and keep the share that they have in `pair`.

    Args:
        batch_size: The examples in a training batch.
        pair: The count for `EXAMPLES` examples.
        count: Counts a batch of a given size, made of those same examples.
    """
    if batch_size == EXAMPLES:
        return pair.per_example(EXAMPLES)
    if batch_size > 2 * EXAMPLES and not pair.is_timed:  # times are too rough to subtract
        double = count(2 * EXAMPLES)
        forward = 2 * (pair.forward - pair.constants) - (double.forward - double.constants)
        backward = 2 * pair.backward - double.backward
        if min(forward, backward) >= 0:  # or else the cost grows faster than the batch
            flops, saved = pair.per_example(EXAMPLES), 1 / EXAMPLES - 1 / batch_size
            return Flops(
                flops.inference - saved * forward, flops.training - saved * (forward + backward)
            )
    return count(batch_size).per_example(batch_size)


@torch.inference_mode(False)
def count_batch(model: nn.Module, inputs: Inputs) -> Count:
    """Return the forward and backward FLOPs of a model on one batch, by running it.

    Products count as in PyTorch's `FlopCounterMode`, and again for each factor that a gradient
    reaches. The caller's autocast is left out, unless the model cannot run without it.
    """
    devices = {each.device.type for each in (*model.parameters(), *tensors_in(inputs))}
    cast = list(filter(torch.is_autocast_enabled, filter(torch.amp.is_autocast_available, devices)))
    with without_autocast_cache(), _in_plain_operators(), torch.enable_grad():
        try:
            with ExitStack() as stack:
                for device in cast:
                    stack.enter_context(torch.autocast(device, enabled=False))
                return _count(model, inputs)
        except RuntimeError:
            if not cast:
                raise
        return _count(model, inputs)  # its weights or inputs have several precisions


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Keep autocast from storing the weights that it casts, which training would then reuse."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def _count(model: nn.Module, inputs: Inputs) -> Count:
    counter = _Counter()
    with _HigherOrderOperators(counter), counter:
        output = call(model, inputs)
    outputs = list(tensors_in(output))
    nodes = nodes_behind(outputs) | {None} if outputs else counter.backward.keys()
    backward = sum(flops for node, flops in counter.backward.items() if node in nodes)
    return Count(counter.forward, backward, counter.constants, counter.is_timed)


def nodes_behind(outputs: list[Tensor]) -> set[int | None]:
    """Return the IDs of the autograd nodes that a backward pass from `outputs` would run."""
    seen, waiting = set(), [each.grad_fn for each in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return {node._sequence_nr() for node in seen}


class _Counter(TorchDispatchMode):
    """This dispatch mode adds up the forward and backward FLOPs of each operator that runs."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.forward = self.constants = 0.0
        self.is_timed = self.has_product = False
        # By the number of the autograd node that does it, or None where that is not known.
        self.backward: dict[int | None, float] = defaultdict(float)
        self._constant = WeakIdKeyDictionary()
        self._learning = WeakIdKeyDictionary()  # inside an `autograd.Function`, which has no graph

    def __torch_dispatch__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Autograd has just made this operator's node. Writing to a view replaces that node.
        node = None if func._schema.is_mutable else torch._C._autograd._get_sequence_nr() - 1
        if formula := formula_for(func):
            output = func(*args, **kwargs)
            work = formula(args, kwargs, output)
        elif func._can_decompose() and _has_plain_operands(args, kwargs):
            with self:
                return func.decompose(*args, **kwargs)
        else:
            output, flops = _looked_into(func, args, kwargs)
            if flops is None:
                work = self.time(func, args, kwargs, output)
            else:
                work = Work(flops, list(tensors_in(args)))
        self.add(work, args, output, node)
        return output

    def time(self, func: Any, args: Any, kwargs: Any, output: Any) -> Work:
        """Estimate the FLOPs of an operator that has no formula, by timing the call."""
        self.is_timed, operands = True, list(tensors_in((args, kwargs)))
        least = PER_ACTIVATION * max(map(Tensor.numel, operands), default=1)
        return Work(max(timed_flops(func, args, kwargs, output), least), operands)

    def add(self, work: Work, args: Any, output: Any, node: int | None) -> None:
        """Add one operator call's FLOPs to the forward and backward totals."""
        passing = PER_ACTIVATION * work.values
        self.forward += work.flops + passing
        self.has_product |= work.flops > 0
        is_constant = all(self._constant.get(each) for each in tensors_in(args))
        self.constants += passing * is_constant
        in_function = not torch._C._is_fwd_grad_enabled()
        if in_function or torch.is_grad_enabled():
            gradients = sum(map(self._learns, work.factors))
            is_learning = any(self._learns(each) for each in args if isinstance(each, Tensor))
            self.backward[node] += work.flops * gradients + 2 * passing * is_learning
        for tensor in tensors_in(output):
            self._constant[tensor] = is_constant
            if in_function and (tensor.is_floating_point() or tensor.is_complex()):
                self._learning[tensor] = any(map(self._learns, tensors_in(args)))

    def _learns(self, tensor: Tensor) -> bool:
        in_function = not torch._C._is_fwd_grad_enabled()
        return tensor.requires_grad or (in_function and self._learning.get(tensor, False))


def _has_plain_operands(args: Any, kwargs: Any) -> bool:
    """Tell whether a call has tensor arguments, all of them plain tensors or parameters."""
    kinds = {type(each) for each in tensors_in((args, kwargs))}
    return bool(kinds) and kinds <= {Tensor, nn.Parameter}


def _looked_into(func: Any, args: Any, kwargs: Any) -> tuple[Any, float | None]:
    """Run an operator; return its output and, for a custom one, the FLOPs of its inner calls.

    The count is None if a kernel of its own may do most of the work, as when it calls no product.
    """
    if func.namespace == "aten" or not _has_plain_operands(args, kwargs):
        return func(*args, **kwargs), None
    keys = reduce(or_, map(torch._C._dispatch_keys, tensors_in((args, kwargs))))
    keys &= torch._C._dispatch_keyset_full_after(_KEYS.Python)
    with _Counter() as inner:
        output = func.redispatch(keys, *args, **kwargs)
    return output, inner.forward if inner.has_product and not inner.is_timed else None


class _HigherOrderOperators(TorchFunctionMode):
    """This mode counts the FLOPs inside higher-order operators, such as `torch.cond`."""

    def __init__(self, counter: _Counter) -> None:
        super().__init__()
        self._counter = counter

    def __torch_function__(self, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, HigherOrderOperator):
            return func(*args, **kwargs)
        eager = func.py_kernels.get(_KEYS.CompositeExplicitAutograd)
        with _disable_current_modes():
            if func.name() == "flex_attention":
                output, work = func(*args, **kwargs), flex_attention_work(*args[:5])
            elif eager and any(map(callable, args)):
                return eager(*(self._counted(a) if callable(a) else a for a in args), **kwargs)
            else:
                output = func(*args, **kwargs)
                work = self._counter.time(func, args, kwargs, output)
        self._counter.add(work, args, output, node=None)
        return output

    def _counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def counted(*args: Any, **kwargs: Any) -> Any:
            with self, self._counter:
                return function(*args, **kwargs)

        return counted


@contextmanager
def _in_plain_operators() -> Iterator[None]:
    """Turn off fused attention and recurrent kernels, which would hide their matrix products."""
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
