"""Tells a trained body from its new head. The loss cannot, since that head only guesses."""

from contextlib import ExitStack
from itertools import takewhile

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from esper.kasmina.calls import Inputs, call, evaluating
from esper.seeding import seeded
from esper.tasks.optimizers import Parameters, new_optimizer

FINE_TUNING = 1 / 30  # of the rate, for what has been trained
LARGEST_BLOCK = 256  # rows and columns of a weight that are looked at
BY_CHANCE = 3.0  # a random matrix's largest singular value strays less, in standard deviations


def new_head(model: nn.Module, example: Inputs) -> frozenset[str]:
    """The parameters that run after the last trained layer; none, if no body looks trained."""
    layers = _in_running_order(model, example)
    body = list(layers.items())[:-1]
    norms = {layer: _varies(weight.cpu()) for layer, weight in body if weight.dim() == 1}
    maps = {layer: _has_structure(weight) for layer, weight in body if weight.dim() > 1}
    if not any(signs and 2 * sum(signs.values()) >= len(signs) for signs in (norms, maps)):
        return frozenset()
    head = takewhile(lambda layer: not (norms | maps).get(layer), reversed(layers))
    new = {parameter for layer in head for parameter in layer.parameters(recurse=False)}
    return frozenset(name for name, parameter in model.named_parameters() if parameter in new)


def head_and_body(head: frozenset[str], rate: float, parameters: Parameters) -> Optimizer:
    """AdamW, at `rate` for the head."""
    new = [each for name, each in parameters.named_parameters() if name in head]
    body = [each for name, each in parameters.named_parameters() if name not in head]
    if not new:
        return new_optimizer("adamw", rate * FINE_TUNING, 0.9, body)
    optimizer = new_optimizer("adamw", rate, 0.9, new)
    optimizer.add_param_group({"params": body, "lr": rate * FINE_TUNING})
    return optimizer


def _in_running_order(model: nn.Module, example: Inputs) -> dict[nn.Module, Tensor]:
    """Modules with a weight of their own. An embedding's may come from a formula."""
    layers = {}

    def note(module: nn.Module, _inputs: object) -> None:
        weight = module._parameters.get("weight")
        if weight is not None and weight.numel() > 1 and not isinstance(module, nn.Embedding):
            layers[module] = weight.detach()

    with ExitStack() as hooks, evaluating(model), torch.no_grad(), seeded(0):
        hooks.enter_context(torch.compiler.set_stance("force_eager"))
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # those take no hooks
                hooks.enter_context(module.register_forward_pre_hook(note))
        call(model, example)
    return layers


def _varies(weight: Tensor) -> bool:
    """A norm's scales start out all alike."""
    return bool(weight.min() < weight.max())


def _has_structure(weight: Tensor) -> bool:
    """With independent entries, no singular value is far above std × (√rows + √columns)."""
    block = weight.flatten(1)[:LARGEST_BLOCK, :LARGEST_BLOCK].float().cpu()
    edge = sum(size**0.5 for size in block.shape) + BY_CHANCE
    return _varies(block) and bool(
        torch.linalg.matrix_norm(block - block.mean(), 2) > edge * block.std()
    )
