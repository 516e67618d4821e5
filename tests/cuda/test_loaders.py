"""A user's loaders and losses work on a GPU as they do on the CPU."""

from itertools import islice

import pytest
import torch
from torch import nn

import esper
from esper.tasks.loader_batches import Batches, BatchStream
from tests.sequence_models import COLLATE, grown

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SHORT = {"episode_length": 6, "batches_per_step": 8, "quiet": True}


@pytest.mark.parametrize("kind", COLLATE)
def test_lengths_and_packed_sequences_are_where_the_model_needs_them(kind):
    result = grown(kind, "cuda")
    assert result.history[-1].val_quality > 90 and result.comparison


@pytest.mark.parametrize("last", [nn.Softmax(1), nn.Sigmoid()])
def test_probabilities_train_under_autocast(last):
    torch.manual_seed(0)
    x = torch.randn(256, 4)
    y = x[:, :3].argmax(1) if isinstance(last, nn.Softmax) else (x[:, :3] > 0).float()
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 3), last).cuda()
    loader = list(zip(x.split(32), y.split(32), strict=True))
    with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
        result = esper.grow(model, loader, loader, policy="never", **SHORT)
    true_loss = nn.BCELoss() if y.dim() > 1 else lambda p, y: nn.NLLLoss()(p.log(), y)
    found = true_loss(result.model(x.cuda()), y.cuda()).item()
    assert found < true_loss(model(x.cuda()), y.cuda())
    assert min(abs(record.val_loss - found) for record in result.history) < 0.02


def test_a_loader_that_shuffles_on_the_gpu_repeats_and_leaves_its_generator_alone():
    class Shuffling:
        def __iter__(self):
            return ((rows, rows) for rows in torch.randperm(12, device="cuda").split(4))

    batches = Batches(Shuffling(), "train_loader", torch.device("cuda", 0), torch.ones_like)
    torch.cuda.init()
    before = torch.cuda.get_rng_state()
    first, second = ([y.tolist() for _, y in islice(BatchStream(batches, 0), 6)] for _ in range(2))
    assert first == second and first[:3] != first[3:]
    assert torch.equal(torch.cuda.get_rng_state(), before)
