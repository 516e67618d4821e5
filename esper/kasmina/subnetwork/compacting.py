"""This module cuts a whole model down to an ordinary smaller one that gives the same outputs."""

from collections.abc import Sequence

import torch
from torch import nn

from esper.kasmina.copies import copy_of
from esper.kasmina.seeds.ownership import numbered_seeds
from esper.kasmina.subnetwork.parts import WHOLE, Size
from esper.kasmina.subnetwork.resizing import ResizableModel


def compacted(model: nn.Module, sizes: Sequence[Size]) -> nn.Module:
    """Return a copy of a whole model at the last of `sizes` whose dormant parts are still silent.

    So a model that has been trained further loses nothing.
    """
    usable = () if numbered_seeds(model) else reversed(sizes)
    size = next((each for each in usable if _is_silent(model, each)), WHOLE)
    resizable = ResizableModel(copy_of(model))
    resizable.resize(size)
    count_layers_in_config(resizable.model, size)
    return resizable.model


@torch.no_grad()
def _is_silent(model: nn.Module, size: Size) -> bool:
    """Tell whether every outgoing weight of a size's dormant parts is zero."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    silent = [key for block in size.dormant for key in block.silent]
    read = {key: each[0] for key, each in size.slices.items() if each[0].reads and size.runs(key)}
    if not weights.keys() >= {*silent, *read}:  # its owner has replaced a layer
        return False
    return not any(weights[key].any() for key in silent) and all(
        weights[key].size(first.axis) == first.length
        and torch.equal(
            size.widened(key, size.narrowed(key, weights[key]), weights[key]), weights[key]
        )
        for key, first in read.items()
    )


def count_layers_in_config(model: nn.Module, size: Size) -> None:
    """Lower the number of layers in a Hugging Face model's configuration to that of `size`.

    Otherwise `from_pretrained` would fill in the missing layers with random weights.
    """
    for owner_name, owner in model.named_modules():
        if not hasattr(config := vars(owner).get("config"), "save_pretrained"):
            continue
        holders = (
            block.name.rpartition(".")[0] for block in size.dormant if not block.takes_one_tensor
        )
        for holder in {each for each in holders if each.rpartition(".")[0] == owner_name}:
            left = len(model.get_submodule(holder)._modules)
            whole = left + sum(block.name.rpartition(".")[0] == holder for block in size.dormant)
            for key, value in list(vars(config).items()):
                if "layer" in key and type(value) is int and value == whole:
                    setattr(config, key, left)
                elif key == "layer_types" and value:
                    setattr(config, key, value[:left])
