"""Keeps one optimizer for each part of a model, so that parts can be added and removed."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from esper.errors import ConfigError
from esper.kasmina.subnetwork.resizing import Widen
from esper.tasks.optimizers import NewOptimizer, Parameters

Parts = Mapping[str, dict[str, nn.Parameter]]  # by part, then by the parameter's name


class Optimizers:
    """Manages a separate optimizer for each trainable part of a model, as parts come and go."""

    def __init__(self, new_optimizer: NewOptimizer) -> None:
        self.new_optimizer = new_optimizer
        self.by_part: dict[str, Optimizer] = {}
        self._parts: Parts = {}

    def keep(self, parts: Parts) -> None:
        """Create an optimizer for each new parameter group, and drop those of removed groups."""
        kept = {}
        for name, parameters in parts.items():
            before = self._parts.get(name, {})
            is_old = [*map(id, parameters.values())] == [*map(id, before.values())]
            if is_old and name in self.by_part:
                kept[name] = self.by_part[name]
            elif trainable := {key: each for key, each in parameters.items() if each.requires_grad}:
                kept[name] = _checked(self.new_optimizer(Parameters(trainable)), trainable)
        self.by_part, self._parts = kept, parts

    def set_rates(self, lr_factor: float) -> None:
        """Set every learning rate to its initial value times `lr_factor`."""
        for optimizer in self.by_part.values():
            scale_rate(optimizer, lr_factor)

    def with_gradients(self) -> list[Optimizer]:
        """Return the optimizers in which at least one parameter has a gradient."""
        optimizers = self.by_part.values()
        return [each for each in optimizers if any(p.grad is not None for p in parameters_of(each))]

    def widen_state(self, parameters: list[Tensor], widen: Widen) -> None:
        """Resize the state of parameters that have grown. A state of another form starts afresh."""
        for optimizer in self.by_part.values():
            for parameter in (each for each in parameters if each in optimizer.state):
                state = optimizer.state[parameter]
                arrays = (
                    key for key, each in state.items() if torch.is_tensor(each) and each.dim()
                )
                widened = {key: widen(parameter, state[key]) for key in arrays}
                if any(each is None for each in widened.values()):
                    state.clear()
                else:
                    state.update(widened)

    def state_tensors(self) -> list[Tensor]:
        """Return every tensor of the optimizers' state, such as their momenta."""
        states = (state for each in self.by_part.values() for state in each.state.values())
        return [each for state in states for each in state.values() if isinstance(each, Tensor)]

    def state_dict(self) -> dict[str, Any]:
        """Return each optimizer's `state_dict`, keyed by the name of the model part it trains."""
        return {name: optimizer.state_dict() for name, optimizer in self.by_part.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore each optimizer's state, on its parameters' device and in their precision."""
        for name in state.keys() & self.by_part.keys():
            self.by_part[name].load_state_dict(deepcopy(state[name]))


def _checked(optimizer: object, handed: Mapping[str, nn.Parameter]) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        found = type(optimizer).__name__
        raise ConfigError(f"The function for an optimizer must return one; got {found}.")
    if others := set(parameters_of(optimizer)) - set(handed.values()):
        raise ConfigError(
            f"An optimizer holds {len(others)} parameters that it was not handed, perhaps those of "
            "the original model, while a copy is trained. Build it from its function's argument, "
            "whose named_parameters() gives their names."
        )
    return optimizer


def parameters_of(optimizer: Optimizer) -> Iterator[Tensor]:
    """Yield every parameter that an optimizer updates."""
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def scale_rate(optimizer: Optimizer, factor: float) -> None:
    """Set an optimizer's learning rates to their initial values times `factor`."""
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor


def clear_gradients(optimizer: Optimizer) -> None:
    """Set an optimizer's gradients to None. This is several times quicker than `zero_grad`."""
    for parameter in parameters_of(optimizer):
        parameter.grad = None
