"""Trains the modules added to a model (seeds), and measures their gradient norms."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from esper.kasmina.model import MorphogeneticModel
from esper.leyline.stages import SeedStage
from esper.tasks.optimizers import NewOptimizer
from esper.tolaria.optimizers import Optimizers, clear_gradients, scale_rate
from esper.tolaria.precision import SeedUnscaler
from esper.tolaria.settings import EpisodeSettings


@dataclass(frozen=True)
class Gradients:
    """Reports an added module's weight norm and mean gradient norm over one decision step."""

    norm: float
    over_hosts: float
    weight_norm: float


@dataclass(frozen=True)
class BatchRecord:
    """Carries one batch's loss and gradient norms, to be added to the running statistics later."""

    loss: Tensor
    norms: list[Tensor]  # the gradient norms, or nothing while there are no seeds
    reached: set[str]


class SeedTrainer:
    """Optimizes the modules added to a model (seeds), and collects losses and gradient norms."""

    def __init__(
        self,
        model: MorphogeneticModel,
        new_optimizer: NewOptimizer,
        settings: EpisodeSettings,
        scaler: torch.amp.GradScaler | None,
    ) -> None:
        self.model, self.optimizers = model, Optimizers(new_optimizer)
        self._lr_factor = 1.0
        self._updates = 0  # in the step so far; several batches may make one
        self._reached: set[str] = set()  # the parts that had a gradient in any of them
        self.losses: list[Tensor] = []  # one for each batch of the step so far
        self._norms: list[Tensor] = []  # each (1 + slots,): the host's gradient, then the seeds'
        self._telemetry_stride = settings.telemetry_stride
        self._unseen_rate = settings.rate_while_unseen
        self.use_scaler(scaler)

    def use_scaler(self, scaler: torch.amp.GradScaler | None) -> None:
        """From now on, take the added modules' gradients to be scaled by `scaler`."""
        self.scaler = scaler
        self._unscaler = SeedUnscaler(scaler) if scaler and scaler.is_enabled() else None

    @property
    def measures_next_batch(self) -> bool:
        """Tell whether gradient norms are to be recorded in the next batch."""
        return bool(self.optimizers.by_part) and self._updates % self._telemetry_stride == 0

    def begin_step(self, lr_factor: float) -> None:
        """Create optimizers for newly added modules, and set the coming step's learning rates."""
        self._keep_optimizers()
        self.set_rates(lr_factor)

    def set_rates(self, lr_factor: float) -> None:
        """Set the added modules' learning rates to their initial values times `lr_factor`."""
        self._lr_factor = lr_factor
        self.limit_rates(lr_factor)

    def limit_rates(self, lr_factor: float) -> None:
        """Set added modules' learning rate multiplier to `lr_factor`, capped by the schedule's."""
        factor = min(lr_factor, self._lr_factor)
        for part, optimizer in self.optimizers.by_part.items():
            seed = self.model.seeds.get(part.rpartition(".")[0])
            is_unseen = seed is not None and seed.stage is SeedStage.TRAINING
            scale_rate(optimizer, factor * self._unseen_rate if is_unseen else factor)

    def unscale(self) -> None:
        """Remove float16's loss scale, if there is one, from the added modules' gradients."""
        if self._unscaler:
            self._unscaler.unscale(self.model.seeds.values())

    def report_overflow(self) -> None:
        """Tell the gradient scaler, if any, whether an added module's gradient overflowed."""
        if self._unscaler:
            self._unscaler.report_overflow()

    def clear_gradients(self) -> None:
        """Set the gradients of all added modules to None."""
        for optimizer in self.optimizers.by_part.values():
            clear_gradients(optimizer)

    def after_backward(self, loss: Tensor) -> None:
        """Step the added modules' optimizers after a backward pass, and record the loss."""
        self.update()
        self.report_overflow()
        self.losses.append(loss.detach())

    def update(self) -> None:
        """Step the added modules' optimizers, and record gradient norms when they are due.

        The host's gradients must already be unscaled, since their norm is recorded.
        """
        self.unscale()
        if self.measures_next_batch:
            seeds = (self.model.seeds.get(slot) for slot in self.model.lifecycle.slots)
            parts = [self.model.host_parameters(), *(s.parameters() if s else () for s in seeds)]
            self._norms.append(torch.stack([self._norm(p.grad for p in part) for part in parts]))
        ready = self.optimizers.with_gradients()
        for part, optimizer in self.optimizers.by_part.items():
            if optimizer in ready:
                optimizer.step()
                clear_gradients(optimizer)
                self._reached.add(part)
        self._updates += 1

    def record_apart(self, train_batch: Callable[[], None]) -> BatchRecord:
        """Call `train_batch`, and return its loss and gradient norms without accumulating them."""
        so_far = self.losses, self._norms, self._updates, self._reached
        self.forget_batches()
        train_batch()
        record = BatchRecord(self.losses[0], self._norms, self._reached)
        self.losses, self._norms, self._updates, self._reached = so_far
        return record

    def add_record(self, record: BatchRecord) -> None:
        """Add one batch's loss and, when due, its gradient norms to the running statistics."""
        self.losses.append(record.loss.clone())
        if self.measures_next_batch:
            self._norms += [each.clone() for each in record.norms]
        self._reached |= record.reached
        self._updates += 1

    def end_step(self) -> tuple[float, dict[str, Gradients]]:
        """Return the step's mean loss and added modules' gradient norms, and reset the totals."""
        norms = torch.stack(self._norms).cpu() if self._norms else torch.empty(0, 1)
        norms = norms[norms.isfinite().all(1)]  # float16 overflows until its scale has settled
        gradients, seeds = {}, self.model.seeds
        if len(norms) and seeds:
            host_norm, *seed_norms = norms.mean(0).tolist()
            by_slot = dict(zip(self.model.lifecycle.slots, seed_norms, strict=True))
            weights = [self._norm(p.detach() for p in seed.parameters()) for seed in seeds.values()]
            for slot, weight_norm in zip(seeds, torch.stack(weights).cpu().tolist(), strict=True):
                norm = by_slot[slot]
                gradients[slot] = Gradients(norm, norm / max(host_norm, 1e-12), weight_norm)
        loss = torch.stack(self.losses).mean().cpu().item()
        self._warn_of_unreached_seeds()
        self.forget_batches()
        return loss, gradients

    def forget_batches(self) -> None:
        """Discard the batch losses and gradient norms collected since the last validation."""
        self.losses, self._norms, self._updates, self._reached = [], [], 0, set()

    def state_dict(self) -> dict[str, Any]:
        """Return a checkpoint of added modules' optimizers, recent losses and gradient norms."""
        return {
            "optimizers": self.optimizers.state_dict(),
            "lr_factor": self._lr_factor,
            "losses": self.losses,
            "norms": self._norms,
            "updates": self._updates,
            "reached": sorted(self._reached),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the added modules' optimizers and running statistics from a checkpoint."""
        self.optimizers.keep({})
        self._keep_optimizers()
        self.optimizers.load_state_dict(state["optimizers"])
        self.losses = [each.to(self._device) for each in state["losses"]]
        self._norms = [each.to(self._device) for each in state["norms"]]
        self._lr_factor, self._updates = state["lr_factor"], state["updates"]
        self._reached = set(state["reached"])

    def _warn_of_unreached_seeds(self) -> None:
        unreached = self.optimizers.by_part.keys() - self._reached if self._updates else set()
        for slot, seed in self.model.seeds.items():
            if f"{slot}.body" in unreached and (seed.alpha or seed.stage is SeedStage.TRAINING):
                warnings.warn(
                    f"No gradient reaches the seed on {seed.site.submodule}, so it learns nothing. "
                    "Freeze with requires_grad_(False), and not with no_grad or detach; "
                    "checkpoint with use_reentrant=False; or name other slots.",
                    stacklevel=1,
                )

    @property
    def _device(self) -> torch.device:
        return next(self.model.host.parameters()).device

    def _keep_optimizers(self) -> None:
        self.optimizers.keep(
            {
                f"{slot}.{name}": dict(part.named_parameters())
                for slot, seed in self.model.seeds.items()
                for name, part in seed.named_children()
            }
        )

    def _norm(self, tensors: Iterable[Tensor | None]) -> Tensor:
        present = [each for each in tensors if each is not None and not each.is_sparse]
        return nn.utils.get_total_norm(present) if present else torch.zeros((), device=self._device)
