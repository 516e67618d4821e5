"""Trains one growing model, a batch at a time, without ever waiting for its device."""

import torch

from esper.kasmina.calls import call
from esper.tasks.task import Batch, Task
from esper.tolaria.seeds import Optimizers, SeedTrainer


def lr_factor(step: int, episode_length: int) -> float:
    """Flat for the first half of an episode, then falling in a line towards 0."""
    return min(1.0, 2 * (episode_length - step - 0.5) / episode_length)


class HostTrainer:
    """The part of the work that a user with a loop of their own does for themselves."""

    def __init__(
        self, task: Task, seeds: SeedTrainer, amp_dtype: torch.dtype | None = None
    ) -> None:
        self.task, self.seeds, self.model = task, seeds, seeds.model
        self.optimizers = Optimizers(task.optimizers[0], seeds.scaler)
        self.samples = 0
        self._amp_dtype = amp_dtype

    def begin_step(self, lr_factor: float) -> None:
        self.optimizers.keep([self.model.host], lr_factor)
        self.model.train()
        for module in self.model.host.modules():
            frozen = [not each.requires_grad for each in module.parameters(recurse=False)]
            if hasattr(module, "running_mean") and frozen and all(frozen):
                module.eval()  # a frozen norm keeps its statistics too

    def train_batch(self, batch: Batch) -> None:
        (inputs, targets), scaler = batch, self.seeds.scaler
        with self.autocast():
            loss = self.task.objective.loss(call(self.model, inputs), targets)
        if loss.requires_grad:  # a frozen host has nothing to train until a seed grows
            scaler.scale(loss).backward()
        if self.seeds.measures_next_batch:
            self.optimizers.unscale()
        self.seeds.after_backward(loss)
        self.optimizers.step()
        if loss.requires_grad:
            scaler.update()
        self.samples += len(targets)

    def autocast(self) -> torch.autocast:
        dtype = self._amp_dtype
        return torch.autocast(self.task.device.type, dtype, enabled=dtype is not None)
