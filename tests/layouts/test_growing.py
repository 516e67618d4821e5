"""Models of every layout grow, and open again."""

from collections import UserDict, namedtuple
from dataclasses import dataclass, replace
from functools import partial

import pytest
import torch
from torch import nn

import esper
from esper import ConfigError
from esper.seeding import seeded
from esper.tamiyo.policy import SHIPPED
from tests.layouts.models import (
    EAGER,
    CausalConvs,
    Encoder,
    Packed,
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
from tests.support import STORED_LSTM, same_state

ATTENDS_FIRST = replace(EAGER, heuristic=replace(EAGER.heuristic, blueprints=["attention", "mlp"]))
LENGTHS = torch.tensor([6, 6, 5, 4, 2, 2])


@seeded(0)
def models():
    return {
        "mlp": (mlp, examples(5), None),
        "lazy": (lambda: nn.Sequential(nn.LazyLinear(8), nn.LazyLinear(3)), examples(5), None),
        "conv1d": (partial(conv_net, 1), examples(1, 12), None),
        "conv3d": (partial(conv_net, 3), examples(1, 3, 3, 3), None),
        "causal": (CausalConvs, pixels(1, 9), None),
        "unet": (UNet, pixels(1, 6, 6), None),
        "recurrent": (partial(Recurrent, batch_first=False), examples(6, 5), None),
        "packed": (Packed, ((examples(6, 5)[0], LENGTHS), examples(1)[1]), None),
        "convnext": (convnext, examples(3, 8, 8), "features.*.0.block.4"),
        "encoder": (Encoder, tokens(), ["embed", "blocks.*"]),
        "mixed": (partial(conv_net, 2), examples(1, 4, 4), ["0", "1", "2", "4"]),
    }


MODELS = models()


@pytest.mark.parametrize("policy", [EAGER, "random"], ids=["heuristic", "random"])
@pytest.mark.parametrize("name", MODELS)
def test_it_grows_and_is_restored(name, policy, tmp_path):
    build, batch, slots = MODELS[name]
    inputs = batch[0] if isinstance(batch[0], tuple) else batch[:1]
    result = grow(build(), batch, policy, slots=slots, episode_length=9)
    assert any(step.seeds for step in result.history)
    assert not any(step.rolled_back for step in result.history)
    assert result.model.grafts or policy == "random"  # which may prune all that it grew
    assert result.history[-1].val_loss < result.history[0].val_loss
    awake(result.model.grafts)
    restored = esper.restore(result.save(tmp_path / "grown.pt"), build()).eval()
    assert torch.equal(restored(*inputs), result.model(*inputs))


def test_each_slot_of_a_mixed_model_has_its_own_blueprints(tmp_path):
    model, batch, options = conv_net(2), examples(1, 4, 4), {"slots": ["2", "4"]}
    result = grow_by_recipe(model, batch, tmp_path, "bottleneck", ["mid", "late"], **options)
    assert [type(seed.body[0]) for seed in result.model.grafts] == [nn.Conv2d, nn.Linear]
    with pytest.raises(
        ConfigError, match="step 0: conv_light is for another layout than slot late"
    ):
        grow_by_recipe(model, batch, tmp_path, "conv_light", **options)


def test_a_stored_policy_is_refused_a_layout_that_it_never_saw():
    with pytest.raises(ConfigError, match="grows a cnn, and this is a mlp"):
        grow(mlp(), examples(5), STORED_LSTM)
    assert "should bring" in grow(mlp(), examples(5), SHIPPED["pretrained"]).history[0].reason


@pytest.mark.parametrize(
    ("policy", "max_params"), [("random", None), ("random", 9000), (ATTENDS_FIRST, None)]
)
def test_a_policy_keeps_to_what_a_slot_can_take(policy, max_params):
    """Neither slot is shown the padding, so attention there would read it."""
    slots, grown = ["embed", "blocks.1.norm2"], set()
    for seed in range(4):
        options = {"seed": seed, "max_params": max_params, "batches_per_step": 1}
        result = grow(Encoder(), tokens(), policy, slots=slots, **options)
        grown |= {each["blueprint"] for step in result.history for each in step.seeds.values()}
    assert grown and "attention" not in grown


def test_max_params_counts_the_blueprint_of_each_slots_own_layout(tmp_path):
    batch, slots = examples(1, 4), {"0": "1d", "1": "tokens"}
    model = nn.Sequential(nn.Conv1d(1, 4, 1), nn.Linear(4, 16), nn.Flatten(), nn.Linear(64, 3))
    with pytest.raises(ConfigError, match="exceed max_params"):
        grow_by_recipe(model, batch, tmp_path, "attention", slots=slots, max_params=1200)
    result = grow_by_recipe(model, batch, tmp_path, "attention", slots=slots)
    assert result.history[-1].params > 1200


def by_closure(model):
    inner = model[1].forward
    model[1].forward = lambda h: h + inner(h)


def by_default_argument(model):
    model[1].forward = lambda h, layers=list(model[1]): h + layers[1](layers[0](h))


def by_partial(model):
    model[1].forward = partial(lambda scale, h: scale * model[1][0](h), 2)


def by_global(model):
    exec("model[1].forward = lambda h: h + model[1][0](h)", {"model": model})


def by_hook(model):
    model[2].register_forward_hook(lambda _module, _inputs, h: model[1][0](h))


@pytest.mark.parametrize("patch", [by_closure, by_default_argument, by_partial, by_global, by_hook])
def test_a_patched_model_is_copied_with_its_patch(patch):
    model, (x, _) = conv_net(2), (batch := examples(1, 4, 4))
    patch(model)
    before = model(x)
    result = grow(model, batch, slots=["0"], episode_length=2)
    assert torch.equal(model(x), before) and all(each.grad is None for each in model.parameters())
    assert not same_state(result.model.host[1], model[1])
    expected = result.model(x)
    awake(model)
    assert torch.equal(result.model(x), expected)


@dataclass(frozen=True)
class Record:
    left: torch.Tensor


class Encoding(UserDict):
    @property
    def left(self):
        return self["left"]


class Taking(nn.Sequential):
    def forward(self, given):
        self.kind = type(given)
        return super().forward(given[0] if type(given) is list else given.left)


@pytest.mark.parametrize(
    "pack", [namedtuple("Views", "left"), Record, lambda x: Encoding(left=x), lambda x: [x]]
)
def test_a_container_reaches_the_model_as_it_was(pack):
    x, labels = examples(5)
    result = grow(Taking(*mlp()), ((pack(x),), labels), episode_length=1)
    assert result.model.host.kind is type(pack(x))


def test_a_named_tuple_is_one_argument_if_the_model_takes_only_one():
    (x, labels), views = examples(5), namedtuple("Views", "left right")
    assert grow(Taking(*mlp()), (views(x, x), labels), episode_length=1).model.host.kind is views


class TwoPrecisions(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.body, self.head = mlp()[:4].to(dtype).requires_grad_(False), mlp()[4:]

    def forward(self, x):
        return self.head(self.body(x.to(self.body[0].weight.dtype)).float())


@pytest.mark.parametrize(
    ("dtype", "seeds"), [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)]
)
def test_a_seed_takes_its_slots_precision_unless_that_is_float16(dtype, seeds, tmp_path):
    (x, _), slots = (batch := examples(5)), {"slots": ["body.3", "head.5"]}
    result = grow_by_recipe(TwoPrecisions(dtype), batch, tmp_path, "mlp", ["mid", "late"], **slots)
    precisions = [next(seed.parameters()).dtype for seed in result.model.grafts]
    assert precisions == [seeds, torch.float32]
    assert result.history[-1].val_loss < result.history[0].val_loss
    restored = esper.restore(result.save(tmp_path / "grown.pt"), TwoPrecisions(dtype))
    assert torch.equal(restored(x), result.model(x))


def test_a_model_that_was_halved_opens_as_it_was_saved(tmp_path):
    x, _ = batch = examples(5)
    result = grow_by_recipe(mlp(), batch, tmp_path, "mlp")
    expected = awake(result.model).half()(x.half())
    restored = esper.restore(result.save(tmp_path / "grown.pt"), mlp().half())
    assert torch.equal(restored(x.half()), expected)


def test_float16_weights_are_trained_only_by_an_optimizer_of_the_users():
    x, labels = examples(5)
    with pytest.raises(ConfigError, match=r"float16.*model\.float\(\)"):
        grow(mlp().half(), (x.half(), labels))
    result = grow(mlp().half(), (x.half(), labels), optimizer=partial(torch.optim.SGD, lr=0.1))
    assert result.history[-1].val_loss < result.history[0].val_loss
