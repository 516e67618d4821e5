"""This module shrinks a model to a subnetwork and widens it again, in place.

The awake weights are physically small tensors, and a dormant block is not in the model at all, so
dormant parts cost no time. Each parameter stays the same object, so optimizers and ties hold.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from esper.kasmina.subnetwork.parts import WHOLE, Size

WOKEN_SCALE = 0.5  # of new units' incoming weights, relative to those of the trained units
# Takes a parameter and a tensor of its former shape, and returns that tensor in its new shape.
Widen = Callable[[Tensor, Tensor], Tensor | None]


class ResizableModel:
    """This runs a model as one of its subnetworks, and keeps the dormant weights aside.

    Attributes:
        model: The model, which is an ordinary module of the current size.
        parameters: All of its parameters by name, with those of dormant blocks.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, self.size = model, WHOLE
        self.parameters = dict(model.named_parameters())
        self._modules = dict(model.named_modules())
        self._children = {name: dict(each._modules) for name, each in self._modules.items()}
        self._whole: dict[str, Tensor] = {}  # each narrowed tensor, for its dormant values
        self._hooks: list[RemovableHandle] = []

    @torch.no_grad()
    def start_at(self, size: Size) -> None:
        """Shrink an untrained model, and give its weights the scale of their smaller fan-in."""
        for block in size.dormant:
            for key in block.output_weights:
                self._tensor(key).zero_()
        for key, slices in size.slices.items():
            if (first := slices[0]).reads:
                self._tensor(key).mul_((first.length / len(first.awake)) ** 0.5)
        self.resize(size)

    @torch.no_grad()
    def wake(self, size: Size) -> tuple[list[Tensor], Widen]:
        """Grow to a larger size, without changing the model's outputs.

        Returns:
            The parameters whose shape has changed, and a function that widens an optimizer's state
            for one of them, or returns None for a state of some other shape.
        """
        before = self.size
        shapes: dict[Tensor, tuple[str, torch.Size]]
        shapes = {each: (key, each.shape) for key, each in self.parameters.items()}
        for key, whole in self._whole.items():
            own, rows = self._tensor(key), before.slices[key][-1]
            if own.dim() > 1 and not rows.reads:
                dormant = whole.index_fill(rows.axis, rows.awake.to(whole.device), 0)
                norm = dormant.norm() / (rows.length - len(rows.awake)) ** 0.5
                wanted = WOKEN_SCALE * own.norm() / len(rows.awake) ** 0.5
                self._whole[key] = whole * (wanted / norm if norm and wanted else 1)
        whole_shapes = {key: whole.shape for key, whole in self._whole.items()}
        self.resize(size)

        def widen(parameter: Tensor, state: Tensor) -> Tensor | None:
            key, shape = shapes[parameter]
            if state.shape != shape:
                return None
            # A second moment of zero would make the new weights' first steps huge.
            fill = state.mean() * (state >= 0).all()
            whole = before.widened(key, state, fill.expand(whole_shapes[key]), fill)
            return torch.empty_like(parameter, dtype=state.dtype).copy_(size.narrowed(key, whole))

        return [each for each, (_, shape) in shapes.items() if each.shape != shape], widen

    @torch.no_grad()
    def resize(self, size: Size) -> None:
        """Change the model's size. Going down drops whatever the parts that go dormant did."""
        wholes = {key: self._whole_tensor(key) for key in (*self.size.slices, *size.slices)}
        for key, whole in wholes.items():
            _refill(self._tensor(key), size.narrowed(key, whole))
        self._whole = {key: wholes[key] for key in size.slices}
        for name in self.size.missing.keys() | size.missing.keys():
            owner, _, attribute = name.rpartition(".")
            if hasattr(module := self._modules[owner], attribute):
                change = self.size.missing[name] - size.missing[name]
                setattr(module, attribute, getattr(module, attribute) + change)
        self._place_blocks(size)
        self.size = size

    def keep_state_whole(self, keeps: bool = True) -> None:
        """Make the model save and load a `state_dict` of the whole architecture, or stop that."""
        while self._hooks:
            self._hooks.pop().remove()
        if keeps:
            self._hooks = [
                self.model.register_state_dict_post_hook(partial(self._widen_state)),
                self.model.register_load_state_dict_pre_hook(partial(self._narrow_state)),
            ]

    def _tensor(self, key: str) -> Tensor:
        owner, _, name = key.rpartition(".")
        tensor: Tensor = getattr(self._modules[owner], name)
        return tensor

    def _whole_tensor(self, key: str) -> Tensor:
        own = self._tensor(key).detach()
        return self.size.widened(key, own, self._whole[key]) if key in self._whole else own

    def _place_blocks(self, size: Size) -> None:
        dormant = {block.name: block for block in size.dormant}
        for parent in {
            each.name.rpartition(".")[0] for each in (*self.size.dormant, *size.dormant)
        }:
            holder, original = self._modules[parent], self._children[parent]
            added = {key: child for key, child in holder._modules.items() if key not in original}
            holder._modules.clear()
            for key, child in (original | added).items():
                if not (block := dormant.get(name := f"{parent}.{key}".lstrip("."))):
                    holder._modules[key] = child
                    if child is not None and not self.size.runs(name):
                        child.train(holder.training)
                elif block.takes_one_tensor:
                    holder._modules[key] = nn.Identity().train(holder.training)

    def _dormant_blocks(self, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        return ((f"{prefix}{each.name}.", self._modules[each.name]) for each in self.size.dormant)

    def _widen_state(self, _model: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
        for name, block in self._dormant_blocks(prefix):
            block.state_dict(destination=state, prefix=name)
        for key in self._whole:
            if prefix + key in state:
                state[prefix + key] = self._whole_tensor(key)

    def _narrow_state(self, _model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        for key, old in self._whole.items():
            if (whole := state.get(prefix + key)) is not None:
                self._whole[key] = whole.to(old, copy=True)
                state[prefix + key] = self.size.narrowed(key, whole)
        for name, block in self._dormant_blocks(prefix):
            keys = [key for key in state if key.startswith(name)]
            block.load_state_dict({key.removeprefix(name): state.pop(key) for key in keys})


def _refill(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor new values of another shape, in its own memory format."""
    is_last = tensor.dim() == 4 and not tensor.is_contiguous()
    values = values.contiguous(
        memory_format=torch.channels_last if is_last else torch.contiguous_format
    )
    # A parameter's cached `AccumulateGrad` node keeps the old shape, unless the dtype changes.
    tensor.grad, other = None, torch.float16 if tensor.dtype is torch.float32 else torch.float32
    tensor.data = values.new_empty(0, dtype=other)
    tensor.data = values
