"""The default optimizer: its updates, the weights that it takes, and the rate it starts from."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from esper import ConfigError
from esper.tasks.default_optimizer import (
    DefaultOptimizer,
    head_of,
    muon_matrices,
    starting_optimizer,
)
from esper.tasks.muon import muon_flops, orthogonalised
from esper.tasks.optimizers import Parameters

WITH_MUON = DefaultOptimizer(0.01, muon=("0.weight",))


def build(choice, model):
    return choice(Parameters(dict(model.named_parameters())))


def cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(32, 2))


def step(model, optimizer, inputs, count=1):
    for _ in range(count):
        optimizer.zero_grad()
        (model(inputs) - 1).abs().square().mean().backward()
        optimizer.step()


def assert_same(one, other, **tolerance):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), **tolerance)


def transposed():
    layer = nn.Linear(4, 3)
    layer.weight = nn.Parameter(torch.randn(4, 3).T)
    return layer


@pytest.mark.parametrize(
    ("new_model", "inputs"),
    [
        (cnn, torch.linspace(-1, 1, 96).view(2, 3, 4, 4)),
        (lambda: cnn().to(memory_format=torch.channels_last), torch.ones(2, 3, 4, 4)),
        (lambda: nn.Linear(4, 3, dtype=torch.cfloat), torch.eye(4) * (1 + 2j)),
        (lambda: nn.Linear(4, 3, dtype=torch.double), torch.eye(4).double()),
        (transposed, torch.eye(4)),
        (lambda: nn.Embedding(5, 3, sparse=True), torch.tensor([1, 1, 4])),
        (lambda: nn.EmbeddingBag(5, 3, sparse=True), torch.tensor([[1, 1, 4]])),
    ],
)
def test_without_muon_it_steps_as_plain_adamw_does_on_any_weights(new_model, inputs):
    model = new_model()
    plain = copy.deepcopy(model)
    plain.sparse = False  # which plain AdamW needs
    step(model, build(DefaultOptimizer(0.01), model), inputs, 5)
    step(plain, torch.optim.AdamW(plain.parameters(), 0.01, (0.9, 0.99)), inputs, 5)
    assert_same(model, plain)


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="needs PyTorch's Muon")
@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_steps_as_pytorchs_does(shape):
    model, inputs = nn.Sequential(nn.Linear(*shape, bias=False)), torch.randn(64, shape[0])
    plain = copy.deepcopy(model)
    settings = {"weight_decay": 0.01, "momentum": 0.9, "adjust_lr_fn": "match_rms_adamw"}
    step(model, build(WITH_MUON, model), inputs, 5)
    step(plain, torch.optim.Muon(plain.parameters(), 0.01, **settings), inputs, 5)
    assert_same(model, plain, rtol=0, atol=1e-3)  # a tenth of one step: PyTorch's is bfloat16


def test_muons_flops_are_those_that_it_runs():
    with FlopCounterMode(display=False) as counter:
        orthogonalised(torch.randn(1, 8, 27))
    assert counter.get_total_flops() == muon_flops((8, 3, 3, 3)) == muon_flops((27, 8))


def test_it_goes_on_alike_from_a_file_and_from_a_copy():
    model, inputs = cnn(), torch.randn(4, 3, 4, 4)
    step(model, optimizer := build(WITH_MUON, model), inputs, 2)
    copied, loaded = copy.deepcopy((model, optimizer)), copy.deepcopy(model)
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = build(WITH_MUON, loaded)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for pair in (model, optimizer), copied, (loaded, resumed):
        step(*pair, inputs, 2)
        assert_same(pair[0], model, rtol=0, atol=0)


def test_a_zeroed_state_is_a_fresh_start():
    model, inputs = cnn(), torch.randn(4, 3, 4, 4)
    step(model, optimizer := build(WITH_MUON, model), inputs, 2)
    for state in optimizer.state.values():
        torch._foreach_zero_(list(state.values()))
    other = copy.deepcopy(model)
    step(model, optimizer, inputs)
    step(other, build(WITH_MUON, other), inputs)
    assert_same(model, other, rtol=0, atol=0)


def test_a_gradient_scaler_changes_no_step_and_skips_an_overflow():
    model, inputs = cnn(), torch.randn(4, 3, 4, 4)
    plain, optimizer = copy.deepcopy(model), build(WITH_MUON, model)
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1, torch.inf):
        scaler.scale(factor * (model(inputs) - 1).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    step(plain, build(WITH_MUON, plain), inputs)
    assert_same(model, plain)


def test_a_head_and_a_losss_weights_get_the_rate_for_new_weights():
    named = {name: nn.Parameter(torch.ones(1)) for name in ("body", "head", "loss.scale")}
    choice = DefaultOptimizer(1e-4, 1e-3, ("head",)).times(2)
    groups = choice(Parameters(named)).param_groups
    assert [(each["lr"], len(each["params"])) for each in groups] == [(2e-4, 1), (2e-3, 2)]
    assert str(choice) == "AdamW at 0.0002, and at 0.002 for its last layer"


def test_float16_weights_are_refused():
    with pytest.raises(ConfigError, match="float16"):
        build(DefaultOptimizer(0.01), cnn().half())


def test_muon_gets_no_embedding_head_or_complex_weight():
    layers = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 4, dtype=torch.cfloat)
    model = nn.Sequential(*layers, nn.Linear(4, 9))
    assert list(muon_matrices(model)) == ["1.weight"] and head_of(model) == ("3.weight", "3.bias")
    model[3].weight = model[0].weight
    assert head_of(model) == ()


def test_a_model_the_size_of_bert_starts_at_a_rate_for_fine_tuning():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(768, 12, 3072) for _ in range(12)))
    assert 2e-5 < starting_optimizer(model, 0).lr < 1e-4


def test_a_small_transformer_gets_muon_or_else_a_rate_that_adamw_does_not_stall_at():
    model = nn.Sequential(nn.TransformerEncoderLayer(32, 2, 64), nn.Linear(32, 10))
    cost = sum(muon_flops(each.shape) for each in muon_matrices(model).values())
    assert starting_optimizer(model, batch_flops=2 * cost).muon
    assert starting_optimizer(model, batch_flops=cost) == DefaultOptimizer(1e-3)


def test_adapters_in_a_frozen_transformer_start_at_ten_times_its_rate_or_more():
    with torch.device("meta"):
        model = nn.Sequential(*(nn.TransformerEncoderLayer(384, 12, 1536) for _ in range(6)))
        whole = starting_optimizer(model, 0)
        for layer in model.requires_grad_(False):
            layer.down, layer.up = nn.Linear(384, 8), nn.Linear(8, 384)
    assert 10 * whole.lr < starting_optimizer(model, 0).lr < 0.005
