"""This module cuts a whole model down to an ordinary smaller one that gives the same outputs."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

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
    set_layers_in_config(resizable.model, size)
    return resizable.model


@torch.no_grad()
def _is_silent(model: nn.Module, size: Size) -> bool:
    """Tell whether every outgoing weight of a size's dormant parts is zero."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    silent = [key for block in size.dormant for key in block.output_weights]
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


def set_layers_in_config(model: nn.Module, size: Size) -> None:
    """Lower the numbers of layers in a Hugging Face model's configuration to those of `size`.

    Otherwise `from_pretrained` would fill in the missing layers with random weights. It refuses
    narrowed layers by itself.
    """
    runs = Counter((each.name.rpartition(".")[0], each.run_length) for each in size.dormant)
    changes: dict[tuple[int, str, str], tuple[Any, int, int]] = {}
    for name, owner in model.named_modules():
        if hasattr(config := vars(owner).get("config"), "save_pretrained"):
            for (holder, length), dormant in runs.items():
                if holder.startswith(f"{name}.".lstrip(".")):
                    keys = _counting_keys(config, holder, length)
                    changes |= {(id(config), k, holder): (config, length, dormant) for k in keys}
    for (_, key, holder), (config, length, dormant) in changes.items():
        value = getattr(config, key)
        if key == "depths":
            (stage,) = _indices_in(holder)
            value = [depth - dormant * (n == stage) for n, depth in enumerate(value)]
        else:
            value = value[: length - dormant] if key == "layer_types" else length - dormant
        setattr(config, key, value)


def _indices_in(name: str) -> list[int]:
    return [int(part) for part in name.split(".") if part.isdigit()]


def _counting_keys(config: Any, holder: str, length: int) -> Iterator[str]:
    """Yield the keys of a configuration that count a list of `length` layers, named `holder`."""
    has_two_sides = getattr(config, "is_encoder_decoder", False)
    for key, value in vars(config).items():
        if stages := _indices_in(holder):
            is_count = key == "depths" and len(stages) == 1
        elif key == "layer_types":
            is_count = value and len(value) == length
        else:
            is_count = "layer" in key and type(value) is int and value == length
        if is_count and (not has_two_sides or ("decoder" in key) == ("decoder" in holder)):
            yield key
