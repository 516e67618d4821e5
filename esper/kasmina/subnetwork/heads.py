"""This module finds attention heads that can be dormant, in layers that state a head's size."""

from collections.abc import Iterator

import torch
from torch import nn

from esper.kasmina.subnetwork.parts import Cut, Group, axes_of, cuts_in

HEAD_SIZES = "head_dim", "attention_head_size", "head_size", "dim_head", "d_head"
# These attributes are proportional to the number of heads in timm, transformers and their like.
HEAD_COUNTS = (
    *("num_heads", "n_heads", "n_head", "heads", "num_attention_heads", "num_key_value_heads"),
    *("all_head_size", "split_size", "attn_dim", "inner_dim"),
)


def find_head_groups(model: nn.Module) -> Iterator[Group]:
    """Yield a group for each attention layer. The groups are guesses until they are proved.

    The last linear layer in or after the attention module reads the heads, and the others write
    them. Where several heads share their keys and values, they make one unit.
    """
    linear = [(n, each) for n, each in model.named_modules() if axes_of(each) and _is_linear(each)]
    for name, attention in model.named_modules():
        sizes = (vars(attention).get(each) for each in HEAD_SIZES)
        size = next((each for each in sizes if isinstance(each, int)), None)
        inside = [n for n, (key, _) in enumerate(linear) if key.startswith(f"{name}.")]
        if size and 2 <= len(inside) <= 4:
            end = inside[-1] + 1 + (len(inside) == 3)  # BERT's output layer is in the next module
            if group := _group(name, attention, size, linear[inside[0] : end]):
                yield group


def _is_linear(layer: nn.Module) -> bool:
    return layer.get_parameter("weight").dim() == 2


def _group(
    name: str, attention: nn.Module, size: int, layers: list[tuple[str, nn.Module]]
) -> Group | None:
    *writers, reader = layers
    inner, is_fused = _width(reader[1], reads=True), len(writers) == 1
    segments = 3 if is_fused else 1  # queries, keys and values in one layer
    widths = [_width(layer, reads=False) // segments for _, layer in writers]
    units = min(widths) // size
    if units < 2 or max(widths) != inner or any(each % (units * size) for each in widths):
        return None
    cuts: list[Cut] = []
    counts = {
        f"{name}.{each}": value // units
        for each in HEAD_COUNTS
        if isinstance(value := vars(attention).get(each), int) and value % units == 0
    }
    for key, layer in layers:
        reads = layer is reader[1]
        indices = torch.arange(_width(layer, reads)).view(1 if reads else segments, units, -1)
        more, counted = cuts_in(key, layer, indices.transpose(0, 1).flatten(1), reads)
        cuts += more
        counts |= counted
    return Group(units, tuple(cuts), counts, are_heads=True)


def _width(layer: nn.Module, reads: bool) -> int:
    axes = axes_of(layer)
    assert axes
    return layer.get_parameter("weight").size(axes.inputs if reads else axes.outputs)
