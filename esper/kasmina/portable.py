"""Frees an exported program from the device and the precision that it was traced in."""

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

aten = torch.ops.aten
CHECKS_TYPE = aten._assert_tensor_metadata.default
CASTS = aten.to.dtype, aten.to.device, aten.to.dtype_layout


def make_portable(program: ExportedProgram) -> None:
    """Whatever the model makes or casts then follows its first weight."""
    graph, inputs = program.graph, program.graph_signature.input_specs
    placeholders = {node.name: node for node in graph.find_nodes(op="placeholder")}
    kinds = {placeholders[spec.arg.name]: spec.kind for spec in inputs}
    weight = next(node for node, kind in kinds.items() if kind is InputKind.PARAMETER)
    last_input = list(placeholders.values())[-1]

    for module in program.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            checks = module.graph.find_nodes(op="call_function", target=CHECKS_TYPE)
            for node in checks:
                module.graph.erase_node(node)
            module.recompile()
    for node in list(graph.nodes):
        if kinds.get(node) is InputKind.CONSTANT_TENSOR:
            _follow(node, weight, after=last_input)
        elif _names_device_or_precision(node, weight.meta["val"].dtype):
            _follow(node, weight, after=node)
    (outputs,) = graph.find_nodes(op="output")[0].args
    for spec, output in zip(program.graph_signature.output_specs, outputs, strict=True):
        if isinstance(output, fx.Node):
            spec.arg.name = output.name
    program.graph_module.recompile()


def _names_device_or_precision(node: fx.Node, precision: torch.dtype) -> bool:
    named = (*node.args, *node.kwargs.values())
    is_tensor = node.op == "call_function" and isinstance(node.meta.get("val"), Tensor)
    return is_tensor and any(isinstance(each, torch.device) or each is precision for each in named)


def _follow(node: fx.Node, weight: fx.Node, after: fx.Node) -> None:
    value, graph = node.meta["val"], node.graph
    own_dtype = {} if value.dtype is weight.meta["val"].dtype else {"dtype": value.dtype}
    options = (*node.args, *node.kwargs.values())
    copies = any(each is True or isinstance(each, torch.memory_format) for each in options)
    # A plain cast is replaced, or it would round on the way.
    source = node.args[0] if node.target in CASTS and not copies else node
    with graph.inserting_after(after):
        like = graph.call_function(aten.new_empty.default, (weight, [0]), own_dtype)
    with graph.inserting_after(like):
        moved = graph.call_function(aten.type_as.default, (source, like))
    moved.meta, like.meta = dict(node.meta), {**node.meta, "val": value.new_empty(0)}
    node.replace_all_uses_with(moved, delete_user_cb=lambda user: user is not moved)
    if source is not node:
        graph.erase_node(node)
