"""This module sends the PyTorch calls in a block of code to the fused kernels that serve them."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from esper.kasmina.kernels.functions import ELEMENTWISE, LAYERS, OTHERS
from esper.kasmina.kernels.maps import Maps, is_live, is_plain
from esper.kasmina.kernels.operators import Features, LayerCall, UnservedError
from esper.kasmina.seeds.cnn_blueprints import safe_for_group_norm

_WATCHING_GRADIENTS = Tensor.register_hook, Tensor.retain_grad, torch.autograd.grad


class FusedMode(TorchFunctionMode):
    """Runs convolutions, and what follows them, on the fused kernels inside a `with` block.

    The model's own code runs as always, with its hooks and its branches. Feature maps that outlive
    the block become ordinary tensors at its end.
    """

    def __init__(self) -> None:
        super().__init__()
        self._made: list[weakref.ref[Maps]] = []
        self._is_recorded = torch.is_grad_enabled()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        alive, self._made = [] if error[0] else list(self._alive()), []
        for maps in alive:
            maps.become_ordinary()

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if Maps in types or func is torch.conv2d:
            self._refuse_own_gradients(func)
            if (result := self._served(func, args, dict(kwargs))) is not NotImplemented:
                return result
        if _writes(func) and args:
            self._compute_readers_of(args[0])
        return _FOR_ANY_FORMAT.get(func, func)(*args, **kwargs)

    def _served(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return a function's result from the kernels, or `NotImplemented`."""
        first, in_place = args[0] if args else None, False
        if serve := ELEMENTWISE.get(func):
            in_place = kwargs.pop("inplace", False) or _writes(func)
            if not is_live(first) and (in_place or len(args) == 1):
                return NotImplemented
        elif not (serve := LAYERS.get(func) if is_live(first) else None):
            serve = OTHERS.get(func)
        result = serve(*args, **kwargs) if serve else NotImplemented
        if not isinstance(result, Features | LayerCall):
            return result
        if not in_place:
            self._made.append(weakref.ref(maps := Maps.of(result)))
            return maps
        if result.shape != args[0].content.shape:
            return NotImplemented
        args[0].content = result
        return first

    def _compute_readers_of(self, written: object) -> None:
        """Compute the maps that still wait to read a tensor, or a list, which is about to change.

        A model may swap its weights for the length of one call, as in quantisation-aware training.
        """
        tensors = written if isinstance(written, list | tuple) else [written]
        if places := {each.untyped_storage().data_ptr() for each in tensors if is_plain(each)}:
            for maps in self._alive():
                maps.compute_if_reading(places)

    def _alive(self) -> Iterator[Maps]:
        self._made = [each for each in self._made if each() is not None]
        return (maps for each in self._made if (maps := each()) is not None)

    def _refuse_own_gradients(self, func: Any) -> None:
        """Raise an error where a model handles gradients itself, which maps do not allow."""
        if func in _WATCHING_GRADIENTS:
            raise UnservedError("the model watches the gradient of a layer's output")
        if not self._is_recorded:
            return
        # An autograd function turns forward-mode gradients off while its own forward pass runs.
        if not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()):
            raise UnservedError("the model has an autograd function of its own")
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            raise UnservedError("the model checkpoints its activations")


@lru_cache(4096)
def _writes(func: Any) -> bool:
    """Tell from its name whether one of PyTorch's functions changes its first argument."""
    name = getattr(func, "__name__", "")
    return name in ("__set__", "__setitem__") or (name.endswith("_") and not name.endswith("__"))


def _view_or_copy(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return a view or, if the memory format allows none, a copy, which a write would not reach."""
    try:
        return tensor.view(*args, **kwargs)
    except RuntimeError:
        return tensor.contiguous().view(*args, **kwargs)


def _safe_group_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.group_norm(safe_for_group_norm(input), *args, **kwargs)


# These stand in for functions that may fail on the tensors that the kernels give channels last.
_FOR_ANY_FORMAT: dict[Any, Callable[..., Tensor]] = {
    Tensor.view: _view_or_copy,
    Tensor.view_as: lambda tensor, other: _view_or_copy(tensor, other.shape),
    F.group_norm: _safe_group_norm,
}
