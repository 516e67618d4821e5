"""Whatever PyTorch does to a model reaches its seeds."""

import copy
import io
import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

import esper
from esper import ConfigError
from esper.kasmina.saving.grown import as_grown
from esper.kasmina.seeds.seed import Seed
from tests.api.own_loop import IMAGES, LABELS, Loop, stack, three_seeds
from tests.support import UsersNet, germinate, new_episode, same_state, tiny_scenario, write_recipe


class RunsItsChildren(nn.Module):
    def __init__(self):
        super().__init__()
        for number, layer in enumerate(stack()):
            self.add_module(f"layer{number}", layer)

    def forward(self, x):
        for layer in self.children():
            x = layer(x)
        return x


@pytest.fixture(params=[stack, UsersNet, RunsItsChildren])
def build(request):
    return request.param


@pytest.fixture(params=["attached", "result.model", "result.model.host"])
def grown(request, build, tmp_path):
    loop = Loop(build(), three_seeds(tmp_path)).run(5)
    result = loop.controller.result()
    models = {"attached": loop.model, "result.model": result.model}
    return models.get(request.param, result.model.host).eval()


def seeds_in(model):
    return [module for module in model.modules() if isinstance(module, Seed)]


def through_torch(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_safetensors(state):
    return safetensors.torch.load(safetensors.torch.save(state))


def test_a_state_dict_rebuilds_the_seeds_on_an_ungrown_model(grown, build):
    for stored in (through_torch, through_safetensors):
        state, model = stored(grown.state_dict()), build().eval()
        with pytest.raises(RuntimeError, match="Unexpected key"):
            build().load_state_dict(state)
        random = torch.get_rng_state()
        esper.load_state_dict(model, state)
        assert torch.equal(model(IMAGES), grown(IMAGES))
        assert torch.equal(torch.get_rng_state(), random)
        assert same_state(model, getattr(grown, "host", grown))


def test_seeds_follow_their_model(grown):
    seeds, outputs = seeds_in(grown), grown(IMAGES)
    weights = [each for seed in seeds if seed.alpha for each in seed.parameters()]
    assert len(seeds) >= 2 and set(weights) <= set(grown.parameters())
    for clone in (copy.deepcopy(grown), pickle.loads(pickle.dumps(grown))):
        assert torch.equal(clone(IMAGES), outputs)
        seeds_in(clone)[-1].body[0].weight.data.zero_()
        assert not torch.equal(clone(IMAGES), outputs) and torch.equal(grown(IMAGES), outputs)

    outputs.sum().backward()
    assert all(each.grad is not None for each in weights)
    grown.zero_grad()
    assert all(each.grad is None for each in weights)
    for mode in (True, False):
        grown.train(mode)
        assert {part.training for seed in seeds for part in seed.modules()} == {mode}
    assert torch.allclose(grown.double()(IMAGES.double()).float(), outputs, atol=1e-4)
    assert grown.to("meta")(IMAGES.double().to("meta")).is_meta


def test_the_hosts_keys_parameters_length_and_indexing_stay(tmp_path):
    model = stack()
    layers, inner = list(model), list(model[1])
    keys, parameters = list(model.state_dict()), list(model.parameters())
    Loop(model, three_seeds(tmp_path)).run(5)
    assert type(model) is nn.Sequential and list(model) == layers and list(model[1]) == inner
    assert (len(model), model[-1], list(model[:-1])) == (5, layers[-1], layers[:-1])
    assert [key for key in model.state_dict() if "esper" not in key] == keys
    assert set(parameters) < set(model.parameters()) and len(seeds_in(model)) == 3
    assert list(model[-1].parameters()) == parameters[-2:]


def test_a_backbone_that_is_cut_from_a_grown_model_owns_its_seeds(build, tmp_path):
    grown = Loop(build(), three_seeds(tmp_path)).run(5).controller.result().model.host
    backbone, blank = (nn.ModuleList(list(each.children())[:-1]) for each in (grown, build()))
    esper.load_state_dict(blank, backbone.state_dict())
    assert len(backbone) == len(blank) and len(seeds_in(blank)) == len(seeds_in(grown)) == 2
    assert all(map(torch.equal, blank.parameters(), backbone.parameters()))


@pytest.mark.parametrize("wrap", [nn.DataParallel, partial(torch.compile, backend="eager")])
def test_a_model_inside_a_wrapper_owns_its_seeds(wrap, tmp_path):
    inner, blank = stack(), stack()
    loop = Loop(wrap(inner), write_recipe(tmp_path / "r.yaml", germinate("late")), start=False)
    with torch.compiler.set_stance("force_eager"):
        loop.validate()
        result = loop.run(6).controller.result()
        esper.load_state_dict(blank, inner.state_dict())
        with torch.no_grad():
            assert torch.equal(blank.eval()(IMAGES), inner.eval()(IMAGES))
            assert torch.equal(result.model(IMAGES), inner(IMAGES)) and len(seeds_in(blank)) == 1
    loop.controller.detach()
    assert not seeds_in(inner)


def test_a_seed_learns_on_a_frozen_body_in_evaluation_mode(tmp_path):
    model = stack()
    model[:3].requires_grad_(False)
    model[2].register_forward_pre_hook(lambda block, _: block.eval() and None)
    Loop(model, write_recipe(tmp_path / "r.yaml", germinate("late"))).run(2)
    assert seeds_in(model)[0].body[1].num_batches_tracked == 4


def test_a_tied_weight_that_was_saved_once_is_not_missing():
    def tied():
        model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
        model[1].weight = model[0].weight
        return model

    esper.load_state_dict(model := tied(), {"0.weight": torch.eye(2)})
    assert torch.equal(model[1].weight, torch.eye(2))


def test_a_grown_built_in_cnn_passes_safetensors():
    episode = new_episode(tiny_scenario(), {0: germinate()})
    while not episode.done:
        episode.step()
    episode.model.stop_growing()
    assert any(
        "esper" in key for key in through_safetensors(as_grown(episode.model.host).state_dict())
    )


@pytest.mark.parametrize(
    "edit",
    [
        lambda block: block.__setitem__(2, nn.GELU()),
        lambda block: block.__setitem__(2, nn.Sequential(block[2], nn.Tanh())),
        lambda block: block.pop(2),
        lambda block: block.pop(1),
    ],
)
@pytest.mark.parametrize("first", ["parameters", "double", "train", "load", "state_dict"])
def test_a_layer_that_kept_seeds_can_be_replaced(tmp_path, edit, first):
    grown = Loop(stack(), three_seeds(tmp_path)).run(5).controller.result().model.host
    model, other = (pickle.loads(pickle.dumps(grown)) for _ in range(2))
    seed, blank = seeds_in(model)[-1], stack()
    for each in (model, other, blank):
        edit(each[2])
    if first == "parameters":
        assert set(seed.parameters()) <= set(model.parameters())
    elif first == "double":
        assert model.double() and next(seed.parameters()).dtype is torch.float64
    elif first == "train":
        assert model.train() and seed.training
    elif first == "load":
        model.load_state_dict(other.state_dict())
    esper.load_state_dict(blank, model.float().state_dict())
    assert torch.equal(blank.eval()(IMAGES), model.eval()(IMAGES)) and len(seeds_in(blank)) == 2


def test_a_new_head_loses_no_seed(build, tmp_path):
    model, blank = (
        Loop(build(), three_seeds(tmp_path)).run(5).controller.result().model.host,
        build(),
    )
    for each in (model, blank):
        name, head = [(n, m) for n, m in each.named_children() if isinstance(m, nn.Linear)][-1]
        setattr(each, name, nn.Linear(head.in_features, 3))
    esper.load_state_dict(blank, model.state_dict())
    assert torch.equal(blank.eval()(IMAGES), model(IMAGES)) and len(seeds_in(blank)) == 2


def test_a_part_that_grew_and_a_whole_that_grew_around_it_both_load(tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("late"))
    whole = nn.Sequential(Loop(stack(), recipe).run(4).controller.result().model.host)
    Loop(whole, recipe, slots=["0.0"]).run(4)
    blank = nn.Sequential(stack())
    esper.load_state_dict(blank, whole.state_dict())
    assert len(seeds_in(blank)) == 2 and torch.equal(blank.eval()(IMAGES), whole.eval()(IMAGES))


def test_loading_replaces_other_seeds_and_an_ungrown_state_leaves_none(tmp_path):
    model = Loop(stack(), three_seeds(tmp_path)).run(5).controller.result().model.host
    other = Loop(stack(), write_recipe(tmp_path / "r.yaml", germinate("late", "norm"))).run(4).model
    with pytest.raises((ConfigError, RuntimeError), match=r"esper\.load_state_dict"):
        copy.deepcopy(model).load_state_dict(other.state_dict(), strict=False)
    for source in (other, stack()):
        esper.load_state_dict(model, source.state_dict())
        assert torch.equal(model(IMAGES), source.eval()(IMAGES))
    assert repr(model) == repr(stack()) and not any(m._forward_hooks for m in model.modules())


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda state: state.pop("0.0.bias"), "lacks 0.0.bias"),
        (
            lambda state: state.pop("2.2.esper_seeds_1.2.gate.score.bias"),
            "lacks 2.2.esper_seeds_1.2.gate",
        ),
        (lambda state: state.pop("2.2.esper_seeds_1.2._extra_state"), "has no 2.2.esper_seeds_1.2"),
        (lambda state: state.update({"4.bias": torch.zeros(3)}), r"\(3,\), and not \(10,\)"),
        (lambda state: state["2.2.esper_seeds_1.2._extra_state"].add_(1), "never average it"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(tmp_path, harm, message):
    state, model = Loop(stack(), three_seeds(tmp_path)).run(5).model.state_dict(), stack()
    before = copy.deepcopy(model)
    harm(state)
    with pytest.raises(ConfigError, match=message):
        esper.load_state_dict(model, state)
    assert same_state(model, before)


def test_without_strict_the_hosts_keys_may_be_missing(tmp_path):
    state, model = Loop(stack(), three_seeds(tmp_path)).run(5).model.state_dict(), stack()
    del state["4.bias"]
    esper.load_state_dict(model, state, strict=False)
    assert len(seeds_in(model)) == 3 and torch.equal(model[4].weight, state["4.weight"])
    esper.load_state_dict(model, {"4.bias": torch.ones(10)}, strict=False)
    assert len(seeds_in(model)) == 3 and model[4].bias.sum() == 10


def test_a_model_that_grew_nothing_keeps_no_trace():
    batches, options = [(IMAGES, LABELS)], {"episode_length": 1, "batches_per_step": 1}
    host = esper.grow(stack(), batches, batches, policy="never", quiet=True, **options).model.host
    assert b"esper" not in pickle.dumps(host)


def test_a_model_that_was_compiled_before_anything_grew_runs_its_seeds(tmp_path):
    loop = Loop(stack(), three_seeds(tmp_path), start=False)
    compiled = torch.compile(loop.model.eval(), backend="eager")
    compiled(IMAGES)
    loop.validate()
    loop.run(4).model.eval()
    assert torch.equal(compiled(IMAGES), loop.model(IMAGES))
