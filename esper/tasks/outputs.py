"""This module detects whether a model outputs logits, probabilities, or something else."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from esper.kasmina.calls import (
    Inputs,
    call,
    evaluating,
    map_tensors,
    prediction_of,
    tensors_in,
    with_batch_size,
)
from esper.kasmina.copies import copy_of
from esper.seeding import seeded

WEIGHTED = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
SQUASHING = "sigmoid", "hardsigmoid", "softmax", "safe_softmax"  # names of PyTorch's operators
CLASSES_TRIED = 8


def gives_probabilities(model: nn.Module, inputs: Inputs, output: Any) -> tuple[bool, bool]:
    """Tell whether a model ends in a softmax or a sigmoid when it evaluates, and when it trains.

    The two differ for a model that leaves its last step to the loss during training. `output` is
    what it evaluates `inputs` to.
    """
    if not (are_in_unit_range(prediction_of(output)) and _ends_squashed(model, inputs, False)):
        return False, False
    with suppress(Exception):  # such as a batch norm's, on a batch of one
        return True, _ends_squashed(copy_of(model), inputs, True)  # training changes a model
    return True, True


@torch.no_grad()
@seeded(0)
def ends_in_weights(model: nn.Module, inputs: Inputs) -> bool:
    """Tell whether a model's output comes straight from a linear or convolutional layer."""
    last = torch.empty(0)

    def note(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        nonlocal last
        last = output.clone()  # what follows may work in place

    with ExitStack() as hooks, evaluating(model):
        for layer in (each for each in model.modules() if isinstance(each, WEIGHTED)):
            hooks.enter_context(layer.register_forward_hook(note))
        prediction = prediction_of(call(model, with_batch_size(inputs, None)))
    return torch.equal(prediction.flatten(), last.flatten().to(prediction))


def are_in_unit_range(values: Tensor) -> bool:
    """Tell whether all values lie between 0 and 1."""
    return not values.is_complex() and bool(((values >= 0) & (values <= 1)).all())


def distribution_axes(values: Tensor) -> set[int]:
    """Return which of axes 1 and -1 hold probability distributions (values that sum to 1)."""
    if values.dim() < 2 or not are_in_unit_range(values):
        return set()
    within = 1e-2 if values.dtype in (torch.float16, torch.bfloat16) else 1e-3
    return {
        axis
        for axis in ((1, -1) if values.dim() > 2 else (-1,))
        if values.size(axis) > 1 and ((values.float().sum(axis) - 1).abs() < within).all()
    }


def softmax_axes(prediction: Tensor) -> set[int]:
    """Return the axes along which a prediction looks like a softmax or a log-softmax."""
    return distribution_axes(prediction) or distribution_axes(prediction.exp())


def are_class_scores(
    loss: Callable[[Any, Any], Tensor], output: Any, targets: Tensor, more: Iterable[Tensor]
) -> bool:
    """Tell whether a user's loss treats the prediction's last axis as per-class scores.

    It does if, for each of some classes, it is lowest when that class's output is highest. A loss
    of embeddings is not, and their largest entry then names no class. Only classes that occur in
    `targets` or in `more` are tried, since the loss may know no others.
    """
    if isinstance(loss, nn.Module):
        if any(each.dim() > 1 for each in loss.parameters()):  # it has the classifier
            return False
        loss = copy_of(loss)  # it may remember what it sees
    prediction = prediction_of(output)
    width, agrees = prediction.size(-1), False

    def loss_at(label: int, highest: int) -> float:
        scores = torch.full_like(prediction, 0.1 / width)  # fit for logits and probabilities alike
        scores[..., highest % width] += 0.9
        changed = map_tensors(lambda each: scores if each is prediction else each, output)
        return float(loss(changed, torch.full_like(targets, label)))

    if not any(each is prediction for each in tensors_in(output)):  # it cannot be replaced
        return True
    labels = _some_labels(targets, more, width)
    # A loss of pairs or triplets may fail, or warn, on a batch of one class.
    with suppress(Exception), torch.no_grad(), seeded(0), warnings.catch_warnings(action="ignore"):
        for label in labels:
            right, *wrong = (loss_at(label, label + n) for n in range(min(width, CLASSES_TRIED)))
            if not all(math.isnan(x) or math.isclose(x, right, rel_tol=1e-6) for x in wrong):
                if right > min(wrong):
                    return False
                agrees = True  # a class that the loss ignores says nothing either way
        return agrees
    return False


def _some_labels(first: Tensor, more: Iterable[Tensor], below: int) -> list[int]:
    """Collect a few distinct class numbers from the targets, reading more batches if needed."""
    labels: set[int] = set()
    for source in ([first], more):
        for targets in source:
            labels |= {int(each) for each in targets.unique().tolist() if 0 <= each < below}
            if len(labels) >= min(below, CLASSES_TRIED):
                return sorted(labels)[:CLASSES_TRIED]
    return sorted(labels)


@torch.no_grad()
@seeded(0)
def _ends_squashed(model: nn.Module, inputs: Inputs, training: bool) -> bool:
    """Tell whether a model's output comes from a softmax or sigmoid, by tracing its operators."""
    with evaluating(model), torch.compiler.set_stance("force_eager"), _Squashed() as squashed:
        if training:
            model.train()
        prediction = prediction_of(call(model, with_batch_size(inputs, None)))
    if prediction in squashed:
        return are_in_unit_range(prediction)
    return bool(distribution_axes(prediction)) and not ends_in_weights(model, inputs)  # by hand


class _Squashed(TorchDispatchMode):
    """This dispatch mode tracks the tensors that derive only from a softmax or sigmoid."""

    supports_higher_order_operators = True  # such as `torch.cond`, which are taken whole

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tensors: dict[int, Tensor] = {}  # held, so that no other tensor gets the same id

    def __contains__(self, tensor: Tensor) -> bool:
        return id(tensor) in self._tensors

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        given = [each for each in tensors_in(args) if each.is_floating_point() and each.dim()]
        squashes = func.__name__.partition(".")[0].strip("_") in SQUASHING
        follows = bool(given) and all(each in self for each in given)
        for tensor in tensors_in(result):
            if squashes or follows:
                self._tensors[id(tensor)] = tensor
            else:
                self._tensors.pop(id(tensor), None)  # changed in place
        return result
