"""This module decides whether a task's model runs on the fused CPU kernels, and runs it there."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from esper.errors import ConfigError
from esper.kasmina.calls import call, map_tensors, with_batch_size
from esper.kasmina.hosts import CNNHost
from esper.kasmina.kernels import why_unavailable
from esper.kasmina.kernels.launching import Recording
from esper.kasmina.kernels.library import thread_starter
from esper.kasmina.kernels.mode import FusedMode
from esper.kasmina.kernels.operators import UnservedError
from esper.kasmina.kernels.windows import SMALLEST_BATCH
from esper.seeding import seeded
from esper.tasks.task import Batch, Task

__all__ = ["Kernels", "Recording", "choose_kernels", "with_kernels"]  # all that Tolaria needs

T = TypeVar("T")
AnyTask = TypeVar("AnyTask", bound=Task)
# Rounding alone moves a deep network's gradients by a few percent, where it flips a ReLU.
LOSS_TOLERANCE, GRADIENT_TOLERANCE, NEGLIGIBLE_GRADIENT = 1e-3, 0.25, 1e-3


class Kernels:
    """Runs a model's forward passes on the fused kernels, or else on PyTorch's."""

    def __init__(self, task: Task, host: nn.Module) -> None:
        self.fused = task.fused and _has_convolutions(host)

    def __call__(self, forward: Callable[..., T], *arguments: Any) -> T:
        """Return `forward(*arguments)`. Once it works only on PyTorch's kernels, they take over."""
        if not self.fused:
            return forward(*arguments)
        try:
            with _fusing():
                return forward(*arguments)
        except RuntimeError as error:  # TorchScript, for one, wraps the kernels' own error
            reason = _reason(error)
        result, self.fused = forward(*arguments), False
        warnings.warn(f"Going on without the fused kernels: {reason}.", stacklevel=1)
        return result

    def in_usual_format(self, outputs: T) -> T:
        """Return a model's outputs contiguous, since a loss or a metric may rely on `view`."""
        return map_tensors(_contiguous, outputs) if self.fused else outputs


def _reason(error: Exception) -> str:
    is_own = isinstance(error, UnservedError)
    return str(error) if is_own else f"the model raises {type(error).__name__} on them"


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.layout is torch.strided else tensor


@contextmanager
def _fusing() -> Iterator[None]:
    """Run a block on the fused kernels, with any compiled function in it run as plain Python."""
    with torch.compiler.set_stance("force_eager"), FusedMode():
        yield


def with_kernels(task: AnyTask, fused: bool) -> AnyTask:
    """Return the task set to run on the fused CPU kernels, or on PyTorch's."""
    return task if fused == task.fused else task.with_same_model(fused=fused)


def choose_kernels(task: Task, setting: str, name: str) -> tuple[bool, str]:
    """Tell whether a task is to run on the fused kernels, with a note for the user or "".

    `setting` is "auto", "fused" or "torch", and `name` is what the user calls it. The caller has
    ruled out other devices and mixed precision.
    """
    if setting == "torch":
        return False, ""
    with seeded(0):
        host = task.build_host()
    if not _has_convolutions(host) or task.batch_size < SMALLEST_BATCH:
        unsupported = "The fused kernels do not support this host, so it runs on PyTorch."
        return False, unsupported if setting == "fused" else ""
    reason = why_unavailable()
    if not reason and torch.get_num_threads() > 1 and not thread_starter() and setting == "auto":
        reason = "this PyTorch does not share its threads"
    if not reason and type(host) is not CNNHost:
        reason = _difference(task)
    if not reason:
        return True, ""
    if setting == "fused":
        raise ConfigError(f"{name}=fused is unavailable: {reason}. Use {name}=torch.")
    return False, f"Running on PyTorch, without the faster fused kernels: {reason}."


def _has_convolutions(host: nn.Module) -> bool:
    """Tell whether a model is a float32 CNN that runs eagerly.

    A convolution that only cuts an image into patches, as a vision transformer's, does not count.
    """
    modules = list(host.modules())
    convs = [each for each in modules if isinstance(each, nn.Conv2d)]
    is_cnn = any(each.kernel_size != each.stride or each.stride == (1, 1) for each in convs)
    is_float32 = any(p.dtype is torch.float32 for each in convs for p in each.parameters())
    return is_cnn and is_float32 and not any(map(_is_compiled, modules))


def _is_compiled(module: nn.Module) -> bool:
    is_wrapper = isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules
    return is_wrapper or module._compiled_call_impl is not None


def _difference(task: Task) -> str | None:
    """Train on a few examples with each kind of kernel, and say how the results differ, if so."""
    try:
        with seeded(0):
            batch = next(iter(task.scoring("step")))
        batch = with_batch_size(batch, SMALLEST_BATCH, task.analysis.batch_axis)
        expected_loss, expected = _loss_and_gradients(task, batch, fused=False)
        loss, found = _loss_and_gradients(task, batch, fused=True)
    except Exception as error:  # if the fault is the model's own, training reports it
        return _reason(error)
    if not torch.isclose(loss, expected_loss, LOSS_TOLERANCE, 1e-6, equal_nan=True).all():
        return "the model's loss differs on them"
    negligible = NEGLIGIBLE_GRADIENT * nn.utils.get_total_norm(list(expected.values()))
    for name in {**expected, **found}:
        if name not in expected or name not in found:
            return f"the gradient of {name} differs on them"
        gap = (found[name] - expected[name]).norm()
        if gap > GRADIENT_TOLERANCE * expected[name].norm() + negligible:
            return f"the gradient of {name} differs on them"
    return None


def _loss_and_gradients(task: Task, batch: Batch, fused: bool) -> tuple[Tensor, dict[str, Tensor]]:
    with seeded(0), torch.enable_grad():
        task = task.copy()
        host = task.build_host().train()
        host.zero_grad()
        inputs, targets = with_batch_size(batch, None)  # a copy, which the model may change
        with _fusing() if fused else nullcontext(), _WithSameNoise():
            loss = task.objective.loss(call(host, inputs), targets)
        if loss.requires_grad:
            loss.backward()
    gradients = ((name, each.grad) for name, each in host.named_parameters())
    return loss.detach(), {name: each.to_dense() for name, each in gradients if each is not None}


class _WithSameNoise(TorchFunctionMode):
    """Draws noise for a tensor in the same order, whichever memory format that tensor has."""

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if args and func in (F.dropout, F.alpha_dropout, torch.rand_like, torch.randn_like):
            args = args[0].contiguous(), *args[1:]
        return func(*args, **(kwargs or {}))
