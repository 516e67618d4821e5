"""Builds the optimizer that `grow` uses when it is given none."""

from dataclasses import dataclass, replace
from typing import Self

from torch.optim import Optimizer

from esper.tasks.muon import MuonAdamW
from esper.tasks.optimizers import Parameters, refuse_float16

LOSS_PREFIX = "loss."  # of the names of a loss's own weights


@dataclass(frozen=True)
class DefaultOptimizer:
    """Describes an optimizer in plain values, and builds it when called with parameters.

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
        groups: dict[tuple[float, bool], list[object]] = {}
        for name, parameter in parameters.named_parameters():
            is_new = name in self.head or name.startswith(LOSS_PREFIX)
            lr = self.new_lr if is_new and self.new_lr else self.lr
            groups.setdefault((lr, name in self.muon), []).append(parameter)
        return MuonAdamW(
            [{"params": members, "lr": lr, "muon": muon} for (lr, muon), members in groups.items()]
        )

    def times(self, factor: float) -> Self:
        """Return the same optimizer with every learning rate multiplied by `factor`."""
        return replace(self, lr=self.lr * factor, new_lr=self.new_lr and self.new_lr * factor)

    def __str__(self) -> str:
        words = f"{'Muon and AdamW' if self.muon else 'AdamW'} at {self.lr:.2g}"
        if self.head and self.new_lr:
            words += f", and at {self.new_lr:.2g} for its last layer"
        return words
