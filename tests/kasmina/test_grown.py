"""A grown model has the user's own keys, wherever PyTorch or a library looks for them."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import esper
from tests.api.own_loop import IMAGES, Loop, stack, three_seeds


class Scaled(nn.Module):
    """It has a weight, a buffer and a mode of its own, beside those of its layers."""

    def __init__(self):
        super().__init__()
        self.body, self.scale = stack(), nn.Parameter(torch.rand(10))
        self.register_buffer("shift", torch.rand(10))

    def forward(self, x):
        return self.body(x) * self.scale + (0 if self.training else self.shift)


class Hosting(nn.Module):
    """Its own keys begin with `host.`, as all of a grown model's once did."""

    def __init__(self):
        super().__init__()
        self.host = stack()

    def forward(self, x):
        return self.host(x)


any_model = pytest.mark.parametrize("build", [stack, Scaled, Hosting])
usual_models = pytest.mark.parametrize("build", [stack, Scaled])


@pytest.fixture
def result(build, tmp_path):
    return Loop(build(), three_seeds(tmp_path)).run(5).controller.result()


@pytest.fixture
def grown(result):
    assert len(result.model.grafts) == 2
    return result.model


def blank(model):
    model = copy.deepcopy(model)
    for each in model.parameters():
        nn.init.zeros_(each)
    return model


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@any_model
def test_the_ungrown_model_loads_all_but_the_seeds(grown, build):
    state, fresh = grown.state_dict(), build()
    missing, unexpected = fresh.load_state_dict(state, strict=False)
    assert not missing and unexpected and all("esper_seeds" in key for key in unexpected)
    assert all(torch.equal(state[key], value) for key, value in fresh.state_dict().items())


@any_model
def test_every_name_agrees_with_the_state_dict(grown):
    for model in (grown, nn.ModuleDict({"inner": grown})):
        state = model.state_dict(keep_vars=True)
        named = dict(model.named_parameters()) | dict(model.named_buffers())
        assert named.keys() == {key for key in state if not key.endswith("_extra_state")}
        assert all(state[name] is tensor for name, tensor in named.items())
    assert all(grown.get_parameter(name) is each for name, each in grown.named_parameters())
    assert list(grown.state_dict()) == list(grown.host.state_dict())


@any_model
@pytest.mark.parametrize("prefix", ["", "host."], ids=["new", "old"])
def test_new_and_old_keys_load(grown, build, prefix):
    state, expected = prefixed(prefix, grown.state_dict()), grown(IMAGES)
    (again := blank(grown)).load_state_dict(state)
    assert torch.equal(again(IMAGES), expected)
    for wrapper in ("", "module.", "_orig_mod."):
        esper.load_state_dict(fresh := build().eval(), prefixed(wrapper, state))
        assert torch.equal(fresh(IMAGES), expected)

    (outer := nn.Sequential(blank(grown))).load_state_dict(prefixed("0.", state))
    assert torch.equal(outer(IMAGES), expected)


@usual_models
@pytest.mark.parametrize("prefix", ["0.", "0.host."], ids=["new", "old"])
def test_its_seeds_are_rebuilt_inside_another_model(grown, build, prefix):
    outer = nn.Sequential(esper.GrownModel(build())).eval()
    esper.load_state_dict(outer, prefixed(prefix, grown.state_dict()))
    assert torch.equal(outer(IMAGES), grown(IMAGES))


@any_model
def test_a_key_that_is_missing_or_left_over_is_named(grown):
    state = grown.state_dict() | {"spare": torch.zeros(1)}
    del state[lost := next(iter(state))]
    assert tuple(grown.load_state_dict(state, strict=False)) == ([lost], ["spare"])


@any_model
def test_a_saved_model_has_the_users_keys(result, build, tmp_path):
    saved = torch.load(path := result.save(tmp_path / "grown.pt"), weights_only=True)
    assert saved["format"] == 3 and saved["weights"].keys() >= build().state_dict().keys()
    assert torch.equal(esper.restore(path, build()).eval()(IMAGES), result.model(IMAGES))


@any_model
def test_safetensors_and_averages_take_it(grown, tmp_path):
    safetensors.torch.save_model(grown, path := tmp_path / "grown.safetensors")
    safetensors.torch.load_model(again := blank(grown), path)
    assert torch.equal(again(IMAGES), grown(IMAGES))

    (average := AveragedModel(blank(grown))).update_parameters(grown)
    assert torch.equal(average(IMAGES), grown(IMAGES))
    average.update_parameters(blank(grown))
    halves = dict(average.module.named_parameters())
    assert all(torch.allclose(2 * halves[name], each) for name, each in grown.named_parameters())


@usual_models
def test_torch_func_swaps_its_weights(grown):
    weights, empty = dict(grown.named_parameters()), blank(grown)

    def total(weights):
        return torch.func.functional_call(empty, weights, IMAGES).sum()

    gradients = torch.func.grad(total)(weights)
    grown(IMAGES).sum().backward()
    assert all(torch.allclose(gradients[name], w.grad, atol=1e-4) for name, w in weights.items())
    assert not any(each.any() for each in empty.parameters())


@usual_models
def test_a_model_around_it_reaches_the_host(grown):
    outer, visited = nn.Sequential(grown, nn.Identity()), set()
    outer.train().double().apply(visited.add)
    assert grown.host.training and grown.host in visited and visited == set(outer.modules())
    assert outer(IMAGES.double()).dtype is torch.float64
    assert not outer.eval()[0].host.training


@usual_models
def test_a_model_around_it_grows_and_is_restored(grown, tmp_path):
    outer = nn.Sequential(grown, nn.Linear(10, 10))
    before = copy.deepcopy(outer)
    result = Loop(outer, three_seeds(tmp_path)).run(5).controller.result()
    restored = esper.restore(result.save(tmp_path / "outer.pt"), before).eval()
    assert len(restored.grafts) == 4 and torch.equal(restored(IMAGES), result.model(IMAGES))


@pytest.mark.parametrize("build", [Scaled])
def test_its_attributes_are_the_hosts(grown):
    assert grown.body is grown.host.body and grown.scale is grown.host.scale
    grown.scale = nn.Parameter(torch.zeros(10))
    assert torch.equal(grown(IMAGES), grown.shift.expand(len(IMAGES), 10))
    grown.host = other = Scaled()
    assert grown.state_dict().keys() == other.state_dict().keys()
    with pytest.raises(AttributeError, match="absent"):
        _ = grown.absent


@usual_models
def test_it_is_compiled_and_exported(grown):
    expected = grown(IMAGES)
    assert torch.allclose(torch.compile(grown, backend="eager")(IMAGES), expected, atol=1e-5)
    program = torch.export.export(grown, (IMAGES,), strict=False)
    assert torch.allclose(program.module()(IMAGES), expected, atol=1e-5)


@any_model
def test_a_pickle_in_which_the_host_was_a_child_opens(grown):
    old = vars(nn.ModuleDict({"host": pickle.loads(pickle.dumps(grown.host))}).eval())
    (opened := object.__new__(esper.GrownModel)).__setstate__(old)
    assert torch.equal(opened(IMAGES), grown(IMAGES))
    assert list(opened.state_dict()) == list(grown.state_dict())
