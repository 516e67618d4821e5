"""A model as a `torch.export` program or in ONNX, to run without Esper and the model's code."""

import io
import os
from collections.abc import Callable, Mapping
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from esper.errors import EsperError, users_code
from esper.kasmina.calls import (
    Inputs,
    arguments,
    evaluating,
    map_tensors,
    parameter_names,
    tensors_in,
    with_batch_size,
)
from esper.kasmina.copies import copy_of
from esper.kasmina.grown import bare_host
from esper.kasmina.portable import make_portable
from esper.kasmina.size_checks import SizeChecks
from esper.kasmina.survey import probe
from esper.kasmina.tracing import agrees, misleads_at_other_sizes, quietly, traced


def exported(model: nn.Module, example: Inputs) -> bytes:
    """In evaluation mode, and traced on the CPU, so that it opens on any machine."""
    model, example = _on_cpu(model, example)
    with evaluating(model):
        program = traced(model, example)
    SizeChecks(program).add_to_program(program)
    make_portable(program)
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def exported_to_onnx(model: nn.Module, example: Inputs) -> bytes:
    """Return an ONNX file that answers as the model does, and fails at sizes where it would not.

    It is tried in onnxruntime, on the example and at other sizes.
    """
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise EsperError('ONNX needs an extra. In Esper\'s clone, run: pip install ".[onnx]"')
    _turn_off_telemetry()
    model, example = _on_cpu(model, example)
    with evaluating(model), quietly():
        program, names = traced(model, example), _input_names(model, example)
        checks = SizeChecks(program)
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
    """The model's own, if each of its arguments is one tensor."""
    args, kwargs = arguments(example)
    names = [*parameter_names(bare_host(model))[: len(args)], *kwargs]
    are_tensors = all(isinstance(each, Tensor) for each in (*args, *kwargs.values()))
    return names if are_tensors and len(names) == len(args) + len(kwargs) else None


def _on_cpu(model: nn.Module, example: Inputs) -> tuple[nn.Module, Inputs]:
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
