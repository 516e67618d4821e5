"""Takes a host that has diverged back to its last healthy step."""

import math

import torch
from torch import Tensor

from esper.leyline.stages import SeedStage
from esper.tolaria.trainer import HostTrainer

DIVERGED_LOSS_RATIO = 20
LEAST_INITIAL_LOSS = 0.5  # a host that is already trained may start near 0


def is_healthy(losses: list[float], initial_loss: float) -> bool:
    limit = DIVERGED_LOSS_RATIO * max(abs(initial_loss), LEAST_INITIAL_LOSS)
    return all(math.isfinite(loss) and loss <= limit for loss in losses)


class Snapshot:
    """The weights, norm statistics and optimizer state of every part, as they are now."""

    def __init__(self, trainer: HostTrainer) -> None:
        self._trainer = trainer
        self._copies = {tensor: tensor.detach().clone() for tensor in self._tensors()}

    @torch.no_grad()
    def roll_back(self) -> None:
        """Restore the host and its fossils, and prune every other seed at once."""
        for slot in self._trainer.model.slots.values():
            if slot.seed is not None and slot.stage is not SeedStage.FOSSILIZED:
                slot.prune()
        for tensor in self._optimizer_state():  # some of it may not have existed yet
            tensor.zero_()
        for tensor, copy in self._copies.items():
            tensor.copy_(copy)

    def _tensors(self) -> list[Tensor]:
        model = self._trainer.model
        trainable = (each for each in model.parameters() if each.requires_grad)
        return [*trainable, *model.buffers(), *self._optimizer_state()]

    def _optimizer_state(self) -> list[Tensor]:
        optimizers = (*self._trainer.optimizers.values(), *self._trainer.seeds.optimizers.values())
        states = (state for optimizer in optimizers for state in optimizer.state.values())
        return [each for state in states for each in state.values() if isinstance(each, Tensor)]
