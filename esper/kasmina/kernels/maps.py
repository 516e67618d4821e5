"""This module has `Maps`, the tensor that a model's code sees between two fused kernels."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from esper.kasmina.kernels.operators import (
    STORING,
    Features,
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
        features: Its values, until it has become ordinary. An operation in place replaces them.
        ordinary: The tensor that it has become, if it has.
        is_recorded: Whether autograd was recording when it was made.
    """

    features: Features
    ordinary: Tensor | None
    is_recorded: bool

    @classmethod
    def of(cls, features: Features) -> Self:
        """Return a tensor that stands for the features."""
        maps = Tensor._make_wrapper_subclass(cls, features.shape, dtype=torch.float32)
        maps.features, maps.ordinary, maps.is_recorded = features, None, torch.is_grad_enabled()
        return maps

    def stored(self) -> Features:
        """Compute and keep whatever is still pending of its values, and return them."""
        if not (features := self.features).is_stored:
            self.features = run_layer(features, STORING, features.shape)
        return self.features

    def as_ordinary(self, contiguous: bool = False) -> Tensor:
        """Turn it into an ordinary tensor, unless it is one already, and return that.

        Wide maps get their channels last, unless they must be `contiguous`.
        """
        if self.ordinary is None:
            with torch.inference_mode(False), torch.set_grad_enabled(self.is_recorded):
                features = self.stored()
                channels_last = features.shape[1] >= WIDE and not contiguous
                self.ordinary = from_blocks(features.z, features.shape, channels_last)
            del self.features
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
