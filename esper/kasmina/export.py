"""A model as a `torch.export` program or in ONNX, to run without Esper and the model's code."""

import io
from collections.abc import Mapping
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
from esper.kasmina.portable import make_portable
from esper.kasmina.survey import probe
from esper.kasmina.tracing import agrees, quietly, traced


def exported(model: nn.Module, example: Inputs) -> bytes:
    """In evaluation mode, and traced on the CPU, so that it opens on any machine."""
    model, example = _on_cpu(model, example)
    with evaluating(model):
        make_portable(program := traced(model, example))
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def exported_to_onnx(model: nn.Module, example: Inputs) -> bytes:
    """It is run once in onnxruntime, and refused if it does not answer as the model does."""
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise EsperError('ONNX needs an extra. In Esper\'s clone, run: pip install ".[onnx]"')
    import onnxruntime

    model, example = _on_cpu(model, example)
    with evaluating(model), quietly():
        program, names = traced(model, example), _input_names(model, example)
        onnx = torch.onnx.export(program, input_names=names, output_names=["output"], verbose=False)
    assert onnx
    content: bytes = onnx.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])

    def run(inputs: Inputs) -> list[Tensor]:
        given = zip(session.get_inputs(), tensors_in(inputs), strict=True)
        outputs = session.run(None, {each.name: tensor.numpy() for each, tensor in given})
        return list(map(torch.as_tensor, outputs))

    if not agrees(run, model, example):
        raise EsperError("In ONNX this model gives other outputs. Export it to a .pt2 file.")
    return content


def _input_names(model: nn.Module, example: Inputs) -> list[str] | None:
    """The model's own, if each of its arguments is one tensor."""
    args, kwargs = arguments(example)
    names = [*parameter_names(model)[: len(args)], *kwargs]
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
