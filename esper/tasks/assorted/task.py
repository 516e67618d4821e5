"""This module defines the training task and optimizers for one randomly sampled model."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import Optimizer

from esper.seeding import seeded
from esper.tasks.assorted.models import Model
from esper.tasks.custom import Pairs, TensorTask
from esper.tasks.loaders import adamw, usual_rate
from esper.tasks.optimizers import NewOptimizer, Parameters, new_optimizer

EARLIER_BATCHES, EARLIER_BATCH_SIZE = 400, 32
FINE_TUNING = 1 / 30  # of the learning rate, for what has been trained


def head_and_body(head: frozenset[str], rate: float, parameters: Parameters) -> Optimizer:
    """Build AdamW at `rate` for the parameters named in `head`, and a lower rate for the rest."""
    new = [each for name, each in parameters.named_parameters() if name in head]
    body = [each for name, each in parameters.named_parameters() if name not in head]
    if not new:
        return new_optimizer("adamw", rate * FINE_TUNING, 0.9, body)
    optimizer = new_optimizer("adamw", rate, 0.9, new)
    optimizer.add_param_group({"params": body, "lr": rate * FINE_TUNING})
    return optimizer


@dataclass(frozen=True, kw_only=True)
class DrawnTask(TensorTask):
    """This task pairs one randomly sampled model with its data and the optimizers that train it."""

    def host_optimizer(self) -> NewOptimizer:
        """Return a function that builds the model's optimizer, a fine-tuning one if pretrained."""
        config = self.config
        if isinstance(self.new_host, TrainedBody):
            return partial(head_and_body, self.new_host.head, usual_rate(self.topology))
        return partial(new_optimizer, config.optimizer, config.lr, config.momentum)

    def seed_optimizer(self) -> NewOptimizer:
        """Return a function that builds AdamW for a seed (a module added during training)."""
        return adamw(usual_rate(self.topology))


@dataclass(frozen=True)
class TrainedBody:
    """This builds a model to fine-tune: a body pretrained on other classes, and a new head."""

    model: Model
    earlier: Pairs
    outputs: int
    is_frozen: bool

    def __call__(self) -> nn.Sequential:
        host = deepcopy(self._body).requires_grad_(not self.is_frozen)
        return host.append(self._new(self.outputs)[-1])

    @property
    def head(self) -> frozenset[str]:
        """Return the parameter names of the new output layer that is put on the pretrained body."""
        with seeded(0):
            host = self()
        return frozenset(name for name, _ in host[-1].named_parameters(str(len(host) - 1)))

    @cached_property
    @seeded(0)
    @torch.enable_grad()
    def _body(self) -> nn.Sequential:
        earlier = self.earlier
        host = self._new(int(earlier.targets.max()) + 1)
        optimizer = torch.optim.AdamW(host.parameters(), usual_rate("cnn"))
        for rows in torch.randint(len(earlier), (EARLIER_BATCHES, EARLIER_BATCH_SIZE)):
            F.cross_entropy(host(earlier.inputs[rows]), earlier.targets[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
        return nn.Sequential(*list(host)[:-1])

    def _new(self, outputs: int) -> nn.Sequential:
        return self.model.build(tuple(self.earlier.inputs.shape[1:]), outputs)
