"""The trial that chooses a learning rate, and the default schedule."""

import copy
from itertools import count

import pytest
import torch
import torch.nn.functional as F
from sklearn import datasets
from torch import nn

from esper.tasks.default_optimizer import starting_optimizer
from esper.tolaria.rate_trial import choose_optimizer, default_schedule


@pytest.fixture
def digits():
    pixels, labels = datasets.load_digits(return_X_y=True)
    return torch.tensor(pixels).float() / 16, torch.tensor(labels)


def batches(inputs, targets):
    generator = torch.Generator().manual_seed(0)
    for _ in count():
        rows = torch.randint(len(inputs), (32,), generator=generator)
        yield inputs[rows], targets[rows]


def choose(model, data, budget=800, loss=F.cross_entropy):
    def loss_of(batch):
        return loss(model(batch[0]), batch[1])

    return choose_optimizer(model, loss_of, batches(*data), budget, model.train)


def mlp(outputs=10, width=32):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, outputs))


def cnn():
    block = nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *block, nn.Flatten(), nn.Linear(288, 10))


def trained(model, data, steps=300):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    for _, (inputs, targets) in zip(range(steps), batches(*data), strict=False):
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


class Times(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return x * self.factor


def rescaled(model, factor):
    """The same function, from first weights that are `factor` times as large."""
    with torch.no_grad():
        torch._foreach_mul_(list(model[0].parameters()), factor)
    return model.insert(1, Times(1 / factor))


def test_the_schedule_warms_up_holds_and_decays_to_zero():
    factors = [default_schedule(share) for share in (0, 0.025, 0.05, 0.4, 0.7, 1, 1.1)]
    assert factors == pytest.approx([0, 0.5, 1, 1, 0.5, 0, 0])


def test_uneven_norm_scales_do_not_cut_a_fresh_models_rate(digits):
    model = cnn()
    usual, _ = choose(model, digits)
    nn.init.normal_(model[2].weight, 1, 0.02)
    assert choose(model, digits)[0] == usual and usual.lr >= 0.003


@pytest.mark.parametrize("build", [mlp, cnn])
def test_a_run_that_is_taken_up_again_keeps_its_rate(build, digits):
    assert choose(trained(build(), digits), digits)[0] == choose(build(), digits)[0]


def test_a_new_adapter_on_a_frozen_model_gets_a_full_rate(digits):
    class Adapted(nn.Module):
        def __init__(self, base):
            super().__init__()
            self.base, self.down, self.up = base, nn.Linear(64, 4), nn.Linear(4, 32, bias=False)
            nn.init.zeros_(self.up.weight)

        def forward(self, x):
            return self.base(x) + self.up(self.down(x))

    model = trained(mlp(), digits).requires_grad_(False)
    model[0] = Adapted(model[0])
    assert choose(model, (1 - digits[0], digits[1]))[0].lr >= 0.003


def test_a_rate_that_wrecks_a_trained_model_is_lowered(digits):
    model = rescaled(trained(mlp(), digits), 0.003)
    assert choose(model, digits, 100)[0].lr < starting_optimizer(model, 0).lr / 8


def test_a_rate_is_raised_while_the_loss_clearly_falls_faster(digits):
    model = nn.Sequential(nn.Linear(6400, 10))  # of whose inputs few are not 0
    data = F.pad(digits[0], (0, 6336)), digits[1]
    model.append(nn.Linear(10, 10).requires_grad_(False))
    nn.init.eye_(model[-1].weight)
    assert choose(model, data)[0].lr > 2 * starting_optimizer(model, 0).lr


def test_a_new_head_on_a_large_body_gets_a_rate_of_its_own(digits):
    model = nn.Sequential(nn.Linear(64, 6000), nn.ReLU(), Times(0.05), nn.Linear(6000, 10))
    choice, _ = choose(model, digits, 150)
    assert choice.head == ("3.weight", "3.bias") and choice.new_lr > choice.lr


def test_far_targets_get_a_higher_rate_than_scaled_ones(digits):
    inputs, targets = digits[0], digits[0].mean(1, keepdim=True)
    near, far = (choose(mlp(1), (inputs, targets + by), loss=F.mse_loss)[0] for by in (0, 2000))
    assert far.lr > 2 * near.lr


def test_muon_is_used_only_where_it_adds_little_work(digits):
    assert choose(cnn(), digits)[0].muon == ("1.weight",)
    assert not choose(mlp(), digits)[0].muon


@pytest.mark.parametrize("budget", [1, 4, 10, 12, 20, 100, 800, 5000])
def test_it_charges_every_pass_and_keeps_to_a_modest_share(budget, digits):
    model, passes = rescaled(trained(mlp(), digits, 50), 1e-6), []  # no rate is low enough

    def note(_module, _inputs, output):
        passes.append(1 / 3)
        if output.requires_grad:
            output.register_hook(lambda _: passes.append(2 / 3))

    model.register_forward_hook(note)
    _, cost = choose(model, digits, budget)
    assert cost == pytest.approx(sum(passes)) and cost <= budget * (0.2 if budget < 250 else 0.08)
    assert (cost > 0) == (budget >= 10)


def test_it_repeats_and_leaves_no_trace(digits):
    def count_calls(module, _inputs):
        module.calls = module.calls + 1

    model = cnn()
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(count_calls)
    model[1].weight.grad = torch.ones_like(model[1].weight)
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert choose(model, digits) == choose(model, digits)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[1].weight.grad.eq(1).all() and model[1].bias.grad is None
    assert torch.equal(torch.get_rng_state(), stream)


def test_a_frozen_model_costs_no_trial(digits):
    assert choose(mlp().requires_grad_(False), digits)[1] == 0
