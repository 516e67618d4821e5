"""This module launches a kernel, and can record a function's kernels to launch them again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from esper.kasmina.kernels.library import kernel, thread_starter

T = TypeVar("T")
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_RECORDER: ContextVar["_Recorder | None"] = ContextVar("recorder", default=None)


def launch(name: str, numbers: Sequence[float], *tensors: Tensor | None) -> None:
    """Run the named kernel on some numbers, and on the addresses of some tensors or nulls."""
    function, pack = kernel(name)
    arguments = pack(*numbers, *[0 if each is None else each.data_ptr() for each in tensors])
    _run(function, arguments)
    if recorder := _RECORDER.get():
        recorder.calls.append(partial(_run, function, arguments))
        recorder.tensors += [each.untyped_storage() for each in tensors if each is not None]


def team() -> tuple[int, int]:
    """Return the arguments that let a kernel run on PyTorch's threads."""
    return thread_starter(), torch.get_num_threads()


def _run(function: Callable[[bytes], bytes | None], arguments: bytes) -> None:
    if reason := function(arguments):
        raise RuntimeError(f"A fused kernel failed: {reason.decode()}.")


class Recording(Generic[T]):
    """Runs a function once, and can then repeat its work on the same memory without running it.

    This is to a CPU what a CUDA graph is to a GPU. Autograd and the function's Python do not run
    again, so only the values in its tensors may change from one time to the next.
    """

    def __init__(self, function: Callable[[], T]) -> None:
        self._recorder, self._is_fresh = _Recorder(), True
        outer = _RECORDER.set(self._recorder)
        try:
            with self._recorder:
                self._output = function()
        finally:
            _RECORDER.reset(outer)

    def replay(self) -> T:
        """Do the work and return its output, which the next replay overwrites.

        The first replay only returns the output, since recording has done the work once.
        """
        if not self._is_fresh:
            with torch._C._AutoDispatchBelowADInplaceOrView():
                for call in self._recorder.calls:
                    call()
        self._is_fresh = False
        return self._output


class _Recorder(TorchDispatchMode):
    """Notes each of PyTorch's operators that computes something, with the memory that it uses."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []
        self.tensors: list[torch.UntypedStorage] = []  # that kernels know only by their addresses

    def __torch_dispatch__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.data_dependent_output in func.tags:
            raise RuntimeError(f"{func} hands a value to Python, so it cannot be recorded.")
        only_describes = func.is_view or torch.Tag.inplace_view in func.tags
        if only_describes or func.namespace != "aten" or func._opname in _ALLOCATIONS:
            return result
        # Aliases, since a tensor's own shape may be changed in place later.
        args, kwargs, outputs = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))
        compute = partial(func._op, *args, **kwargs)
        if func._schema.is_mutable:
            self.calls.append(compute)
        elif isinstance(outputs, Tensor):
            self.calls.append(lambda: outputs.copy_(compute()))
        else:
            self.calls.append(partial(_compute_into, list(_tensors_in(outputs)), compute))
        return result


def _compute_into(outputs: list[Tensor], compute: Callable[[], Any]) -> None:
    torch._foreach_copy_(outputs, [each for each in compute() if each is not None])


def _tensors_in(outputs: Any) -> Iterator[Tensor]:
    return (each for each in tree_leaves(outputs) if each is not None)
