"""This module proves on an example that some of a model's parts can be dormant.

The test is that the whole model, with those parts' outgoing weights at zero, answers as the model
without them does.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import Tensor, nn

from esper.kasmina.analysis.survey import probe, short_example
from esper.kasmina.calls import Inputs, call, evaluating, map_tensors, tensors_in, with_batch_size
from esper.kasmina.copies import copy_of, copy_with
from esper.kasmina.snapshots import restoring
from esper.kasmina.subnetwork.parts import WHOLE, Size, axes_of
from esper.kasmina.subnetwork.resizing import ResizableModel
from esper.seeding import seeded

Part = TypeVar("Part")
T = TypeVar("T")
TOLERANCE = 1e-3  # of each output, and of a typical small one
MOST_SORTED = 2**14  # outputs, to find a typical one
HALF_PRECISIONS = torch.float16, torch.bfloat16


class Prover:
    """This tests subnetworks on a copy of a model that has random float32 weights throughout.

    The model's own weights would not do: layers that start at zero hide any fault before them.
    """

    def __init__(self, model: nn.Module, example: Inputs) -> None:
        self.model = _scrambled(copy_of(model)).eval()
        self.example = map_tensors(_in_float32, example)
        self.short = short_example(self.model, self.example)
        # Some layers, such as auxiliary heads, run only in training.
        self._trains = _runs_in_training(self.model, self.short)

    def measured(self, size: Size, measure: Callable[[nn.Module], T]) -> T | None:
        """Return what `measure` gives for the test copy at a size, or None if that size fails."""
        try:
            resizable = ResizableModel(model := self._copy_for(size))
            with ExitStack() as hooks:  # a model may reach its blocks through a list of its own
                for block in size.dormant:
                    module = model.get_submodule(block.name)
                    hooks.enter_context(module.register_forward_pre_hook(_refuse_to_run))
                resizable.start_at(size)
                if self._trains and not _runs_in_training(model, self.short):
                    return None
                result, answers = measure(model), _answers(model, self.short)
            resizable.resize(WHOLE)
            pairs = list(zip(answers, _answers(model, self.short), strict=True))
        except Exception:  # the model's own code may fail in any way at another size
            return None
        return result if pairs and all(_agree(*pair) for pair in pairs) else None

    def passing(self, parts: Sequence[Part], size_with: Callable[[list[Part]], Size]) -> list[Part]:
        """Return as many of the parts as can be dormant together, halving any set that fails."""
        passed: list[Part] = []
        waiting = [list(parts)] if parts else []
        while waiting:
            tried = waiting.pop()
            if self.measured(size_with(passed + tried), lambda _: True):
                passed += tried
            elif len(tried) > 1:
                waiting += [tried[len(tried) // 2 :], tried[: len(tried) // 2]]
        return passed

    def _copy_for(self, size: Size) -> nn.Module:
        """Copy the test model, sharing the weights that going to a size leaves as they are."""
        keys = {*size.slices, *(key for block in size.dormant for key in block.output_weights)}
        named = self.model.named_parameters(remove_duplicate=False)
        changing = {weight for key, weight in named if key in keys}
        return copy_with(self.model, self.model, set(self.model.parameters()) - changing)


def _refuse_to_run(_block: nn.Module, _inputs: object) -> None:
    raise RuntimeError("A dormant block was called.")


def _in_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_PRECISIONS else tensor


@torch.no_grad()
@seeded(0)
def _scrambled(model: nn.Module) -> nn.Module:
    """Redraw a model's weights, at scales that carry a signal through all of its layers."""
    model._apply(_in_float32)
    for module in model.modules():
        axes = axes_of(module)
        for name, weight in module.named_parameters(recurse=False):
            if not weight.is_floating_point():
                continue
            if weight.requires_grad_().dim() > 1:
                fan_in = weight.numel() / max(weight.size(axes.outputs if axes else 0), 1)
                weight.uniform_(-1, 1).mul_((4.5 / max(fan_in, 1)) ** 0.5)
            else:
                weight.uniform_(-0.1, 0.1).add_("bias" not in name)
    return model


def _answers(model: nn.Module, example: Inputs) -> list[Tensor]:
    # A GPU would otherwise round convolutions to ten bits.
    with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
        return [each for each in tensors_in(probe(model, example)) if each.is_floating_point()]


def _agree(small: Tensor, whole: Tensor) -> bool:
    if small.shape != whole.shape or not whole.numel():
        return small.shape == whole.shape
    # The largest would be no measure, since a model may mask some outputs with a huge value.
    spread = torch.linspace(
        0, whole.numel() - 1, min(whole.numel(), MOST_SORTED), dtype=torch.double
    )
    sizes = whole.flatten()[spread.long()].nan_to_num(0, 0, 0).abs().unique()
    typical = float(sizes[len(sizes) // 4])
    return torch.allclose(small, whole, rtol=TOLERANCE, atol=TOLERANCE * typical)


def _runs_in_training(model: nn.Module, example: Inputs) -> bool:
    """Tell whether a forward pass works in training mode, and leave the buffers as they were."""
    try:
        with restoring(model), evaluating(model), torch.no_grad(), seeded(0):
            call(model.train(), with_batch_size(example, None))
    except Exception:
        return False
    return True
