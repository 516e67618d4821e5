"""This module exports a model with `torch.export` or to ONNX, to run without Esper or its code."""

import io
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from esper.errors import EsperError, users_code
from esper.kasmina.analysis.survey import probe
from esper.kasmina.calls import (
    Inputs,
    arguments,
    evaluating,
    lists_of_examples,
    map_tensors,
    parameter_names,
    tensors_in,
    with_batch_size,
)
from esper.kasmina.copies import copy_of
from esper.kasmina.saving.grown import bare_host
from esper.kasmina.saving.size_checks import SizeChecks
from esper.kasmina.saving.tracing import (
    agrees,
    axes_wrong_at_one,
    misleads_at_other_sizes,
    quietly,
    traced,
)

aten = torch.ops.aten
CHECKS_TYPE = aten._assert_tensor_metadata.default
CASTS = aten.to.dtype, aten.to.device, aten.to.dtype_layout


def exported(model: nn.Module, example: Inputs) -> bytes:
    """Export a model in evaluation mode with `torch.export`, and return the .pt2 file's bytes."""
    model, example = _on_cpu(model, example)
    with evaluating(model):
        program = traced(model, example)
    SizeChecks(program, axes_wrong_at_one(program, model, example)).add_to_program(program)
    make_portable(program)
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def exported_to_onnx(model: nn.Module, example: Inputs) -> bytes:
    """Export a model to ONNX, check that its outputs still match, and return the file's bytes.

    It is tried in onnxruntime, on the example and at other sizes.
    """
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise EsperError('ONNX needs an extra. In Esper\'s clone, run: pip install ".[onnx]"')
    _turn_off_telemetry()
    model, example = _on_cpu(model, example)
    with evaluating(model), quietly():
        program, names = traced(model, example), _input_names(model, example)
        checks = SizeChecks(program, axes_wrong_at_one(program, model, example))
        onnx = torch.onnx.export(program, input_names=names, output_names=["output"], verbose=False)
    assert onnx
    checks.add_to_onnx(onnx.model.graph, [*checks.branches, *checks.declared])
    content: bytes = onnx.model_proto.SerializeToString()
    if not agrees(run := _in_onnxruntime(content), model, example):
        raise EsperError("In ONNX this model gives other outputs. Export it to a .pt2 file.")
    if misleads_at_other_sizes(run, model, example):  # the conversion took a size as fixed
        checks.add_to_onnx(onnx.model.graph, checks.fixed)
        content = onnx.model_proto.SerializeToString()
    return content


def _turn_off_telemetry() -> None:
    """Keep onnxruntime from reporting to its makers, unless the user has said otherwise."""
    if os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1") == "1":  # it reads this as it loads
        import onnxruntime

        onnxruntime.disable_telemetry_events()  # for Windows, and if it was loaded earlier


def _in_onnxruntime(content: bytes) -> Callable[[Inputs], list[Tensor]]:
    """Return a function that runs an ONNX file."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # a size that is refused on purpose is not worth printing
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    def run(inputs: Inputs) -> list[Tensor]:
        given = zip(session.get_inputs(), tensors_in(inputs), strict=True)
        outputs = session.run(None, {each.name: tensor.numpy() for each, tensor in given})
        return list(map(torch.as_tensor, outputs))

    return run


def _input_names(model: nn.Module, example: Inputs) -> list[str] | None:
    """Return the model's argument names for ONNX, or None unless each argument is one tensor."""
    args, kwargs = arguments(example)
    names = [*parameter_names(bare_host(model))[: len(args)], *kwargs]
    are_tensors = all(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
    return names if are_tensors and len(names) == len(args) + len(kwargs) else None


def _on_cpu(model: nn.Module, example: Inputs) -> tuple[nn.Module, Inputs]:
    if lists_of_examples(example):
        raise EsperError(
            "The model takes a list of single examples, and an export takes batches as tensors. "
            "Store it with save(), or give its backbone to torch.export."
        )
    if not all(each.is_cpu for each in model.parameters()):
        model = copy_of(model).cpu()
        for attributes in map(vars, model.modules()):  # such as a cached mask, which `cpu` leaves
            attributes |= {k: v.cpu() for k, v in attributes.items() if isinstance(v, Tensor)}
    example = map_tensors(Tensor.cpu, with_batch_size(example, 2))  # 1 would be taken as fixed
    advice = "Put what it needs in their place, such as decoder_input_ids, into the batches."
    if isinstance(example, Mapping):
        with users_code("An export takes no labels, and the model fails without them", advice):
            probe(model, example)
    return model, example


def make_portable(program: ExportedProgram) -> None:
    """Make the tensors that an exported program creates match its weights' device and precision."""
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
