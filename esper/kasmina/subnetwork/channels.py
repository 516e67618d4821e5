"""This module finds the groups of channels that a model's layers share, with torch-pruning."""

import sys
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from esper.kasmina.calls import Inputs, call, tensors_in
from esper.kasmina.copies import copy_with
from esper.kasmina.subnetwork.parts import COARSE, Cut, Group, axes_of, cuts_in

# These layers treat each channel by itself. The values name the attributes that count channels.
CHANNELWISE = {
    nn.modules.batchnorm._NormBase: ("num_features",),
    nn.PReLU: ("num_parameters",),
}
DEPTHWISE_COUNTS = "in_channels", "out_channels", "groups"
MIXING = nn.LayerNorm, nn.GroupNorm, nn.Embedding, nn.MultiheadAttention, nn.Parameter
MOST_VISITS, MOST_INDICES = 8, 2**18  # of one edge of the graph, for one group


@torch.enable_grad()
def find_channel_groups(model: nn.Module, inputs: Inputs, taken: Collection[str]) -> list[Group]:
    """Return the groups of channels that might be narrowed, in a model with no frozen weight.

    Layers that are named in `taken` start no group. The groups are guesses until they are proved.
    """
    traced, modules = _with_linear_layers(model), dict(model.named_modules())
    names = {module: name for name, module in traced.named_modules()}
    graph = (
        _torch_pruning()
        .DependencyGraph()
        .build_dependency(
            traced,
            inputs,
            forward_fn=call,
            output_transform=lambda output: [x for x in tensors_in(output) if x.grad_fn],
            verbose=False,
        )
    )
    visits = Counter[Any]()
    for node in graph.module2node.values():
        for edge in node.dependencies:
            edge.index_mapping.append(partial(_check_visit, edge, visits))
    groups, seen = [], set(taken)
    for layer, name in names.items():
        axes = axes_of(layer)
        if name in seen or not axes or _is_depthwise(layer) or layer not in graph.module2node:
            continue
        units = getattr(layer, axes.output_count)
        visits.clear()
        with suppress(Exception):  # the library fails on some graphs, which costs only that group
            narrow = graph.get_pruner_of_module(layer).prune_out_channels
            members = list(_members(graph, graph.get_pruning_group(layer, narrow, range(units))))
            seen |= {names[each] for each, reads, _ in members if each in names and not reads}
            named = [(names[each], reads, item) for each, reads, item in members]
            if units > COARSE.fewest and any(reads for _, reads, _ in named):
                groups.append(_group(units, named, modules))
    return groups


@cache
def _torch_pruning() -> Any:
    """Import torch-pruning, without the second that it would spend on importing timm.

    It wants timm only for a FLOP counter. A copy that lacks it is kept out of `sys.modules`, so
    that a user's own import is complete.
    """
    if sys.modules.keys() & {"timm", "torch_pruning"}:
        return import_module("torch_pruning")
    sys.modules["timm"] = None  # type: ignore[assignment]
    try:
        return import_module("torch_pruning")
    finally:
        for name in list(sys.modules):
            if name.partition(".")[0] in ("timm", "torch_pruning"):
                del sys.modules[name]


def _check_visit(edge: Any, visits: Counter[Any], indices: list[Any]) -> list[Any]:
    """Stop the library's walk with `ValueError` at a layer that mixes channels, or in a loop.

    On some graphs its walk never ends, such as that of attention whose heads share one key.
    """
    visits[edge] += 1
    is_endless = visits[edge] > MOST_VISITS or len(indices) > MOST_INDICES
    if is_endless or isinstance(edge.target.module, MIXING):
        raise ValueError("the group cannot be narrowed")
    return indices


def _with_linear_layers(model: nn.Module) -> nn.Module:
    """Return the model, with `nn.Linear` in place of GPT-2's layers, which the library ignores."""
    if not (names := [name for name, each in model.named_modules() if _is_transposed(each)]):
        return model
    model = copy_with(model, model, shared=model.parameters())
    for name in names:
        weight = model.get_parameter(f"{name}.weight")
        linear = nn.Linear(weight.size(0), weight.size(1), device="meta")
        linear.weight, linear.bias = nn.Parameter(weight.T), model.get_parameter(f"{name}.bias")
        model.set_submodule(name, linear)
    return model


def _is_transposed(layer: nn.Module) -> bool:
    return (axes := axes_of(layer)) is not None and axes.output_count == "nf"


def _is_depthwise(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.modules.conv._ConvNd):
        return False
    return layer.groups == layer.in_channels == layer.out_channels != 1


def _members(graph: Any, group: Any) -> Iterator[tuple[Any, bool, Any]]:
    """Yield each layer or parameter of a library's group, whether it reads, and its indices."""
    for item in group.items:
        member = item.dep.target.module
        if not type(member).__module__.startswith("torch_pruning"):  # those stand for operators
            yield member, not graph.is_out_channel_pruning_fn(item.dep.handler), item


def _group(units: int, members: list[tuple[str, bool, Any]], modules: dict[str, Any]) -> Group:
    """Describe a group of channels, or raise `ValueError` if one of its layers mixes them."""
    cuts: list[Cut] = []
    counts = Counter[str]()
    for name, reads, item in members:
        layer, indices = modules[name], _by_unit(item, units)
        own = next((each for kind, each in CHANNELWISE.items() if isinstance(layer, kind)), None)
        if attributes := DEPTHWISE_COUNTS if _is_depthwise(layer) else own:
            tensors = (*layer.named_parameters(name), *layer.named_buffers(name))
            for key, tensor in tensors:
                if tensor.dim() and len(tensor) > 1:
                    cuts.append(Cut(key, 0, len(tensor), indices, False))
                    counts |= {f"{name}.{each}": indices.size(1) for each in attributes}
        elif axes_of(layer) and getattr(layer, "groups", 1) == 1:
            more, counted = cuts_in(name, layer, indices, reads)
            cuts += more
            counts.update(counted)
        else:
            raise ValueError(f"{name} mixes its channels")
    if any(cut.indices.min() < 0 or cut.indices.max() >= cut.length for cut in cuts):
        raise ValueError("the library's indices do not fit")
    return Group(units, tuple(cuts), counts)


def _by_unit(item: Any, units: int) -> Tensor:
    """Return a layer's indices with one row for each unit, or raise if the rows are uneven."""
    pairs = torch.tensor(sorted(set(zip(item.root_idxs, item.idxs, strict=True))))
    owners, indices = pairs.view(units, -1, 2).unbind(2)
    if (owners != torch.arange(units)[:, None]).any():
        raise ValueError("the units differ in size")
    return indices
