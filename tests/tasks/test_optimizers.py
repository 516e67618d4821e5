from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.optim import SGD

from esper.tasks.optimizers import new_optimizer


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("momentum", [0.0, 0.9])
def test_our_sgd_is_pytorchs(scaled, momentum):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(5, 3)

    def trained(new):
        parameters = list(deepcopy(model).parameters())
        optimizer = deepcopy(new(parameters))
        parameters = optimizer.param_groups[0]["params"]
        scaler = torch.amp.GradScaler("cpu", enabled=scaled)
        for step in range(4):
            optimizer.param_groups[0]["lr"] = 0.1 / (step + 1)
            overflow = torch.inf if scaled and step == 2 else 1
            scaler.scale(
                sum((x.sum() * p).square().sum() for p in parameters) * overflow
            ).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            optimizer.load_state_dict(optimizer.state_dict())
        return parameters

    ours = trained(lambda parameters: new_optimizer("sgd", 0.1, momentum, parameters))
    theirs = trained(lambda parameters: SGD(parameters, 0.1, momentum, fused=True))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
