"""Either export answers as the model does, at whatever size the model takes."""

from collections import namedtuple

import pytest
import torch
from torch import nn

from esper import EsperError
from esper.kasmina.hosts import CNNHost
from esper.seeding import seeded
from tests.layouts.models import (
    CLASSES,
    EAGER,
    Encoder,
    Recurrent,
    UNet,
    awake,
    conv_net,
    convnext,
    examples,
    grow,
    grow_by_recipe,
    mlp,
    pixels,
    tokens,
)

Views = namedtuple("Views", "left right")


def opened(path):
    if path.suffix == ".pt2":
        return torch.export.load(path).module()
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    (name,) = (each.name for each in session.get_inputs())
    return lambda x: torch.tensor(session.run(["output"], {name: x.numpy()})[0])


def built_in_cnn():
    return CNNHost(1, CLASSES, [4, 4, 4], [3, 3, 3], [2, 2, 2])


@seeded(0)
def models():
    """Each with a batch, an input of another size, and a blueprint."""
    return {
        "mlp": (mlp, examples(5), torch.randn(1, 5), "mlp"),
        "conv1d": (lambda: conv_net(1), examples(1, 12), torch.randn(3, 1, 31), "conv_light"),
        "built-in": (built_in_cnn, examples(1, 8, 8), torch.randn(1, 1, 21, 32), "attention"),
        "unet": (UNet, pixels(1, 8, 8), torch.randn(1, 1, 13, 20), "conv_light"),
        "convnext": (convnext, examples(3, 8, 8), torch.randn(5, 3, 33, 40), "depthwise"),
        "recurrent": (Recurrent, examples(6, 5), torch.randn(3, 6, 5), "attention"),
        "encoder": (one_block, tokens(), torch.tensor([[0, 3, 4], [5, 6, 0]]), "attention"),
    }


def one_block():
    del (model := Encoder(batch_first=False)).blocks[1:]
    return model


MODELS = models()
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in MODELS if name != "mlp"]


def assert_exports(result, path, *inputs):
    assert awake(result.model.grafts)
    program = opened(result.export(path))
    for x in inputs:
        assert torch.allclose(program(x), result.model(x), atol=1e-4)


@pytest.mark.parametrize("policy", [EAGER, "random"], ids=["heuristic", "random"])
@pytest.mark.parametrize("name", ["mlp", *SLOW])
def test_whatever_grew_is_exported_and_takes_other_sizes(name, policy, tmp_path):
    build, batch, other, _ = MODELS[name]
    result = grow(build(), batch, policy, episode_length=6, batches_per_step=1, seed=1)
    assert_exports(result, tmp_path / "grown.pt2", batch[0], other)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_onnx_takes_other_sizes_too(name, tmp_path):
    build, batch, other, blueprint = MODELS[name]
    result = grow_by_recipe(build(), batch, tmp_path, blueprint)
    assert_exports(result, tmp_path / "grown.onnx", batch[0], other)


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(2 * x if x.size(2) % 2 else x)


def test_a_model_that_branches_on_a_size_keeps_that_size(tmp_path):
    x, _ = batch = examples(1, 8)
    result = grow(Branching(*conv_net(1)), batch, episode_length=1)
    program = opened(result.export(tmp_path / "grown.pt2"))
    assert torch.allclose(program(x), result.model(x), atol=1e-5)
    with pytest.raises(RuntimeError, match="equal to 8"):
        program(torch.randn(2, 1, 9))


class Stereo(nn.Sequential):
    def forward(self, views):
        return super().forward(views.left - views.right)


def test_an_export_takes_a_plain_tuple_for_a_named_one(tmp_path):
    x, labels = examples(5)
    result = grow(Stereo(*mlp()), ((Views(x, x.flip(1)),), labels), episode_length=1)
    program = opened(result.export(tmp_path / "grown.pt2"))
    assert torch.allclose(program((x, x.flip(1))), result.model(Views(x, x.flip(1))), atol=1e-5)


class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + torch.rand_like(x[:, :1])


@pytest.mark.slow
def test_onnx_that_answers_otherwise_is_not_written(tmp_path):
    result = grow(Noisy(*mlp()), examples(5), episode_length=1)
    with pytest.raises(EsperError, match="gives other outputs"):
        result.export(tmp_path / "grown.onnx")
    assert not list(tmp_path.iterdir())


class Teacher(nn.Sequential):
    def forward(self, x, labels):
        return super().forward(x + labels[:, None])


def test_a_model_that_needs_its_labels_is_told_why_it_cannot_be_exported(tmp_path):
    x, labels = examples(5)
    result = grow(Teacher(*mlp()), {"x": x, "labels": labels}, episode_length=1)
    with pytest.raises(EsperError, match="An export takes no labels"):
        result.export(tmp_path / "grown.pt2")
