"""Restores a model that has diverged to its last healthy step."""

import math

import torch
from torch import Tensor, nn

from esper.errors import ConfigError
from esper.kasmina.snapshots import snapshot
from esper.leyline.traces import EpisodeTrace
from esper.tolaria.trainer import HostTrainer

DIVERGED_LOSS_RATIO = 20
LEAST_INITIAL_LOSS = 0.5  # nats; a host that is already trained may start near 0


class Rollback:
    """Undoes a training step that diverged, from a copy of the last healthy weights and state."""

    def __init__(self, trainer: HostTrainer, initial_loss: float) -> None:
        self._trainer = trainer
        least = LEAST_INITIAL_LOSS * trainer.objective.unit
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._limit = DIVERGED_LOSS_RATIO * max(abs(initial_loss), least)
        self.keep()

    def if_diverged(self, *losses: float) -> bool:
        """Restore the last good weights if a loss is huge or not finite; return True if so.

        The host and its fossilized seeds are restored, and every other seed is pruned at once.
        """
        diverged = not all(math.isfinite(loss) and loss <= self._limit for loss in losses)
        if diverged:
            self._trainer.seed_trainer.model.prune_all_but_fossils()
            self._restore()
        return diverged

    def keep(self) -> None:
        """Copy the current weights and optimizer state, as the point to go back to."""
        trained = nn.ModuleList([self._trainer.host, self._trainer.loss_parts])
        trainable = (each for each in trained.parameters() if each.requires_grad)
        tensors = [*trainable, *trained.buffers(), *self._optimizer_state()]
        self._copies.clear()  # or the old and the new would be in memory together
        self._copies += zip(tensors, snapshot(tensors), strict=True)
        self._scale = self._trainer.scaler.state_dict()

    @torch.no_grad()
    def _restore(self) -> None:
        for tensor in self._optimizer_state():  # some of it may not have existed yet
            tensor.zero_()
        for tensor, copy in self._copies:
            tensor.copy_(copy)
        self._trainer.scaler.load_state_dict(self._scale)

    def _optimizer_state(self) -> list[Tensor]:
        trainer = self._trainer
        return trainer.optimizers.state_tensors() + trainer.seed_trainer.optimizers.state_tensors()


def check_twin(twin: EpisodeTrace, lr: float, is_drawn: bool) -> None:
    """Raise an error if the baseline trained without growth diverged, as `task.lr` is too high.

    A randomly drawn host is exempt, since it has its own learning rate, which a user cannot lower.
    """
    if not is_drawn and any(step.rolled_back for step in twin.steps):
        raise ConfigError(f"The host diverges even without seeds. Lower task.lr, which is {lr:g}.")
