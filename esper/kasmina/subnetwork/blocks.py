"""This module finds a model's residual blocks, by following the autograd graph of one pass."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from esper.kasmina.calls import Inputs, call, features_of, tensors_in, with_features
from esper.kasmina.subnetwork.parts import Block


@dataclass
class Call:
    """This records what went into one submodule in a forward pass, and what came out."""

    times: int = 0
    input: Node | None = None
    output: Node | None = None
    input_shape: tuple[int, ...] = ()
    output_shape: tuple[int, ...] = ()
    takes_one_tensor: bool = False


@torch.enable_grad()
def calls_in(model: nn.Module, inputs: Inputs) -> dict[str, Call]:
    """Run a model, and return a record for each submodule that was called."""
    calls: dict[str, Call] = {}

    def before(name: str, _module: nn.Module, args: Any, kwargs: Any) -> None:
        record = calls.setdefault(name, Call())
        record.times += 1
        record.takes_one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if (first := next(tensors_in((args, kwargs)), None)) is not None:
            record.input, record.input_shape = first.grad_fn, tuple(first.shape)

    def after(name: str, module: nn.Module, _args: Any, output: Any) -> Any:
        record, features = calls[name], features_of(output)
        record.takes_one_tensor &= isinstance(output, Tensor)
        if not isinstance(features, Tensor):
            return None
        if _is_layer(module):  # an operation in place on a view would hide the layer's node
            output = with_features(output, features := features.clone())
        record.output, record.output_shape = features.grad_fn, tuple(features.shape)
        return output

    with ExitStack() as hooks:
        for name, module in list(model.named_modules())[1:]:
            on_input = partial(before, name)
            hooks.enter_context(module.register_forward_pre_hook(on_input, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(after, name)))
        call(model, inputs)
    return calls


def find_blocks(model: nn.Module, calls: Mapping[str, Call]) -> list[Block]:
    """Return the residual blocks that could be dormant: all but the first of each run."""
    modules = dict(model.named_modules())
    layers = {each.output: name for name, each in calls.items() if _is_layer(modules[name])}
    residual = {
        name: last
        for name, record in calls.items()
        if (last := _last_layers(record, layers)) and all(n.startswith(f"{name}.") for n in last)
    }

    def blocks_in(parent: str) -> Iterator[Block]:
        for run in _runs_in(modules[parent], parent, residual):
            for position, name in enumerate(run):
                if position:
                    silent = (key for n in residual[name] for key in _outgoing(n, modules[n]))
                    yield Block(
                        name, tuple(silent), calls[name].takes_one_tensor, position, len(run)
                    )
                elif name in modules and (  # or else it is a second name for some module
                    name not in residual or _is_stage(modules[name], name, residual)
                ):
                    yield from blocks_in(name)

    return list(blocks_in(""))


def _is_layer(module: nn.Module) -> bool:
    """Tell whether a module's own weights compute its output, as in a convolution or a norm."""
    has_weights = next(module.parameters(recurse=False), None) is not None
    has_layers = any(True for child in module.children() for _ in child.parameters())
    return isinstance(module, nn.MultiheadAttention) or (has_weights and not has_layers)


def _last_layers(record: Call, layers: Mapping[Node | None, str]) -> list[str]:
    """Return the layers that end a submodule's branches, or none if no path skips all layers."""
    if record.times > 1 or record.input is None or record.input_shape != record.output_shape:
        return []
    seen, waiting = set[Node](), [record.output]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if node is not record.input and node not in layers:
                waiting += [earlier for earlier, _ in node.next_functions]
    last = (layers[node] for node in seen if node in layers and node is not record.input)
    return sorted(last) if record.input in seen else []


def _runs_in(module: nn.Module, name: str, residual: Mapping[str, object]) -> list[list[str]]:
    """Divide a module's weighted children into runs, in which each follows one of its class.

    Every child of a run but its first is residual. Stages, which hold runs, stand alone.
    """
    runs: list[list[str]] = []
    before: nn.Module | None = None
    for key, child in module.named_children():
        if next(child.parameters(), None) is None:
            continue
        full = f"{name}.{key}".lstrip(".")
        follows = full in residual and type(child) is type(before)
        if follows and not _is_stage(child, full, residual):
            runs[-1].append(full)
        else:
            runs.append([full])
        before = child
    return runs


def _is_stage(module: nn.Module, name: str, residual: Mapping[str, object]) -> bool:
    """Tell whether a module is a stage: one that holds several residual blocks of equal shapes."""
    kinds = Counter(
        (key.rpartition(".")[0], type(part), *(each.shape for each in part.parameters()))
        for key, part in module.named_modules(prefix=name)
        if key in residual
    )
    return max(kinds.values(), default=0) > 1


def _outgoing(name: str, layer: nn.Module) -> list[str]:
    """Return the names of the parameters that silence a layer when they are zero."""
    if isinstance(layer, nn.MultiheadAttention):
        name, layer = f"{name}.out_proj", layer.out_proj
    return [key for key, _ in layer.named_parameters(name)]
