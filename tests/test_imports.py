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
wide = nn.Sequential(nn.Linear(4, 256), nn.ReLU(), nn.Linear(256, 256), nn.Linear(256, 2))
assert esper.subnetwork(wide, batches[0][0], train_examples=1000).flops_ratio < 1
slow = {"matplotlib", "pandas", "scipy", "sklearn", "tensorboard", "timm", "torchvision"}
print("loaded:", *sys.modules.keys() & slow)
"""


@pytest.mark.slow
def test_grow_attach_and_subnetwork_load_no_slow_library():
    assert run_python("-c", PROGRAM).stdout.splitlines()[-1] == "loaded:"
