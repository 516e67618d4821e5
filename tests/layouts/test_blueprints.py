"""What holds of every blueprint, in every layout and style."""

import pytest
import torch
from torch import nn

from esper.kasmina.analysis.sites import find_sites
from esper.kasmina.saving.grown import as_grown
from esper.kasmina.seeds.registry import BUILT_IN, blueprints_for
from esper.kasmina.seeds.seed import Seed
from esper.leyline.actions import BlendStyle
from esper.leyline.layouts import LAYOUTS
from esper.leyline.slots import SlotSite
from esper.leyline.stages import SeedStage
from tests.layouts.models import WORDS, Encoder, awake, tokens
from tests.support import germinate, growing

SIZES = {"B": 3, "C": 8, "T": 7, "L": 7, "D": 2, "H": 4, "W": 5}
EVERY = [(name, each) for name, layout in LAYOUTS.items() for each in BUILT_IN[layout.topology]]


def seeds(layout, blueprint):
    """One in each style."""
    for style in BlendStyle:
        build = BUILT_IN[LAYOUTS[layout].topology][blueprint]
        seed = Seed.new(SlotSite("", SIZES["C"], layout), blueprint, build)
        seed.set(style, 0.7, SeedStage.HOLDING)
        yield awake(seed)


def reach(seed, axis, first):
    """Along an axis, which places change if those from `first` on do."""
    axes = seed.layout.axes
    h, n = torch.randn([SIZES[each] for each in axes]), axes.index(axis)
    other = h.clone()
    other.movedim(n, 0)[first:].normal_()
    changed = (seed(h) - seed(other)).abs() > 1e-5
    return changed.movedim(n, 0).flatten(1).any(1).tolist()


@pytest.mark.parametrize(("layout", "blueprint"), EVERY)
def test_no_seed_mixes_examples(layout, blueprint):
    for seed in seeds(layout, blueprint):
        assert reach(seed.eval(), "B", 2) == [False, False, True]
        if seed.layout.topology != "cnn":  # there, batch norm trains on a batch's statistics
            assert reach(seed.train(), "B", 2) == [False, False, True]


@pytest.mark.parametrize(("layout", "blueprint"), [e for e in EVERY if LAYOUTS[e[0]].is_sequence])
def test_only_a_seed_that_mixes_positions_sees_ahead_and_never_if_causal(layout, blueprint):
    for seed in seeds(layout, blueprint):
        changed = reach(seed, "T" if "T" in seed.layout.axes else "L", 4)
        is_pointwise = blueprint.startswith(("norm", "lora", "mlp", "conv_small"))
        assert all(changed[4:]) and any(changed[:4]) != (seed.layout.causal or is_pointwise)


@pytest.mark.parametrize(("layout", "blueprint"), EVERY)
def test_an_unseen_seed_learns_and_changes_nothing(layout, blueprint):
    seed = next(seeds(layout, blueprint))
    seed.set(seed.style, 0.0, SeedStage.TRAINING)
    h = torch.randn([SIZES[each] for each in seed.layout.axes], requires_grad=True)
    (output := seed(h)).square().sum().backward()
    assert torch.equal(output, h) and torch.equal(h.grad, 2 * h)
    assert any(each.grad.any() for each in seed.parameters())


def with_seeds(model, example, blueprint, slots=None):
    """Gated, and far from the identity, in each slot that takes the blueprint."""
    sites = find_sites(model, example, slots)
    grown = growing(model, sites, blueprints_for(sites))
    for slot in (slot for slot, site in sites.items() if blueprint not in site.barred):
        grown.add_fossil(germinate(slot, blueprint, style=BlendStyle.GATED_GATE))
        awake(grown.seeds[slot])
    grown.stop_growing()
    return as_grown(model)


@pytest.mark.parametrize("blueprint", BUILT_IN["transformer"])
@pytest.mark.parametrize(("batch_first", "causal"), [(True, False), (False, True)])
def test_no_seed_reads_padding(blueprint, batch_first, causal):
    words, _ = tokens(4)
    grown = with_seeds(Encoder(batch_first, causal), words, blueprint)
    padded = nn.functional.pad(words, (2, 3))
    assert len(grown.grafts) == 3
    assert torch.allclose(grown(padded)[:, 2:-3], grown(words), atol=1e-4)


class MaskedConvs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(1, 4, 1), nn.Conv1d(4, 4, 3, padding=1)

    def forward(self, x, mask):
        return (self.second(self.first(x) * mask) * mask).sum(2)


@pytest.mark.parametrize("blueprint", BUILT_IN["cnn1d"])
def test_nor_in_a_padded_signal(blueprint):
    inputs = torch.randn(2, 1, 6), torch.ones(2, 1, 6)
    grown = with_seeds(MaskedConvs(), inputs, blueprint, "*")
    assert bool(grown.grafts) == (blueprint in ("norm", "conv_small"))
    padded = (nn.functional.pad(each, (2, 3)) for each in inputs)
    assert torch.allclose(grown(*padded), grown(*inputs), atol=1e-4)


def hugging_face(kind, **more):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    tokens = {"vocab_size": WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
    build = getattr(transformers, kind)
    return build(build.config_class(**sizes, **tokens, intermediate_size=16, **more))


@pytest.mark.slow
@pytest.mark.parametrize("blueprint", BUILT_IN["transformer"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_nor_in_bert(blueprint, attention):
    (words, _), model = tokens(4), hugging_face("BertForMaskedLM", attn_implementation=attention)
    grown = with_seeds(model, words, blueprint, "bert.encoder.layer.*")
    assert [seed.site.layout for seed in grown.grafts] == ["tokens"] * 2
    padded = nn.functional.pad(words, (0, 3))
    logits = grown(padded, attention_mask=(padded != 0).long()).logits
    assert torch.allclose(logits[:, :4], grown(words).logits, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("blueprint", BUILT_IN["transformer"])
@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("GPT2LMHeadModel", {}),
        ("MistralForCausalLM", {"num_key_value_heads": 1, "sliding_window": 4}),
        ("Lfm2ForCausalLM", {"num_key_value_heads": 1, "layer_types": ["conv", "full_attention"]}),
    ],
)
def test_generate_gives_the_same_with_and_without_its_cache(blueprint, kind, more):
    words, _ = tokens(5)
    slots = "transformer.h.*" if kind.startswith("GPT2") else "model.layers.*"
    grown = with_seeds(hugging_face(kind, **more), words, blueprint, slots)
    assert [seed.site.layout for seed in grown.grafts] == ["tokens_causal"] * 2
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}

    def generate(words, **ways):
        output = grown.host.generate(words, attention_mask=(words != 0).long(), **options, **ways)
        return output.sequences[:, -6:], torch.stack(output.logits)

    plain = generate(words, use_cache=False)
    pairs = [
        (generate(words), plain),
        (generate(words, cache_implementation="static"), plain),
        (generate(nn.functional.pad(words, (2, 0))), plain),
        (generate(words, num_beams=3), generate(words, num_beams=3, use_cache=False)),
    ]
    if "layer_types" not in more:  # a recurrent layer's state cannot be cut back
        guessing = generate(words[:1], prompt_lookup_num_tokens=2)
        pairs.append((guessing, generate(words[:1], use_cache=False)))
    for (found, logits), (expected, expected_logits) in pairs:
        assert torch.equal(found, expected) and torch.allclose(logits, expected_logits, atol=1e-4)
