"""Trains a model's seeds from the gradients that its host's training leaves."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from esper.kasmina.model import MorphogeneticModel
from esper.tasks.optimizers import NewOptimizer


class Optimizers(dict[nn.Module, Optimizer]):
    """One for each part, so that a part can come and go without touching the others' state."""

    def __init__(self, new_optimizer: NewOptimizer, scaler: torch.amp.GradScaler) -> None:
        self._new_optimizer, self._scaler = new_optimizer, scaler

    def keep(self, parts: Iterable[nn.Module], lr_factor: float) -> None:
        """Give each new part an optimizer, free those of parts that are gone, and set the rates."""
        trainable = {part: [p for p in part.parameters() if p.requires_grad] for part in parts}
        for part in self.keys() - trainable.keys():
            del self[part]
        for part, parameters in trainable.items():
            if parameters and part not in self:
                self[part] = self._new_optimizer(parameters)
        for group in (group for optimizer in self.values() for group in optimizer.param_groups):
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * lr_factor

    def unscale(self) -> None:
        for optimizer in self._with_gradients():
            self._scaler.unscale_(optimizer)

    def step(self) -> None:
        for optimizer in self._with_gradients():
            self._scaler.step(optimizer)
            for parameter in _parameters(optimizer):
                parameter.grad = None

    def _with_gradients(self) -> list[Optimizer]:
        """A seed that is only GERMINATED has taken no part."""
        return [
            each for each in self.values() if any(p.grad is not None for p in _parameters(each))
        ]


class SeedTrainer:
    def __init__(
        self,
        model: MorphogeneticModel,
        new_optimizer: NewOptimizer,
        telemetry_stride: int = 1,
        scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        self.model = model
        self.scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
        self.optimizers = Optimizers(new_optimizer, self.scaler)
        self._telemetry_stride = telemetry_stride
        self._losses: list[Tensor] = []
        self._norms: list[Tensor] = []  # each (1 + slots,): the host's gradient, then the seeds'

    @property
    def measures_next_batch(self) -> bool:
        return bool(self.optimizers) and len(self._losses) % self._telemetry_stride == 0

    def begin_step(self, lr_factor: float) -> None:
        slots = self.model.slots.values()
        self.optimizers.keep([part for slot in slots for part in slot.children()], lr_factor)

    def after_backward(self, loss: Tensor) -> None:
        """It never waits for the device. The host's gradients are read as they are: unscaled."""
        if self.measures_next_batch:
            self.optimizers.unscale()
            parts = (self.model.host, *self.model.slots.values())
            norms = [self._norm(p.grad for p in part.parameters()) for part in parts]
            self._norms.append(torch.stack(norms))
        self.optimizers.step()
        self._losses.append(loss.detach())

    def end_step(self) -> float | None:
        """Tell the slots what was measured, and return the step's mean training loss, if any."""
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
        losses, self._losses, self._norms = self._losses, [], []
        return torch.stack(losses).mean().item() if losses else None

    def _norm(self, tensors: Iterable[Tensor | None]) -> Tensor:
        present = [each for each in tensors if each is not None and not each.is_sparse]
        if not present:
            return torch.zeros((), device=next(self.model.parameters()).device)
        return nn.utils.get_total_norm(present)


def _parameters(optimizer: Optimizer) -> Iterable[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])
