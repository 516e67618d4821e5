"""This module builds the SGD and AdamW optimizers that `task.optimizer` chooses between."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, AdamW, Optimizer

from esper.errors import ConfigError

SGD_SETTINGS = ("lr", "momentum", "dampening", "weight_decay", "nesterov", "maximize")


class Parameters(list[nn.Parameter]):
    """This passes parameters to an optimizer's constructor as a list that keeps their names."""

    def __init__(self, named: Mapping[str, nn.Parameter]) -> None:
        super().__init__(named.values())
        self._named = dict(named)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Yield each parameter with its name."""
        return iter(self._named.items())


NewOptimizer = Callable[[Parameters], Optimizer]


class QuickSGD(SGD):
    """This is fused SGD without PyTorch's per-step overhead, which dominates on small models."""

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        """Update the parameters, calling the fused SGD kernel directly where that is safe."""
        group, *others = self.param_groups
        parameters = [each for each in group["params"] if each.grad is not None]
        buffers = [self.state[each].get("momentum_buffer") for each in parameters]
        is_alike = len({(each.device, each.dtype) for each in parameters}) == 1
        is_plain = is_alike and group["fused"] and group["momentum"] and not (others or closure)
        if not is_plain or self._is_watched() or any(each is None for each in buffers):
            return super().step(closure)
        settings = {name: group[name] for name in SGD_SETTINGS}
        gradients = [each.grad for each in parameters]
        with torch.no_grad():
            torch._fused_sgd_(parameters, gradients, buffers, **settings, is_first_step=False)

    step.hooked = True  # type: ignore[attr-defined]  # or PyTorch wraps it in that bookkeeping

    def _is_watched(self) -> bool:
        hooks = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        return bool(hooks) or hasattr(self, "found_inf")  # which a gradient scaler sets


def new_optimizer(
    name: str,
    lr: float,
    momentum: float,
    parameters: list[nn.Parameter],
    weight_decay: float | None = None,
) -> Optimizer:
    """Build AdamW if `name` is "adamw", or else SGD, with fused kernels on a CPU or CUDA."""
    decay: dict[str, Any] = {} if weight_decay is None else {"weight_decay": weight_decay}
    fused = all(each.device.type in ("cpu", "cuda") for each in parameters)
    if name == "adamw":
        refuse_float16(parameters)
        return AdamW(parameters, lr, betas=(momentum, 0.99), fused=fused, **decay)
    optimizer = QuickSGD(parameters, lr, momentum=momentum, fused=fused, **decay)
    # Left to itself, fused SGD fills these on its first step, which float16 may skip.
    for parameter in parameters:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def refuse_float16(parameters: list[nn.Parameter]) -> None:
    """Raise a `ConfigError` if any of the weights for AdamW is float16."""
    if any(each.dtype is torch.float16 for each in parameters):
        raise ConfigError(
            "AdamW cannot train float16 weights, in which its statistics underflow. "
            "Call model.float() or model.bfloat16() first, or freeze those weights."
        )
