"""Trains one growing model, a batch at a time, without ever waiting for its device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import nn

from esper.kasmina.calls import call
from esper.tasks.fusing import Kernels
from esper.tasks.objective import Objective
from esper.tasks.optimizers import NewOptimizer
from esper.tasks.task import Batch
from esper.tolaria.optimizers import Optimizers, clear_gradients
from esper.tolaria.seed_trainer import BatchRecord, SeedTrainer


class HostTrainer:
    """Trains a growing model batch by batch, with the forward pass, backward pass and update."""

    def __init__(
        self,
        objective: Objective,
        seed_trainer: SeedTrainer,
        new_optimizer: NewOptimizer,
        autocast: Callable[[], AbstractContextManager[object]],
        kernels: Kernels,
        scaler: torch.amp.GradScaler,
        loss_parts: nn.Module,
        clip_grad_norm: float | None,
    ) -> None:
        """Build the optimizer for the model's own weights and any that the loss function has."""
        self.loss_parts, self._clip_grad_norm = loss_parts, clip_grad_norm
        self.objective, self.seed_trainer, self.scaler = objective, seed_trainer, scaler
        self.host, self._autocast, self.kernels = seed_trainer.model.host, autocast, kernels
        self.optimizers = Optimizers(new_optimizer)
        named = seed_trainer.model.named_host_parameters()  # dormant ones get no gradient
        own = set(named.values())
        named |= {k: each for k, each in loss_parts.named_parameters("loss") if each not in own}
        self.optimizers.keep({"host": named})
        self._parameters = list(named.values())
        self._enter_training_mode = training_mode(self.host)
        self.samples = self.batches = 0

    def begin_step(self, lr_factor: float) -> None:
        """Set the learning rates, and put the model in training mode."""
        self.optimizers.set_rates(lr_factor)
        self._enter_training_mode()

    def train_batch(self, batch: Batch) -> None:
        """Update the model and its added modules on one batch."""
        (inputs, targets), scaler = batch, self.scaler
        with self._autocast():
            loss = self.kernels(lambda: self.objective.loss(call(self.host, inputs), targets))
        if loss.requires_grad:  # a frozen host has nothing to train until a seed grows
            scaler.scale(loss).backward()
        optimizers = self.optimizers.with_gradients()
        if self._clip_grad_norm or self.seed_trainer.measures_next_batch:
            for optimizer in optimizers:
                scaler.unscale_(optimizer)
        if self._clip_grad_norm:
            self._clip(self._clip_grad_norm)
        self.seed_trainer.after_backward(loss)
        for optimizer in optimizers:
            scaler.step(optimizer)
            clear_gradients(optimizer)
        if loss.requires_grad:
            scaler.update()
        self.samples += len(targets)
        self.batches += 1

    def train_uncounted(self, batch: Batch) -> BatchRecord:
        """Train on a batch and return its loss and gradient norms, for a graph's capture."""
        counts = self.samples, self.batches
        record = self.seed_trainer.record_apart(lambda: self.train_batch(batch))
        self.samples, self.batches = counts
        return record

    def count(self, batch: Batch, record: BatchRecord) -> None:
        """Add a replayed batch's loss, gradient norms and size to the running totals."""
        self.seed_trainer.add_record(record)
        self.samples += len(batch[1])
        self.batches += 1

    def _clip(self, largest: float) -> None:
        """Clip gradient norms in place, treating added modules with blend weight 0 separately."""
        self.seed_trainer.unscale()
        model = list(self._parameters)
        for seed in self.seed_trainer.model.seeds.values():
            if seed.alpha > 0:
                model += seed.parameters()
            else:
                clip_gradients(list(seed.parameters()), largest)
        clip_gradients(model, largest)


def clip_gradients(parameters: Sequence[nn.Parameter], largest: float) -> None:
    """Scale gradients down to a total norm of `largest`. Sparse gradients are accepted too."""
    gradients = [each.grad for each in parameters if each.grad is not None]
    values = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    nn.utils.clip_grads_with_norm_(parameters, largest, nn.utils.get_total_norm(values))


def training_mode(host: nn.Module) -> Callable[[], None]:
    """Return a function that puts a model in training mode, except for its frozen norm layers."""
    return partial(_train_all_but, host, list(_frozen_norms(host)))  # a fork can copy a partial


def _train_all_but(host: nn.Module, frozen: Sequence[nn.Module]) -> None:
    host.train()
    for norm in frozen:
        norm.training = False


def _frozen_norms(module: nn.Module, in_frozen: bool = False) -> Iterator[nn.Module]:
    """Yield the batch-norm-like layers whose weights (or whose parent's weights) are frozen."""
    is_norm = hasattr(module, "running_mean")  # it may keep seeds, which are not its own
    learns = [each.requires_grad for each in module.parameters(recurse=not is_norm)]
    is_frozen = not any(learns) if learns else in_frozen
    if is_norm and is_frozen:
        yield module
    for child in module.children():
        yield from _frozen_norms(child, is_frozen)
