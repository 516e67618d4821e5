"""The optimizers that settings can name."""

from collections.abc import Callable

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

NewOptimizer = Callable[[list[nn.Parameter]], Optimizer]


def new_optimizer(
    name: str, lr: float, momentum: float, parameters: list[nn.Parameter]
) -> Optimizer:
    fused = all(each.device.type in ("cpu", "cuda") for each in parameters)
    if name == "adamw":
        return AdamW(parameters, lr, betas=(momentum, 0.99), fused=fused)
    optimizer = SGD(parameters, lr, momentum=momentum, fused=fused)
    # Left to itself, fused SGD fills these on its first step, which float16 may skip.
    for parameter in parameters:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
