"""A model as a `torch.export` program, which runs without Esper and without the model's code."""

import io
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim

from esper.kasmina.calls import Inputs, arguments, map_tensors, prediction_of, with_batch_size
from esper.kasmina.sites import evaluating


class _PlainOutput(nn.Module):
    """An output of a library's own class would need that library to load. Its logits do not."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.model(*args, **kwargs)
        if isinstance(output, tuple):
            return tuple(output)
        is_foreign = isinstance(output, Mapping) and type(output) is not dict
        return prediction_of(output) if is_foreign or hasattr(output, "logits") else output


def exported(model: nn.Module, example: Inputs) -> bytes:
    """In evaluation mode, with a free batch size and, where the model allows, a free length."""
    args, kwargs = arguments(with_batch_size(example, 2))  # a size of 1 would be taken as fixed
    shapes = torch.export.ShapesCollection()

    def free(tensor: Tensor) -> None:
        are_tokens = tensor.dim() == 2 and not tensor.is_floating_point()
        if tensor.dim():
            shapes[tensor] = {0: Dim.DYNAMIC} | ({1: Dim.AUTO} if are_tokens else {})

    map_tensors(free, (args, kwargs))
    with evaluating(model):
        program = torch.export.export(_PlainOutput(model), args, kwargs, dynamic_shapes=shapes)
    program.example_inputs = None  # they are the user's data
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()
