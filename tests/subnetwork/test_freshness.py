"""Trained weights are told from new ones, so that none is ever thrown away."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import esper
from esper.kasmina.subnetwork.freshness import trained_layer
from tests.subnetwork.models import MODELS, mlp, train_a_little
from tests.support import digit_loaders

INITIALISERS = [
    nn.init.kaiming_normal_,
    nn.init.kaiming_uniform_,
    nn.init.orthogonal_,
    nn.init.trunc_normal_,
    nn.init.eye_,
    nn.init.zeros_,
]


@pytest.mark.parametrize("name", MODELS)
def test_a_new_model_is_fresh_until_it_has_trained(name):
    build, inputs = MODELS[name]
    assert [trained_layer(build()) for _ in range(3)] == [None] * 3
    (model := build())(inputs)  # a check of the shapes moves a batch norm's statistics
    assert trained_layer(model) is None
    train_a_little(model, inputs, batches=5)
    assert trained_layer(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("initialise", INITIALISERS)
def test_no_usual_initialiser_looks_trained(initialise, dtype):
    for shape in [(10, 30), (64, 64), (16, 2048), (512, 300)] * 5:
        layer = nn.Linear(*shape)
        initialise(layer.weight)
        assert trained_layer(layer.to(dtype)) is None


def test_one_stray_weight_is_no_sign_of_training():
    layer = nn.Linear(320, 1280, bias=False)
    nn.init.normal_(layer.weight, std=0.02).data[5, 5] = -2
    assert trained_layer(layer) is None


@pytest.mark.parametrize("initialise", INITIALISERS[:3])
@pytest.mark.parametrize(
    "optimizer",
    [lambda p: torch.optim.SGD(p, 0.01, 0.9), lambda p: torch.optim.Adam(p, 1e-4)],
    ids=["sgd", "adam"],
)
@pytest.mark.parametrize("has_bias", [True, False])
def test_gentle_training_of_a_model_without_norms_keeps_it_whole(
    initialise, optimizer, has_bias, capsys
):
    model, (train, val) = mlp(64, 512), digit_loaders()
    for layer in model[1::2]:
        initialise(layer.weight)
        layer.bias = layer.bias if has_bias else None
    optimizer = optimizer(model.parameters())
    for x, y in [*train, *train]:
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert trained_layer(model) or not has_bias
    val = DataLoader(val.dataset, 8)
    result = esper.grow(model, train, val, epochs=1, episode_length=1, add_modules=False)
    assert result.history[0].rung == 0 and "trained" in capsys.readouterr().out.replace(
        "Trained", ""
    )


def timm_body():
    import timm

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)


def timm_body_by_state_dict():
    import timm

    model = timm.create_model("resnet18", num_classes=10)
    body = {k: v for k, v in timm_body().state_dict().items() if not k.startswith("fc.")}
    model.load_state_dict(body, strict=False)
    return model


def minilm():
    from transformers import AutoModelForSequenceClassification as Auto

    return Auto.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")


def minilm_by_state_dict():
    trained = minilm()
    model = type(trained)(trained.config)
    model.bert.load_state_dict(trained.bert.state_dict())
    return model


def minilm_with_frozen_norms():
    model = minilm()
    for name, weight in model.named_parameters():
        weight.requires_grad_("LayerNorm" not in name)
    return model


def frozen_timm_body():
    model = timm_body().requires_grad_(False)
    model.fc.requires_grad_()
    return model


@pytest.mark.slow
@pytest.mark.parametrize(
    "build",
    [
        *(timm_body, timm_body_by_state_dict, frozen_timm_body),
        *(minilm, minilm_by_state_dict, minilm_with_frozen_norms),
    ],
)
def test_a_pretrained_body_under_a_new_head_stays_whole(build, capsys):
    try:
        model = build()
    except OSError as error:
        pytest.skip(f"The model cannot be downloaded: {error}")
    example = torch.randint(99, (2, 8)) if "minilm" in build.__name__ else torch.rand(2, 3, 32, 32)
    chosen = esper.subnetwork(model, example, train_examples=1000)
    assert chosen.flops_ratio == 1 and "Training the whole model" in capsys.readouterr().out
    assert all(map(torch.equal, chosen.model.state_dict().values(), model.state_dict().values()))
