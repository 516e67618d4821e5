"""Trains one growing model, a batch at a time, without ever waiting for its device."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from esper.kasmina.model import MorphogeneticModel
from esper.tasks.images import Batch
from esper.tasks.task import Task


def lr_factor(step: int, episode_length: int) -> float:
    """Flat for the first half of an episode, then falling in a line towards 0."""
    return min(1.0, 2 * (episode_length - step - 0.5) / episode_length)


class HostTrainer:
    def __init__(
        self,
        model: MorphogeneticModel,
        task: Task,
        telemetry_stride: int = 1,
        amp_dtype: torch.dtype | None = None,
    ) -> None:
        self.model, self.task = model, task
        self.optimizers: dict[nn.Module, torch.optim.SGD] = {}
        self.samples = 0
        self._telemetry_stride = telemetry_stride
        self._amp_dtype = amp_dtype
        self._scaler = torch.amp.GradScaler(task.device.type, enabled=amp_dtype is torch.float16)
        self._losses: list[Tensor] = []
        self._norms: list[Tensor] = []  # each (1 + slots,): the host's gradient, then the seeds'

    def begin_step(self, lr: float) -> None:
        """Give each new part an optimizer, and free those of parts that are gone."""
        self.optimizers = {
            part: self.optimizers.get(part) or _sgd(part, self.task.config.momentum)
            for part in self.model.trainable_parts()
            if next(part.parameters(), None) is not None
        }
        for optimizer in self.optimizers.values():
            optimizer.param_groups[0]["lr"] = lr
        self._losses, self._norms = [], []
        self.model.train()

    def train_batch(self, batch: Batch) -> None:
        inputs, targets = batch
        with self.autocast():
            loss = self.task.loss(self.model(inputs), targets)
        self._scaler.scale(loss).backward()
        # A seed that is only GERMINATED has taken no part.
        stepping = [optimizer for optimizer in self.optimizers.values() if _has_gradient(optimizer)]
        if len(self._losses) % self._telemetry_stride == 0 and len(self.optimizers) > 1:
            for optimizer in stepping:
                self._scaler.unscale_(optimizer)
            self._norms.append(self._gradient_norms())
        for optimizer in stepping:
            self._scaler.step(optimizer)
            for parameter in optimizer.param_groups[0]["params"]:
                parameter.grad = None
        self._scaler.update()
        self._losses.append(loss.detach())
        self.samples += len(targets)

    def end_step(self) -> float:
        """Tell the slots what was measured, and return the step's mean training loss."""
        norms = torch.stack(self._norms).cpu() if self._norms else torch.empty(0, 1)
        norms = norms[norms.isfinite().all(1)]  # float16 overflows until its scale has settled
        if len(norms):
            host_norm, *seed_norms = norms.mean(0).tolist()
            for slot, norm in zip(self.model.slots.values(), seed_norms, strict=True):
                if slot.seed is not None:
                    slot.record(
                        seed_gradient_norm=norm,
                        seed_gradient_norm_ratio=norm / max(host_norm, 1e-12),
                        seed_weight_norm=float(self._norm(p.detach() for p in slot.parameters())),
                    )
        return torch.stack(self._losses).mean().item()

    def autocast(self) -> torch.autocast:
        dtype = self._amp_dtype
        return torch.autocast(self.task.device.type, dtype, enabled=dtype is not None)

    def _gradient_norms(self) -> Tensor:
        parts = (self.model.host, *self.model.slots.values())
        return torch.stack([self._norm(p.grad for p in part.parameters()) for part in parts])

    def _norm(self, tensors: Iterable[Tensor | None]) -> Tensor:
        present = [tensor for tensor in tensors if tensor is not None]
        if not present:
            return torch.zeros((), device=self.task.device)
        return nn.utils.get_total_norm(present, foreach=True)


def _sgd(part: nn.Module, momentum: float) -> torch.optim.SGD:
    optimizer = torch.optim.SGD(part.parameters(), momentum=momentum, fused=True)
    # Left to itself, fused SGD fills these on its first step, which float16 may skip.
    for parameter in part.parameters():
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def _has_gradient(optimizer: torch.optim.SGD) -> bool:
    return any(parameter.grad is not None for parameter in optimizer.param_groups[0]["params"])
