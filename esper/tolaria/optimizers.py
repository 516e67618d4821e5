"""An optimizer for each part, so that a part can come and go without touching the others."""

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from esper.errors import ConfigError
from esper.tasks.optimizers import NewOptimizer, Parameters

Parts = Mapping[str, dict[str, nn.Parameter]]  # each with its parameters by name


class Optimizers:
    def __init__(self, new_optimizer: NewOptimizer) -> None:
        self.new_optimizer = new_optimizer
        self.by_part: dict[str, Optimizer] = {}
        self._parts: Parts = {}

    def keep(self, parts: Parts) -> None:
        """Give each new part an optimizer, and free those of parts that are gone."""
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
        for optimizer in self.by_part.values():
            scale_rate(optimizer, lr_factor)

    def with_gradients(self) -> list[Optimizer]:
        """A seed that is only GERMINATED has taken no part."""
        optimizers = self.by_part.values()
        return [each for each in optimizers if any(p.grad is not None for p in parameters_of(each))]

    def state_tensors(self) -> list[Tensor]:
        states = (state for each in self.by_part.values() for state in each.state.values())
        return [each for state in states for each in state.values() if isinstance(each, Tensor)]

    def state_dict(self) -> dict[str, Any]:
        return {name: optimizer.state_dict() for name, optimizer in self.by_part.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """PyTorch casts the state to each parameter's device and precision."""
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
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def scale_rate(optimizer: Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor


def clear_gradients(optimizer: Optimizer) -> None:
    """Several times quicker than `zero_grad`, which matters with a batch this short."""
    for parameter in parameters_of(optimizer):
        parameter.grad = None
