"""Builds `grow`'s default optimizer, with a learning rate chosen from the model's layer sizes."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from esper.tasks.muon import MuonAdamW, muon_flops
from esper.tasks.optimizers import Parameters, refuse_float16

LOSS_PREFIX = "loss."  # of the names of a loss's own weights
# These were measured with `python -m experiments.defaults.learning_rates`.
RATE_TIMES_FAN_IN, EXTRA_FAN_IN, HIGHEST_START = 4.0, 100, 0.03
MUON_RATE_FACTOR, SMALL_MODELS_RATE = 3.0, 1e-3  # the factor is measured on small models alone
MUON_MOST_COST, MUON_MOST_COST_WITH_ATTENTION = 0.2, 0.6  # shares of a training batch's FLOPs
ATTENTION_HIGHEST_RATE = 1e-3  # above it, AdamW can leave a GPT-2 predicting token frequencies
ADAPTERS_SHARE, ADAPTERS_RATE_FACTOR = 0.05, 15.0  # of the whole model's weights, and its rate
LONGEST_KERNEL = 31  # a 3-D weight with a longer last axis is a stack of matrices


@dataclass(frozen=True)
class DefaultOptimizer:
    """Builds the default AdamW or Muon optimizer for given parameters, from stored learning rates.

    Attributes:
        lr: The peak learning rate.
        new_lr: That of new weights, if it differs: those in `head`, and a loss's own.
        head: The names of the parameters of the model's last layer.
        muon: The names of the matrices that Muon updates. AdamW updates all else.
    """

    lr: float
    new_lr: float | None = None
    head: tuple[str, ...] = ()
    muon: tuple[str, ...] = ()

    def __call__(self, parameters: Parameters) -> Optimizer:
        """Build the optimizer, with one group for each learning rate and update rule."""
        refuse_float16(parameters)
        groups: dict[tuple[float, bool], list[Tensor]] = {}
        for name, parameter in parameters.named_parameters():
            is_new = name in self.head or name.startswith(LOSS_PREFIX)
            lr = max(self.lr, self.new_lr or 0.0) if is_new else self.lr
            groups.setdefault((lr, name in self.muon), []).append(parameter)
        return MuonAdamW(
            [{"params": members, "lr": lr, "muon": muon} for (lr, muon), members in groups.items()]
        )

    def times(self, factor: float) -> Self:
        """Return the same optimizer with every learning rate multiplied by `factor`."""
        return replace(self, lr=self.lr * factor, new_lr=self.new_lr and self.new_lr * factor)

    def __str__(self) -> str:
        words = f"{'Muon and AdamW' if self.muon else 'AdamW'} at {self.lr:.2g}"
        if self.head and self.new_lr and self.new_lr > self.lr:
            words += f", and at {self.new_lr:.2g} for its last layer"
        return words


def starting_optimizer(model: nn.Module, batch_flops: float) -> DefaultOptimizer:
    """Choose a first guess at a model's optimizer and learning rate, from its layer sizes.

    A step of Adam changes a layer's output in proportion to its fan-in, and the layers' changes
    add up, so the learning rate is inverse to the sum of the fan-ins. Only shapes are read, never
    values. A few weights in a frozen model, such as LoRA's, need a much higher rate than the whole
    would. Muon is used if it adds little work; with narrow batches it costs more than it gains.
    """
    every = list(_matrices(model).values())
    trained = [each for each in every if each.requires_grad]
    if sum(map(torch.numel, trained)) < ADAPTERS_SHARE * sum(map(torch.numel, every)):
        return DefaultOptimizer(min(ADAPTERS_RATE_FACTOR * _rate_for(every), HIGHEST_START))
    lr, muon = _rate_for(trained), muon_matrices(model)
    attends = has_attention(model)
    most_cost = MUON_MOST_COST_WITH_ATTENTION if attends else MUON_MOST_COST
    if 0 < sum(muon_flops(each.shape) for each in muon.values()) <= most_cost * batch_flops:
        lr *= MUON_RATE_FACTOR if lr >= SMALL_MODELS_RATE else 1
        return DefaultOptimizer(min(lr, HIGHEST_START), muon=tuple(muon))
    return DefaultOptimizer(min(lr, ATTENTION_HIGHEST_RATE if attends else HIGHEST_START))


def has_attention(model: nn.Module) -> bool:
    """Tell from the names of its modules and of their classes whether a model has attention."""
    names = (f"{name} {type(module).__name__}".lower() for name, module in model.named_modules())
    return any("attention" in each or "attn" in each for each in names)


def muon_matrices(model: nn.Module) -> dict[str, Tensor]:
    """Return by name the hidden layers' weight matrices and kernels, for the Muon optimizer."""
    head = head_of(model)
    return {
        name: each
        for name, each in _matrices(model).items()
        if each.requires_grad and name not in head and each.is_floating_point()
        if min(len(each), each[0].numel()) > 1 and not _is_stack(each)
    }


def head_of(model: nn.Module) -> tuple[str, ...]:
    """Return the parameter names of a model's last layer, or none if it is frozen or tied."""
    owned = (list(module.parameters(recurse=False)) for module in model.modules())
    layers = [set(each) for each in owned if any(weight.dim() > 1 for weight in each)]
    trained = (each for each in _matrices(model).values() if each.requires_grad)
    if not layers or layers[-1].isdisjoint(trained):
        return ()
    return tuple(name for name, each in model.named_parameters() if each in layers[-1])


def _matrices(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's weight matrices and convolution kernels by name, leaving out embeddings."""
    kinds = nn.Embedding | nn.EmbeddingBag
    tables = {w for each in model.modules() if isinstance(each, kinds) for w in each.parameters()}
    return {
        name: each
        for name, each in model.named_parameters()
        if each.numel() and each not in tables
        if each.dim() == 2 or (each.dim() > 2 and len(each) > 1)  # else added, as positions are
    }


def _rate_for(matrices: list[Tensor]) -> float:
    return RATE_TIMES_FAN_IN / (sum(map(_fan_in, matrices)) + EXTRA_FAN_IN)


def _fan_in(weight: Tensor) -> int:
    """Return a weight's fan-in, counting only one side of a convolution's kernel."""
    return weight.size(-1) if _is_stack(weight) else weight.shape[1:3].numel()


def _is_stack(weight: Tensor) -> bool:
    return weight.dim() == 3 and weight.size(-1) > LONGEST_KERNEL
