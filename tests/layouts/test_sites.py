"""Where slots go, and which layout each is found to have."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import esper
from esper import ConfigError
from esper.kasmina.analysis.sites import find_sites
from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from tests.layouts.models import (
    WORDS,
    CausalConvs,
    Encoder,
    Packed,
    Recurrent,
    conv_net,
    convnext,
    mlp,
    tokens,
)

TOKENS, _ = tokens()


def found(model, example, names=None, key="layout"):
    return [getattr(site, key) for site in find_sites(model, example, names).values()]


def sequence_first_throughout():
    layers = (nn.TransformerEncoderLayer(8, 2, 8) for _ in range(3))
    return nn.Sequential(nn.Embedding(WORDS, 8), *layers, nn.Linear(8, WORDS))


@pytest.mark.parametrize(
    ("model", "example", "layouts"),
    [
        (mlp(), torch.randn(1, 5), ["features"] * 3),
        (conv_net(1), torch.randn(2, 1, 4), ["1d"] * 3),  # as long as it is wide
        (conv_net(2), torch.randn(2, 1, 4, 4), ["2d"] * 3),
        (conv_net(3), torch.randn(2, 1, 4, 4, 4), ["3d"] * 3),
        (CausalConvs(), torch.randn(2, 1, 9), ["1d_causal"] * 3),
        (Recurrent(), torch.randn(2, 8, 5), ["tokens_causal"]),
        (Recurrent(batch_first=False), torch.randn(2, 3, 5), ["sequence_first_causal"]),
        (Packed(), (torch.randn(2, 4, 5), torch.tensor([4, 2])), ["features"]),
        (Encoder(), TOKENS, ["tokens"] * 3),
        (Encoder(), TOKENS * (torch.arange(7) < 4), ["tokens"] * 3),
        (Encoder(), TOKENS * (torch.arange(7) > 2), ["tokens"] * 3),
        (Encoder(causal=True), TOKENS, ["tokens_causal"] * 3),
        (Encoder(batch_first=False), TOKENS[:3, :3], ["sequence_first"] * 3),
        (Encoder(batch_first=False, causal=True), TOKENS, ["sequence_first_causal"] * 3),
        (sequence_first_throughout(), TOKENS.T, ["sequence_first"] * 3),
        (nn.Sequential(nn.GRU(5, 8)), torch.randn(6, 4, 5), ["sequence_first_causal"]),
    ],
)
def test_a_forward_pass_tells_the_layout(model, example, layouts):
    assert found(model, example) == layouts


def test_a_shallow_encoder_has_its_late_slot_on_a_whole_block():
    del (model := Encoder()).blocks[1:]
    late = find_sites(model, TOKENS)["late"]
    assert (late.submodule, late.barred) == ("blocks.0", ())


def test_channels_are_followed_through_a_permutation_of_equal_sizes():
    layouts = found(convnext(), torch.randn(2, 3, 16, 16), "features.1.0.block.*")
    assert layouts == ["2d", *["2d_last"] * 5, "2d"]


def test_a_decoder_is_causal_although_it_reads_all_of_its_encoder():
    later = nn.Transformer.generate_square_subsequent_mask(5)
    inputs = {"src": torch.randn(2, 5, 8), "tgt": torch.randn(2, 5, 8), "tgt_mask": later}
    model = nn.Transformer(8, 2, 1, 1, 8, batch_first=True)
    assert found(model, inputs, "*.layers.*") == ["tokens", "tokens_causal"]


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = (nn.GRU(8, 8, batch_first=True) for _ in range(2))

    def forward(self, x):
        encoded, state = self.encoder(x)
        return self.decoder(x, state)[0] + encoded


def test_one_slots_test_of_causality_does_not_disturb_anothers():
    example = torch.randn(2, 5, 8)
    assert found(Translator(), example, "*") == ["tokens_causal"] * 2
    block = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
    model = nn.Sequential(block, nn.Linear(8, 8))
    layouts = found(model, example, ["0.0", "0.1", "0", "1"])
    assert layouts == ["tokens_causal", "tokens", "tokens", "tokens_causal"]


class Opaque(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x * self.scale


def test_a_layout_that_nothing_shows_is_asked_for():
    model, x = nn.Sequential(Opaque(), nn.Flatten(), Opaque()), torch.randn(2, 4, 6)
    with pytest.raises(ConfigError, match=r'nothing shows .* one of 1d, .*slots=\["0:1d"\]'):
        find_sites(model, x, ["0"])
    assert found(model, x, ["0:1d"], "width") == [4]
    assert found(model, x, {"0": "1d_last", "1": None}, "width") == [6, 24]
    for wrong in ("2d", "sequence_first", "rows"):
        with pytest.raises(ConfigError, match=f"which is not '{wrong}'. Name its layout"):
            find_sites(model, x, {"0": wrong})


def test_a_pattern_matches_one_level_and_slots_go_as_they_run():
    model = nn.Sequential(nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(12))))
    assert list(find_sites(model, torch.randn(2, 2), "0.*")) == [f"0.{n}" for n in range(12)]


@pytest.mark.parametrize("wrap", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrized_layer_counts_as_any_other(wrap):
    x = torch.randn(2, 1, 4, 4)
    assert find_sites(conv_net(2, wrap), x) == find_sites(conv_net(2), x)


class MeanOfWords(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(WORDS, 4), nn.Linear(4, 4)

    def forward(self, words):
        return (self.mix(self.embed(words)) * (words != 0)[..., None]).sum(1)


class GivesItsLoss(nn.Sequential):
    def forward(self, batch):
        return (super().forward(batch["x"]) * batch.get("loss_mask", 1)).mean()


def test_a_model_that_takes_a_whole_batch_and_gives_a_loss_is_seen_through():
    model, x = GivesItsLoss(CausalConvs()), torch.randn(2, 1, 9)
    (site,) = find_sites(model, ({"x": x},), "0.convs.0").values()
    assert (site.layout, site.barred) == ("1d_causal", ())
    assert "conv_light" in found(model, ({"x": x, "loss_mask": x},), "0.convs.0", "barred")[0]


class Streaming(nn.Sequential):
    def forward(self, x, cache=None):
        return super().forward(x)


def test_no_seed_may_reach_across_padding_or_a_cache_that_it_is_not_shown():
    assert found(MeanOfWords(), TOKENS, "mix", "barred") == [("attention",)]
    assert found(Encoder(), TOKENS, ["embed", "blocks.0"], "barred") == [("attention",), ()]
    (barred,) = found(Streaming(*conv_net(1)), torch.randn(2, 1, 6), "1", "barred")
    assert set(barred) == {"attention", "depthwise", "bottleneck", "conv_light", "conv_heavy"}
    assert found(conv_net(1), torch.randn(2, 1, 6), "1", "barred") == [()]


def test_looking_for_slots_leaves_no_trace():
    model, state = Encoder().train(), torch.get_rng_state()
    find_sites(model, TOKENS)
    assert torch.equal(torch.get_rng_state(), state)
    for module in model.modules():
        assert module.training and not (module._forward_hooks or module._forward_pre_hooks)


class ReadsTheLastState(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(WORDS, 8), nn.GRU(8, 8, batch_first=True)
        self.aside, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        nn.init.zeros_(self.head.weight)  # so that at first no answer depends on anything

    def forward(self, tokens):
        outputs, state = self.rnn(self.embed(tokens))
        self.aside(outputs)
        return self.head(state[-1])


def test_no_slot_goes_where_a_seed_could_change_nothing():
    assert found(ReadsTheLastState(), TOKENS, key="submodule") == ["embed"]
    assert found(ReadsTheLastState(), TOKENS, "*", key="submodule") == ["embed", "head"]
    for name in ("rnn", "aside"):
        with pytest.raises(ConfigError, match=f"'{name}' returns features that the model never"):
            find_sites(ReadsTheLastState(), TOKENS, name)


def pixel_cnn(hidden_rows):
    """With the kernels' last row hidden, no pixel reads the rows below it."""
    convs = [nn.Conv2d(inputs, 4, 3, padding=1) for inputs in (1, 4, 4)]
    for conv in convs:
        conv.weight.data[:, :, 3 - hidden_rows :] = 0
    return nn.Sequential(*(nn.Sequential(conv, nn.Tanh()) for conv in convs), nn.Conv2d(4, 2, 1))


def test_no_built_in_seed_shows_an_autoregressive_model_its_later_pixels():
    images, labels = torch.randn(4, 1, 8, 8), torch.randint(2, (4, 8, 8))
    blocky = nn.Sequential(nn.Conv2d(1, 4, 1), nn.AvgPool2d(2), nn.Upsample(scale_factor=2))
    for model in (pixel_cnn(0), nn.Sequential(*blocky, nn.Conv2d(4, 2, 1))):
        assert not any(found(model, images, key="barred"))
    batches, options = [(images, labels)], {"episode_length": 12, "batches_per_step": 1}
    barred = found(pixel_cnn(1), images, key="barred")
    assert [CNN_BLUEPRINTS.keys() - each for each in barred] == [{"conv_small"}] * 3
    grown = esper.grow(pixel_cnn(1), batches, batches, policy="pretrained", quiet=True, **options)
    assert {seed.blueprint for seed in grown.model.grafts} <= {"conv_small"}
