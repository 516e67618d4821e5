"""This module has `Maps`, the tensor that a model's code sees between two fused kernels."""

from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any, Self, TypeGuard

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from esper.kasmina.kernels.operators import (
    STORING,
    Features,
    LayerCall,
    UnservedError,
    from_blocks,
    run_layer,
)

WIDE = 32  # channels, from which PyTorch's operators are faster with the channels last


class Maps(Tensor):
    """This has the shape of (batch, channels, height, width), and holds its values in blocks.

    The first function that no kernel serves turns it into an ordinary tensor, and from then on it
    only stands for that one. So views and writes in place work as they always do.

    Attributes:
        content: Its features, or the call of the layer that will give them. That runs only once
            they are used, since a batch norm or a pool that follows changes what it must do.
        ordinary: The tensor that it stands for, once it has left the blocks.
        is_recorded: Whether autograd was recording when it was made.
    """

    serves_layers = True  # which is what `hosts.layers.overridable` looks for
    content: Features | LayerCall
    ordinary: Tensor | None
    is_recorded: bool

    @classmethod
    def of(cls, content: Features | LayerCall) -> Self:
        """Return a tensor that stands for that content."""
        maps = Tensor._make_wrapper_subclass(cls, content.shape, dtype=torch.float32)
        maps.content, maps.ordinary, maps.is_recorded = content, None, torch.is_grad_enabled()
        return maps

    def features(self, measures: bool = False) -> Features:
        """Run any layer that is waiting, and return the features, which may still be pending."""
        if isinstance(self.content, LayerCall):
            self.content = run_layer(*self.content, measures)
        return self.content

    def stored(self, measures: bool = False) -> Features:
        """Compute and keep the features, and return them. With `measures` they have statistics."""
        features = self.features(measures)
        if not features.is_stored or (measures and not features.statistics):
            self.content = features = run_layer(
                features, STORING, features.shape, measures=measures
            )
        return features

    def compute_if_reading(self, places: Set[int]) -> None:
        """Compute and keep the features now, if they read a storage at one of those addresses."""
        if self.ordinary is None:
            reads = (each for each in self.content.terms if each is not None)
            if any(each.untyped_storage().data_ptr() in places for each in reads):
                with torch.inference_mode(False), torch.set_grad_enabled(self.is_recorded):
                    self.stored()

    def become_ordinary(self) -> None:
        """Make this very object an ordinary tensor. If PyTorch holds it, it only stands for one."""
        ordinary = self.as_ordinary(contiguous=True)
        with torch.set_grad_enabled(self.is_recorded), suppress(RuntimeError):
            torch.utils.swap_tensors(self, ordinary.view_as(ordinary))

    def as_ordinary(self, contiguous: bool = False) -> Tensor:
        """Return the ordinary tensor that it stands for from now on.

        Wide maps get their channels last, unless they must be `contiguous`.
        """
        if self.ordinary is None:
            with torch.inference_mode(False), torch.set_grad_enabled(self.is_recorded):
                features = self.stored()
                channels_last = features.shape[1] >= WIDE and not contiguous
                self.ordinary = from_blocks(features.z, features.shape, channels_last)
            del self.content
        return self.ordinary

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        args, kwargs = tree_map_only(Maps, Maps.as_ordinary, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise UnservedError(f"the model calls {func} from compiled code")


def is_live(x: object) -> TypeGuard[Maps]:
    """Tell whether a value is feature maps that are still in blocks, and can stay there."""
    return type(x) is Maps and x.ordinary is None and x.is_recorded == torch.is_grad_enabled()


def unwrapped(x: Tensor) -> Tensor:
    """Return a tensor as an ordinary one."""
    return x.as_ordinary() if type(x) is Maps else x


def is_plain(x: object) -> TypeGuard[Tensor]:
    """Tell whether a value is an ordinary float32 tensor on the CPU."""
    if not (type(x) is Tensor or type(x) is nn.Parameter):
        return False
    return x.dtype is torch.float32 and x.is_cpu and x.layout is torch.strided and not x.is_nested


def are_vectors(channels: int, *vectors: Tensor | None) -> bool:
    """Tell whether each is None, or one contiguous value for each channel."""
    return all(
        each is None or (is_plain(each) and each.shape == (channels,) and each.is_contiguous())
        for each in vectors
    )
