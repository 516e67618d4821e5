"""An export is tied to no device and no precision."""

import pytest
import torch
from torch import nn

import esper
from tests.api.own_loop import IMAGES, LABELS, stack, three_seeds


class Particular(nn.Module):
    """It makes tensors, keeps one outside its buffers, and casts."""

    def __init__(self):
        super().__init__()
        self.body, self.offsets = stack(), torch.linspace(0, 1, 8)

    def forward(self, x):
        places = torch.arange(8, device=x.device).to(x.dtype)
        padded = torch.zeros(x.shape, dtype=x.dtype, device=x.device)
        padded[..., :4] = x[..., :4]
        return self.body(x + padded * places + self.offsets.to(x)).to(x.dtype)


@pytest.fixture(params=[stack, Particular])
def result(request, tmp_path):
    batches, options = [(IMAGES, LABELS)], {"episode_length": 6, "batches_per_step": 1}
    recipe = three_seeds(tmp_path)
    return esper.grow(request.param(), batches, batches, policy=recipe, quiet=True, **options)


def test_an_export_follows_double_and_to(result, tmp_path):
    program = torch.export.load(result.export(tmp_path / "grown.pt2")).module()
    assert torch.allclose(program(IMAGES), result.model(IMAGES), atol=1e-5)
    precise = IMAGES.double()
    assert torch.allclose(program.double()(precise), result.model.double()(precise), atol=1e-10)
    assert program.to("meta")(precise.to("meta")).is_meta


def test_a_model_exports_after_it_was_cast(result, tmp_path):
    expected = result.model.double()(IMAGES.double())
    program = torch.export.load(result.export(tmp_path / "grown.pt2")).module()
    assert torch.allclose(program(IMAGES.double()), expected, atol=1e-10)
    assert torch.allclose(program.float()(IMAGES), expected.float(), atol=1e-4)
