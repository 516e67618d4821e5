"""The losses that Esper chooses by itself, and the signs by which it does."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from esper.errors import ConfigError
from esper.kasmina.calls import Inputs, call, evaluating, prediction_of

Loss = Callable[[Any, Any], Tensor]  # from a model's output and the targets, a batch's mean
IGNORED = -100  # a target that cross-entropy leaves out
MARKS = IGNORED, -1, 255  # beside 0 and 1, as "no label"; or in the place of one of them
WEIGHTED = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


def cross_entropy(logits: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
    """`logits` has the classes last."""
    try:
        return F.cross_entropy(logits.flatten(0, -2), targets.flatten().long(), reduction=reduction)
    except IndexError:
        too_high = targets.max() >= logits.size(-1)
        raise misfit(logits.size(-1), targets.max() if too_high else targets.min()) from None


def misfit(outputs: int, target: Tensor) -> ConfigError:
    return ConfigError(
        f"The model has {outputs} outputs, from 0 on, and a target is {target}. If that stands "
        f"for no label, make it {IGNORED}, or give a loss= that ignores it."
    )


def mean_squared_error(output: Any, targets: Tensor) -> Tensor:
    return F.mse_loss(*_alike(output, targets))


def binary_cross_entropy(output: Any, targets: Tensor) -> Tensor:
    logits, labels = _alike(output, targets)
    return F.binary_cross_entropy_with_logits(logits, labels)


def fitting_loss(
    model: nn.Module, batch: tuple[Inputs, Tensor], output: Any, all_targets: Iterable[Tensor]
) -> Loss:
    """For targets that are not class numbers. `output` is the model's, for that batch."""
    (inputs, targets), prediction = batch, prediction_of(output)
    shape = tuple(getattr(prediction, "shape", ()))
    about = f"Outputs of shape {shape} and {targets.dtype} targets of shape {tuple(targets.shape)}"

    def refusal(reason: str) -> ConfigError:
        return ConfigError(f"{about} {reason}. Give a loss, a function of the two, as loss=.")

    if not shape or prediction.squeeze().shape != targets.squeeze().shape:
        raise refusal("are neither class numbers nor a target for each output")
    is_binary = is_marked = are_shares = True
    for each in all_targets:
        if not each.isfinite().all():
            raise refusal("include targets that are NaN or infinite")
        is_binary &= bool(((each == 0) | (each == 1)).all())
        is_marked &= bool(torch.isin(each.float(), each.float().new_tensor([0, 1, *MARKS])).all())
        are_shares &= each.dim() > 1 and each.size(1) > 1 and _add_up_to_one(each)
    if are_shares:
        raise refusal("may be one-hot or soft labels, for cross-entropy, or something else")
    are_in_range = bool(((prediction >= 0) & (prediction <= 1)).all())
    if is_binary and are_in_range and not _gives_logits(model, inputs):
        raise refusal(
            "are labels of 0 or 1, for outputs that may be probabilities (nn.BCELoss) "
            "or logits (nn.BCEWithLogitsLoss)"
        )
    if is_binary:
        return binary_cross_entropy
    if is_marked:
        raise refusal("may be labels of 0 or 1, among which -100, -1 or 255 has a meaning")
    if not targets.is_floating_point():
        raise refusal("may be counts, or classes that the model has too few outputs for")
    return mean_squared_error


@torch.no_grad()
def _gives_logits(model: nn.Module, inputs: Inputs) -> bool:
    """Whether nothing follows its last weights. Logits may lie between 0 and 1 by chance."""
    last = torch.empty(0)

    def note(_layer: nn.Module, _inputs: Any, output: Tensor) -> None:
        nonlocal last
        last = output.clone()  # what follows may work in place

    with ExitStack() as hooks, evaluating(model):
        for layer in (each for each in model.modules() if isinstance(each, WEIGHTED)):
            hooks.enter_context(layer.register_forward_hook(note))
        prediction = prediction_of(call(model, inputs))
    return torch.equal(prediction.flatten(), last.flatten().to(prediction))


def _add_up_to_one(targets: Tensor) -> bool:
    sums = (targets.sum(axis, dtype=torch.float32) for axis in (1, -1))
    return bool((targets >= 0).all()) and any(((each - 1).abs() < 1e-3).all() for each in sums)


def _alike(output: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
    """In one shape, or (B, 1) would broadcast against (B,); and not in half precision."""
    prediction = prediction_of(output)
    dtype = torch.promote_types(prediction.dtype, torch.float32)
    return prediction.to(dtype), targets.to(dtype).reshape(prediction.shape)
