"""A model's blocks and channels are found and proved, and can sleep and wake without a trace."""

from itertools import pairwise

import pytest
import torch
import torch_pruning
from torch import nn

from esper.kasmina.analysis.flops import count_flops
from esper.kasmina.subnetwork.compacting import compacted, set_layers_in_config
from esper.kasmina.subnetwork.ladder import NoLadderError, find_ladder
from esper.kasmina.subnetwork.parts import WHOLE, Size
from esper.kasmina.subnetwork.resizing import ResizableModel
from tests.subnetwork.models import (
    IMAGES,
    MODELS,
    ROWS,
    TOKENS,
    Experts,
    Listing,
    Masking,
    WithTeacher,
    answer,
    ladder_of,
    language_model,
    mlp,
    resnet,
    train_a_little,
)


def smallest(name):
    resizable = ResizableModel(MODELS[name][0]())
    resizable.start_at(ladder_of(name)[-1].size)
    return resizable


def close(first, second):
    return torch.allclose(first, second, atol=1e-4 * float(second.abs().max()))


@pytest.mark.parametrize("name", MODELS)
def test_each_rung_costs_what_it_says_and_waking_changes_no_output(name):
    (build, inputs), ladder, resizable = MODELS[name], ladder_of(name), smallest(name)
    model, whole = resizable.model, count_flops(build().eval(), inputs[:2], 2).training
    resizable.keep_state_whole()
    for rung, above in pairwise(reversed(ladder)):
        train_a_little(model, inputs)
        assert 0.3 < rung.cost / above.cost <= 0.75
        assert count_flops(model.eval(), inputs[:2], 2).training == pytest.approx(rung.cost * whole)
        assert sum(each.numel() for each in model.parameters()) == rung.params
        before, plain = answer(model, inputs), build()
        plain.load_state_dict(model.state_dict(), strict=True)
        assert close(answer(plain, inputs), before)
        resizable.wake(above.size)
        assert close(answer(model, inputs), before)
    assert repr(model) == repr(build())


@pytest.mark.parametrize("name", ["resnet", "mobilenet", "convnext", "vit", "gpt2", "llama"])
def test_every_dormant_part_can_still_learn(name):
    resizable = smallest(name)
    train_a_little(resizable.model, MODELS[name][1])
    resizable.resize(WHOLE)
    before = {key: each.clone() for key, each in resizable.parameters.items() if each.dim() > 1}
    train_a_little(resizable.model, MODELS[name][1])
    moved = {key: (resizable.parameters[key] != old).float().mean() for key, old in before.items()}
    assert {key for key in ladder_of(name)[-1].size.slices if moved.get(key, 1) < 0.5} == set()


@pytest.mark.parametrize(
    ("name", "dormant", "has_heads"),
    [
        ("resnet", {"1.1", "2.1"}, False),
        ("mobilenet", {"features.3", "features.5"}, False),
        ("vit", {"blocks.1", "blocks.2", "blocks.3"}, True),
        ("gpt2", {"transformer.h.1", "transformer.h.2", "transformer.h.3"}, True),
        ("llama", {"model.layers.1", "model.layers.2", "model.layers.3"}, True),
        ("encoder", {"encoder.layers.1", "encoder.layers.2", "encoder.layers.3"}, False),
        ("bert", set(), True),  # its norms come after its sums
    ],
)
def test_blocks_and_heads_are_found(name, dormant, has_heads):
    size = ladder_of(name)[-1].size
    assert {block.name for block in size.dormant} == dormant
    assert any(group.are_heads for group in size.groups) == has_heads


@pytest.mark.parametrize(
    ("name", "narrowed", "kept"),
    [("tutorial", "conv1", "conv2"), ("mixing", "wide", "mixed"), ("auxiliary", "wide", "shared")],
)
def test_only_the_channels_that_fail_their_proof_keep_their_width(name, narrowed, kept):
    whole, small = MODELS[name][0](), smallest(name).model
    assert len(getattr(small, narrowed).weight) < len(getattr(whole, narrowed).weight)
    assert len(getattr(small, kept).weight) == len(getattr(whole, kept).weight)


def test_a_huge_output_does_not_hide_a_fault():
    assert "mixed.bias" not in find_ladder(Masking(), ROWS[:2])[-1].size.slices


@pytest.mark.parametrize(
    ("build", "example"),
    [
        (lambda: nn.Sequential(nn.Linear(20, 20), *(Experts() for _ in range(4))), ROWS),
        (Listing, IMAGES),
        (WithTeacher, ROWS),
    ],
    ids=["a branch that never ran", "blocks in a plain list", "an idle copy"],
)
def test_parts_that_cannot_be_proved_stay_awake(build, example):
    with pytest.raises(NoLadderError, match="too few"):
        list(find_ladder(build(), example[:2]))


def test_a_layer_with_two_names_stays_whole_beside_those_that_narrow():
    model = mlp()
    model[2].alias = model[1]
    assert set(find_ladder(model, ROWS[:2])[-1].size.slices) == {
        "3.weight",
        "3.bias",
        "5.weight",
    }


@pytest.mark.parametrize("family", ["resnet", "mbart", "t5"])
def test_from_pretrained_makes_up_no_layer_of_a_compact_model(family, tmp_path):
    import transformers as hf

    sizes = {
        "vocab_size": 50,
        "d_model": 16,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    model = {
        "resnet": lambda: hf.ResNetModel(
            hf.ResNetConfig(
                embedding_size=8, hidden_sizes=[8, 16], depths=[3, 2], layer_type="basic"
            )
        ),
        "mbart": lambda: hf.MBartModel(
            hf.MBartConfig(
                encoder_layers=3, decoder_layers=3, encoder_ffn_dim=16, decoder_ffn_dim=16, **sizes
            )
        ),
        "t5": lambda: hf.T5Model(hf.T5Config(num_layers=3, d_ff=16, d_kv=2, **sizes)),
    }[family]().eval()
    example = (
        IMAGES[:2]
        if family == "resnet"
        else dict.fromkeys(["input_ids", "decoder_input_ids"], TOKENS[:2])
    )
    size = Size(find_ladder(model, example)[1].size.dormant)
    ResizableModel(model).start_at(size)
    set_layers_in_config(model, size)
    model.save_pretrained(tmp_path)
    opened, found = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert size.dormant and not any(found.values())
    assert close(answer(opened, example), answer(model, example))


def test_a_wide_models_ladder_reaches_a_64th():
    assert find_ladder(mlp(width=512), ROWS[:2])[-1].cost <= 1 / 48


def test_narrow_weights_have_the_scale_of_their_own_fan_in():
    layer = smallest("mlp").model[3]
    expected = (3 * layer.in_features) ** -0.5  # of PyTorch's uniform initialiser
    assert layer.in_features < 32 and layer.weight.std().item() == pytest.approx(expected, rel=0.25)


def test_a_dormant_block_is_not_run():
    resizable, calls = ResizableModel(model := resnet()), []
    model[1][1].conv1.register_forward_hook(lambda *_: calls.append(1))
    resizable.start_at(ladder_of("resnet")[-1].size)
    train_a_little(model, IMAGES)
    assert not calls and resizable.parameters["1.1.conv1.weight"].grad is None


def test_frozen_weights_never_go_dormant():
    model = resnet()
    model[1].requires_grad_(False)
    frozen = {key: each.clone() for key, each in model.named_parameters() if not each.requires_grad}
    ResizableModel(model).start_at(find_ladder(model, IMAGES[:2])[-1].size)
    assert all(torch.equal(model.get_parameter(key), each) for key, each in frozen.items())
    assert isinstance(model[2][1], nn.Identity)


def test_a_graph_on_which_the_library_loops_still_gets_a_ladder():
    model = language_model("qwen2", intermediate_size=128, num_key_value_heads=1, hidden_size=16)
    assert find_ladder(model, TOKENS[:2])[-1].size.slices


def test_a_failure_of_the_library_costs_only_the_channels(monkeypatch):
    monkeypatch.setattr(torch_pruning.DependencyGraph, "build_dependency", lambda *_, **__: 1 / 0)
    size = find_ladder(resnet(), IMAGES[:2])[-1].size
    assert size.dormant and not size.slices


@pytest.mark.parametrize(
    ("build", "reason"),
    [(lambda: nn.Linear(20, 10), "too few"), (lambda: torch.jit.script(mlp()), "traced")],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_model_without_a_ladder_says_why(build, reason):
    with pytest.raises(NoLadderError, match=reason):
        list(find_ladder(build(), ROWS[:2]))


def test_the_search_leaves_the_model_and_the_random_state_alone():
    model = resnet()
    before, state = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    list(find_ladder(model, IMAGES[:2]))
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    assert torch.equal(state, torch.get_rng_state()) and model.training


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_compact_language_model_generates_as_the_whole_does(name):
    resizable = smallest(name)
    train_a_little(whole := resizable.model, TOKENS)
    resizable.resize(WHOLE)
    compact = compacted(whole.eval(), [each.size for each in ladder_of(name)])
    settings = {"max_new_tokens": 6, "do_sample": False, "use_cache": True}
    assert torch.equal(compact.generate(TOKENS, **settings), whole.generate(TOKENS, **settings))
    assert (compact.config.num_hidden_layers, whole.config.num_hidden_layers) == (1, 4)
