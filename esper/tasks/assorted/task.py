"""One drawn host with its data, trained as `esper.grow` would train it."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import nn

from esper.seeding import seeded
from esper.tasks.assorted.models import Model
from esper.tasks.custom import Pairs, TensorTask
from esper.tasks.fine_tuning import head_and_body
from esper.tasks.loaders import adamw, usual_rate
from esper.tasks.optimizers import NewOptimizer, new_optimizer

EARLIER_BATCHES, EARLIER_BATCH_SIZE = 400, 32


@dataclass(frozen=True, kw_only=True)
class DrawnTask(TensorTask):
    def host_optimizer(self, initial_loss: float) -> NewOptimizer:
        config = self.config
        if isinstance(self.new_host, TrainedBody):
            return partial(head_and_body, self.new_host.head, usual_rate(self.topology))
        return partial(new_optimizer, config.optimizer, config.lr, config.momentum)

    def seed_optimizer(self) -> NewOptimizer:
        return adamw(usual_rate(self.topology))


@dataclass(frozen=True)
class TrainedBody:
    """Called, it gives a model that has learned other classes, under a new head."""

    model: Model
    earlier: Pairs
    outputs: int
    is_frozen: bool

    def __call__(self) -> nn.Sequential:
        host = deepcopy(self._body).requires_grad_(not self.is_frozen)
        return host.append(self._new(self.outputs)[-1])

    @property
    def head(self) -> frozenset[str]:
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
