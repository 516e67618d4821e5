"""This module sends the PyTorch calls in a block of code to the fused kernels that serve them."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from esper.kasmina.kernels.functions import ELEMENTWISE, LAYERS, OTHERS
from esper.kasmina.kernels.maps import Maps, is_live
from esper.kasmina.kernels.operators import Features, LayerCall, UnservedError
from esper.kasmina.seeds.cnn_blueprints import safe_for_group_norm


class FusedMode(TorchFunctionMode):
    """Runs convolutions, and what follows them, on the fused kernels inside a `with` block.

    The model's own code runs as always, with its hooks and its branches. Feature maps that outlive
    the block become ordinary tensors at its end, before the weights that they depend on can change.
    """

    def __init__(self) -> None:
        super().__init__()
        self._made: list[weakref.ref[Maps]] = []
        self._is_recorded = torch.is_grad_enabled()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        for reference in () if error[0] else self._made:
            if (maps := reference()) is not None:
                maps.as_ordinary(contiguous=True)

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if Maps in types or func is torch.conv2d:
            if self._is_recorded:
                _refuse_own_gradients()
            if (result := self._served(func, args, dict(kwargs))) is not NotImplemented:
                return result
        return _FOR_ANY_FORMAT.get(func, func)(*args, **kwargs)

    def _served(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return a function's result from the kernels, or `NotImplemented`."""
        first, in_place = args[0] if args else None, False
        if serve := ELEMENTWISE.get(func):
            in_place = kwargs.pop("inplace", False) or func.__name__.endswith("_")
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


def _refuse_own_gradients() -> None:
    """Raise an error inside code that handles its gradients itself, which maps do not allow."""
    if not torch._C._is_fwd_grad_enabled():  # as it is in an autograd function's forward pass
        raise UnservedError("the model has an autograd function of its own")
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        raise UnservedError("the model checkpoints its activations")


def _view(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Return a view or, where the kernels' choice of a memory format allows none, a copy."""
    try:
        return tensor.view(*args, **kwargs)
    except RuntimeError:
        return tensor.contiguous().view(*args, **kwargs)


def _group_norm(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return F.group_norm(safe_for_group_norm(input), *args, **kwargs)


# These stand in for functions that may fail on the tensors that the kernels give channels last.
_FOR_ANY_FORMAT: dict[Any, Callable[..., Tensor]] = {Tensor.view: _view, F.group_norm: _group_norm}
