"""Takes a host that has diverged back to its last healthy step."""

import torch
from torch import Tensor

from esper.leyline.stages import SeedStage
from esper.tolaria.trainer import HostTrainer

DIVERGED_LOSS_RATIO = 20


def is_healthy(losses: list[float], initial_loss: float) -> bool:
    return all(loss <= DIVERGED_LOSS_RATIO * initial_loss for loss in losses)  # NaN fails too


class Snapshot:
    """The weights, norm statistics and momentum of every part, as they are now."""

    def __init__(self, trainer: HostTrainer) -> None:
        self._trainer = trainer
        self._copies = {tensor: tensor.detach().clone() for tensor in self._tensors()}

    @torch.no_grad()
    def roll_back(self) -> None:
        """Restore the host and its fossils, and prune every other seed at once."""
        for slot in self._trainer.model.slots.values():
            if slot.seed is not None and slot.stage is not SeedStage.FOSSILIZED:
                slot.prune()
        for tensor in self._tensors():
            if tensor in self._copies:
                tensor.copy_(self._copies[tensor])
            else:  # momentum that did not exist yet
                tensor.zero_()

    def _tensors(self) -> list[Tensor]:
        model, optimizers = self._trainer.model, self._trainer.optimizers.values()
        states = (state for optimizer in optimizers for state in optimizer.state.values())
        momentum = (state["momentum_buffer"] for state in states)
        return [*model.parameters(), *model.buffers(), *momentum]
