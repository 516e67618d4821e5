"""Trains one growing model, a batch at a time, without ever waiting for its device."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch import nn

from esper.kasmina.calls import call
from esper.kasmina.grown import bare_host
from esper.tasks.objective import Objective
from esper.tasks.optimizers import NewOptimizer
from esper.tasks.task import Batch
from esper.tolaria.optimizers import Optimizers, clear_gradients
from esper.tolaria.seed_trainer import SeedTrainer


class HostTrainer:
    """The part of the work that a user with a loop of their own does for themselves."""

    def __init__(
        self,
        objective: Objective,
        seed_trainer: SeedTrainer,
        new_optimizer: NewOptimizer,
        autocast: Callable[[], AbstractContextManager[object]],
        scaler: torch.amp.GradScaler,
    ) -> None:
        self.objective, self.seed_trainer, self.scaler = objective, seed_trainer, scaler
        self.host, self._autocast = seed_trainer.model.host, autocast
        self.optimizers = Optimizers(new_optimizer)
        own, named = (
            set(seed_trainer.model.host_parameters()),
            bare_host(self.host).named_parameters(),
        )
        self.optimizers.keep({"host": {name: each for name, each in named if each in own}})
        self._frozen_norms = list(_frozen_norms(self.host))
        self.samples = self.batches = 0

    def begin_step(self, lr_factor: float) -> None:
        self.optimizers.set_rates(lr_factor)
        self.host.train()
        for norm in self._frozen_norms:
            norm.training = False  # it keeps its statistics too

    def train_batch(self, batch: Batch) -> None:
        (inputs, targets), scaler = batch, self.scaler
        with self._autocast():
            loss = self.objective.loss(call(self.host, inputs), targets)
        if loss.requires_grad:  # a frozen host has nothing to train until a seed grows
            scaler.scale(loss).backward()
        optimizers = self.optimizers.with_gradients()
        for optimizer in optimizers if self.seed_trainer.measures_next_batch else ():
            scaler.unscale_(optimizer)
        self.seed_trainer.after_backward(loss)
        for optimizer in optimizers:
            scaler.step(optimizer)
            clear_gradients(optimizer)
        if loss.requires_grad:
            scaler.update()
        self.samples += len(targets)
        self.batches += 1


def _frozen_norms(module: nn.Module, in_frozen: bool = False) -> Iterator[nn.Module]:
    """One that has no parameters is frozen if the module around it is."""
    is_norm = hasattr(module, "running_mean")  # it may keep seeds, which are not its own
    learns = [each.requires_grad for each in module.parameters(recurse=not is_norm)]
    is_frozen = not any(learns) if learns else in_frozen
    if is_norm and is_frozen:
        yield module
    for child in module.children():
        yield from _frozen_norms(child, is_frozen)
