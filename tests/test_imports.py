"""Growing a model loads none of the slow libraries that only other features need."""

import pytest

from tests.support import run_python

PROGRAM = """
import sys, torch, esper
from torch import nn

batches = [(torch.randn(8, 4), torch.arange(8) % 2)] * 2
model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 2))
esper.grow(model, batches, batches, episode_length=2, batches_per_step=2)
esper.attach(model, batches[0][0])
print("loaded:", *sys.modules.keys() & {"matplotlib", "pandas", "sklearn", "tensorboard"})
"""


@pytest.mark.slow
def test_grow_and_attach_load_neither_pandas_nor_tensorboard():
    assert run_python("-c", PROGRAM).stdout.splitlines()[-1] == "loaded:"
