"""`grow` runs a user's CNN on the kernels, and leaves to PyTorch whatever they would get wrong."""

from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import esper
from esper.kasmina.kernels import launching
from esper.kasmina.kernels.mode import FusedMode
from tests.support import digit_loaders, germinate, same_state, write_recipe


class Net(nn.Module):
    def __init__(self, between=None):
        super().__init__()
        self.first, self.norm = nn.Conv2d(1, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6)
        self.second, self.head = nn.Conv2d(6, 6, 3, padding=1), nn.Linear(6 * 16, 10)
        self.between, self.calls = between, 0

    def forward(self, x):
        self.calls += self.training
        h = F.relu(self.norm(self.first(x)))
        h = self.between(self, h) if self.between else h + self.second(h)
        return self.head(F.max_pool2d(h, 2).view(len(x), -1))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, h):
        return h.view_as(h)

    @staticmethod
    def backward(_, gradient):
        return -gradient


def doubled_through_an_alias(net, h):
    h.detach().mul_(2)
    return net.second(h.detach())


def with_a_gradient_hook(net, h):
    output = net.second(h)
    if h.flatten(1).requires_grad:
        h.register_hook(lambda gradient: 1.1 * gradient)
    return output


@pytest.fixture
def launches(monkeypatch):
    counts, kernel = Counter(), launching.kernel
    monkeypatch.setattr(launching, "kernel", lambda name: counts.update([name]) or kernel(name))
    return counts


def grown(model, **options):
    usual = {"policy": "never", "episode_length": 2, "batches_per_step": 4, "restore_best": False}
    usual["optimizer"] = lambda parameters: torch.optim.SGD(parameters, 0.05)
    return esper.grow(model, *digit_loaders(), **usual | options).model.host


def test_a_cnn_is_fused_by_default_and_learns_as_on_pytorch(launches):
    plain = grown(model := Net(), kernels="torch")
    assert not launches
    fused = grown(model)
    assert launches["layer_backward"] > 2 * 8
    assert list(map(type, fused.modules())) == list(map(type, model.modules()))
    torch.testing.assert_close(fused.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)


def test_hooks_run_and_what_they_keep_stays_as_it_was():
    model, x, kept = Net(), torch.randn(16, 1, 8, 8), []
    model.norm.register_forward_hook(lambda _module, _inputs, output: kept.append(output))
    model.second.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    expected = model(x)
    with FusedMode():
        found = model(x)
    assert torch.autograd.grad(kept[1].square().sum(), model.norm.bias)[0].any()
    nn.init.zeros_(model.norm.weight)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert type(found) is type(kept[1]) is torch.Tensor and kept[1].is_contiguous()
    torch.testing.assert_close(kept[1], kept[0], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["first.weight", "norm.bias", "norm.running_mean"])
@pytest.mark.parametrize("write", ["set", "copy", "item", "list"])
def test_a_layer_reads_its_weights_as_they_were_when_it_was_called(name, write):
    model, x = Net().eval(), torch.randn(16, 1, 8, 8)
    expected, tensor = (
        model.norm(convolved := model.first(x)),
        model.state_dict(keep_vars=True)[name],
    )
    writes = {
        "set": lambda other: setattr(tensor, "data", other),
        "copy": lambda other: tensor.data.copy_(other),
        "item": lambda other: tensor.data.__setitem__(..., other),
        "list": lambda other: torch._foreach_copy_([tensor.data], [other]),
    }
    with FusedMode():
        early, found = model.first(x), model.norm(model.first(x))
        writes[write](torch.ones_like(tensor))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(early, convolved, rtol=1e-4, atol=1e-4)


def test_a_gradient_that_is_not_in_memory_counts_as_zeros():
    model = Net()
    with FusedMode():
        torch.sgn(model.first(torch.randn(16, 1, 8, 8))).sum().backward()
    assert not model.first.weight.grad.any()


def test_a_loss_and_a_metric_can_view_a_models_wide_maps():
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.ConvTranspose2d(32, 2, 3))
    batches = [(x := torch.randn(16, 1, 8, 8), x.repeat(1, 2, 1, 1))]

    def error(output, targets):
        return F.mse_loss(output.view(-1), targets.view(-1))

    options = {"loss": error, "metric": error, "higher_is_better": False, "policy": "never"}
    result = esper.grow(model, batches, batches, epochs=4, kernels="fused", **options)
    assert result.history[-1].val_metric == pytest.approx(result.history[-1].val_loss)


def test_looking_at_features_without_gradients_cuts_no_gradient():
    def look(_module, _inputs, output):
        with torch.no_grad():
            output.relu().mean()

    model = Net()
    model.norm.register_forward_hook(look)
    with FusedMode():
        model(torch.randn(16, 1, 8, 8)).sum().backward()
    assert model.first.weight.grad.any()


@pytest.mark.parametrize(
    ("between", "reason"),
    [
        (lambda net, h: net.second(Reversed.apply(h)), "an autograd function of its own"),
        (lambda net, h: checkpoint(net.second, h, use_reentrant=False), "checkpoints its"),
        (with_a_gradient_hook, "watches the gradient"),
        (doubled_through_an_alias, "loss differs"),
    ],
)
def test_what_the_kernels_would_get_wrong_runs_on_pytorch(between, reason, capsys):
    model = Net(between)
    assert same_state(grown(model), grown(model, kernels="torch"))
    assert reason in " ".join(capsys.readouterr().out.split())
    with pytest.raises(esper.ConfigError, match=f"{reason}.* Use kernels=torch"):
        grown(model, kernels="fused")


def test_a_modules_backward_hook_still_runs():
    model, calls = Net(), []
    model.second.register_full_backward_hook(lambda *_: calls.append(1))
    grown(model, kernels="torch")
    usual = len(calls)
    grown(model)
    assert len(calls) >= 2 * usual >= 16


@pytest.mark.parametrize(
    "late", [Reversed.apply, torch.jit.CompilationUnit("def twice(h):\n    return 2 * h\n").twice]
)
def test_a_model_that_changes_its_ways_in_training_goes_on_with_pytorch(late):
    model = Net(lambda net, h: net.second(late(h) if net.calls > 5 else h))
    with pytest.warns(UserWarning, match="Going on without the fused kernels"):
        fused = grown(model)
    plain = grown(model, kernels="torch")
    torch.testing.assert_close(fused.first.weight, plain.first.weight, rtol=1e-3, atol=1e-4)


def test_noise_on_wide_maps_does_not_pass_for_a_difference():
    model = nn.Sequential(nn.Conv2d(1, 32, 3), nn.Dropout(), nn.Flatten(), nn.Linear(32 * 36, 10))
    model[0].register_forward_hook(lambda _module, _inputs, h: h + torch.randn_like(h))
    grown(model, kernels="fused")


@pytest.mark.parametrize(("batch", "is_fused"), [(8, False), (12, True), (17, False), (24, True)])
def test_a_batch_that_leaves_many_lanes_empty_runs_on_pytorch(batch, is_fused, launches):
    with FusedMode():
        Net()(torch.randn(batch, 1, 8, 8))
    assert bool(launches) == is_fused


@pytest.mark.parametrize("slot", ["first", "norm", "second"])
def test_an_unseen_seed_leaves_a_fused_model_bit_identical(slot, tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate(slot))
    model, options = Net(), {"slots": [slot], "budget": "batches", "episode_length": 1}
    twin, host = grown(model, **options), grown(model, policy=recipe, **options).state_dict()
    assert all(torch.equal(host[key], value) for key, value in twin.state_dict().items())


def test_other_models_and_precisions_need_no_kernels(launches):
    patches = nn.Sequential(nn.Conv2d(1, 4, 4, 4), nn.Flatten(), nn.Linear(16, 10))
    grown(patches)
    grown(Net(), precision="bf16-mixed")
    assert not launches
    with pytest.raises(esper.ConfigError, match="precision=32"):
        grown(Net(), precision="bf16-mixed", kernels="fused")
