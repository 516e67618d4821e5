"""This module describes the parts of a model that can be dormant, and a choice among them.

The descriptions hold names and indices but no weights, so they serve every copy of the model.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from esper.leyline.reports import Rung


class Grain(NamedTuple):
    """This says how finely a group of channels may be narrowed."""

    fewest: int
    multiple: int


COARSE = Grain(8, 4)  # on PyTorch's kernels fewer take as long, as they fill no vector register
FINE = Grain(2, 1)  # for studies, which count FLOPs and not time


@dataclass(frozen=True)
class Block:
    """A block is a residual submodule, which returns its input once its last layers are zero.

    Attributes:
        name: The submodule's name.
        output_weights: The names of its last layers' parameters.
        takes_one_tensor: Whether `nn.Identity` can stand in for it. Any other block is taken out
            of the list that holds it.
        position: Its index in its run of similar blocks. The first of a run is always awake.
        run_length: The number of blocks in that run.
    """

    name: str
    output_weights: tuple[str, ...]
    takes_one_tensor: bool
    position: int
    run_length: int


class Cut(NamedTuple):
    """A cut says which indices along one axis of a tensor belong to each unit of a group."""

    key: str  # the tensor's name in the model
    axis: int
    length: int  # of that axis in the whole model
    indices: Tensor  # (units, indices of each unit)
    reads: bool  # these are the units' outgoing weights, and so are zero while they are dormant


@dataclass(frozen=True, eq=False)
class Group:
    """A group is a set of channels or attention heads (units) that several layers share.

    Attributes:
        units: How many there are.
        cuts: Where they lie in each tensor.
        counts: What one unit adds to each attribute that counts them, such as `fc.out_features`.
    """

    units: int
    cuts: tuple[Cut, ...]
    counts: Mapping[str, int]
    are_heads: bool = False
    grain: Grain = COARSE

    def kept_at(self, width: float) -> int:
        """Return how many units are awake at a fraction `width` of the whole model's width."""
        if self.are_heads:
            return max(round(self.units * width), 1)
        fewest, multiple = self.grain
        rounded = round(self.units * width / multiple) * multiple
        return self.units if width == 1 else min(max(rounded, fewest), self.units)


class Slice(NamedTuple):
    """A slice lists the awake indices along one axis of a tensor."""

    axis: int
    length: int
    awake: Tensor
    reads: bool


@dataclass(frozen=True, eq=False)
class Size:
    """A size picks a subnetwork: the blocks that are dormant, and the width of some groups."""

    dormant: tuple[Block, ...] = ()
    groups: tuple[Group, ...] = field(default=(), repr=False)
    width: float = 1.0

    @cached_property
    def slices(self) -> dict[str, list[Slice]]:
        """This gives, for each tensor that is narrowed, its slices, with the read axis first."""
        masks: dict[tuple[str, int, bool], Tensor] = {}
        for group in self.groups:
            kept = group.kept_at(self.width)
            for cut in group.cuts if kept < group.units else ():
                mask = masks.setdefault((cut.key, cut.axis, cut.reads), torch.ones(cut.length))
                mask[cut.indices[kept:]] = 0
        slices: dict[str, list[Slice]] = {}
        for (key, axis, reads), mask in sorted(masks.items(), key=lambda each: not each[0][2]):
            slices.setdefault(key, []).append(Slice(axis, len(mask), mask.nonzero()[:, 0], reads))
        return slices

    @cached_property
    def missing(self) -> Counter[str]:
        """This gives how far each counting attribute is below its value in the whole model."""
        missing = Counter[str]()
        for group in self.groups:
            dormant = group.units - group.kept_at(self.width)
            missing.update({name: each * dormant for name, each in group.counts.items()})
        return missing

    def runs(self, name: str) -> bool:
        """Tell whether the submodule or tensor of that name lies outside every dormant block."""
        return not f"{name}.".startswith(self._dormant_prefixes)

    @cached_property
    def _dormant_prefixes(self) -> tuple[str, ...]:
        return tuple(f"{block.name}." for block in self.dormant)

    def share_of(self, key: str) -> float:
        """Return the fraction of a tensor's values that are awake."""
        share = float(self.runs(key))
        for each in self.slices.get(key, ()):
            share *= len(each.awake) / each.length
        return share

    def shape_of(self, key: str, whole: Tensor) -> list[int]:
        """Return the shape that one of the whole model's tensors has at this size."""
        awake = {each.axis: len(each.awake) for each in self.slices.get(key, ())}
        return [awake.get(axis, length) for axis, length in enumerate(whole.shape)]

    def narrowed(self, key: str, whole: Tensor) -> Tensor:
        """Return the awake values of one of the whole model's tensors."""
        for each in self.slices.get(key, ()):
            whole = whole.index_select(each.axis, each.awake.to(whole.device))
        return whole

    def widened(self, key: str, awake: Tensor, rest: Tensor, unread: Tensor | float = 0) -> Tensor:
        """Return a tensor of the whole model, given its awake values.

        The dormant units' outgoing weights into awake units are `unread`. Every other dormant value
        is taken from `rest`, which has the whole shape.
        """
        for each in self.slices.get(key, ()):
            shape = list(awake.shape)
            shape[each.axis] = each.length
            around = (
                awake.new_empty(shape).fill_(unread) if each.reads else rest.to(awake, copy=True)
            )
            awake = around.index_copy_(each.axis, each.awake.to(awake.device), awake)
        return awake


WHOLE = Size()


class Climb(NamedTuple):
    """This is the part of a ladder that one run may climb: from the whole down to its start."""

    sizes: tuple[Size, ...]
    rungs: tuple[Rung, ...]  # what a policy is told of each


class Axes(NamedTuple):
    """This says where a linear or convolutional layer keeps its channels, and counts them."""

    outputs: int
    inputs: int
    output_count: str
    input_count: str


def axes_of(layer: nn.Module) -> Axes | None:
    """Return the axes of a linear or convolutional layer's weight, or None for other modules."""
    if "weight" not in layer._parameters:  # a parametrization computes it
        return None
    if isinstance(layer, nn.Linear):
        return Axes(0, 1, "out_features", "in_features")
    if isinstance(layer, nn.modules.conv._ConvNd):
        return Axes(int(layer.transposed), 1 - layer.transposed, "out_channels", "in_channels")
    if type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"):  # GPT-2's transposed linear layer
        return Axes(1, 0, "nf", "nx")
    return None


def cuts_in(
    name: str, layer: nn.Module, indices: Tensor, reads: bool
) -> tuple[list[Cut], dict[str, int]]:
    """Return the cuts and counts for some of a linear or convolutional layer's channels.

    They are among its inputs if it `reads` them, and else among its outputs.
    """
    axes, weights = axes_of(layer), dict(layer.named_parameters(recurse=False))
    assert axes
    axis, count = (axes.inputs, axes.input_count) if reads else (axes.outputs, axes.output_count)
    length = weights["weight"].size(axis)
    cuts = [Cut(f"{name}.weight", axis, length, indices, reads)]
    if "bias" in weights and not reads:
        cuts.append(Cut(f"{name}.bias", 0, length, indices, False))
    return cuts, {f"{name}.{count}": indices.size(1)}
