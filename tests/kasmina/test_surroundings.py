import pytest
import torch
from torch import nn

from esper.kasmina.analysis.paths import PathTracer
from esper.kasmina.analysis.record import analyse
from esper.kasmina.hosts.layers import Residual
from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.kasmina.seeds.registry import blueprints_for

IMAGES = torch.zeros(2, 3, 16, 16)


def costs_of(model, example, slots, blueprints=None):
    analysis = analyse(model, example, slots)
    return analysis.costs(blueprints or blueprints_for(analysis.sites))


def around(model, slot, example=IMAGES):
    return costs_of(model, example, [slot]).profiles["late"].surroundings


def unit(inputs, outputs, kernel=3, **options):
    conv = nn.Conv2d(inputs, outputs, kernel, **{"padding": kernel // 2, **options})
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), nn.ReLU())


def averaged(width):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)


def test_a_slot_knows_what_comes_before_and_after_it():
    model = nn.Sequential(unit(3, 4), nn.MaxPool2d(2), unit(4, 6), unit(6, 8), *averaged(8))
    found = around(model, "2")
    assert (found.topology, found.positions, found.compression) == ("cnn", 64, 768 / 384)
    assert (found.before.layers, found.before.norms, found.before.activations) == (2, 2, 2)
    assert (found.after.layers, found.after.norms, found.after.width) == (2, 1, 10)
    assert (found.before.pooled, found.after.pooled) == (2, 6)


@pytest.mark.parametrize(
    "layers",
    [
        [unit(3, 4, 1), unit(4, 4, 1)],
        [unit(3, 4, 5), unit(4, 4)],
        [unit(3, 4, stride=2), unit(4, 4)],
        [unit(3, 4), nn.AvgPool2d(2), unit(4, 4)],
        [unit(3, 4), unit(4, 4, dilation=3, padding=3)],
    ],
)
def test_the_reach_is_the_receptive_field_that_gradients_show(layers):
    body = nn.Sequential(*layers).eval()
    for each in body.parameters():
        nn.init.ones_(each)
    h = body(images := torch.ones(1, 3, 16, 16, requires_grad=True))
    h[0, 0, h.size(2) // 2, h.size(3) // 2].backward()
    seen = images.grad[0, 0].any(0).sum().item()
    assert 1 + 16 * around(nn.Sequential(body, *averaged(4)), "0").before.reach == seen


def test_skips_flattened_heads_and_frozen_bodies_show():
    body = nn.Sequential(unit(3, 4), Residual(unit(4, 4), unit(4, 4))).requires_grad_(False)
    found = around(nn.Sequential(body, nn.Flatten(), nn.Linear(1024, 10)), "0")
    assert (found.before.layers, found.before.unskipped) == (3, 1)
    assert found.is_frozen and found.after.pooled == 0


def test_a_slot_is_bypassed_if_it_lies_inside_a_branch():
    model = nn.Sequential(unit(3, 4), Residual(unit(4, 4), unit(4, 4)), unit(4, 4), *averaged(4))
    inside = {"0": False, "1.0.0": True, "1.1": True, "1": False, "2.0": False, "5": False}
    places = costs_of(model, IMAGES, list(inside)).profiles
    assert {slot: place.surroundings.is_bypassed for slot, place in places.items()} == inside


def test_attention_and_recurrence_reach_the_whole_sequence():
    class Net(nn.Module):
        def __init__(self, mixer):
            super().__init__()
            self.embed, self.mixer, self.head = nn.Embedding(9, 8), mixer, nn.Linear(8, 9)

        def forward(self, tokens):
            h = self.mixer(self.embed(tokens))
            return self.head(h[0] if isinstance(h, tuple) else h)

    attention = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    mixers = attention, nn.GRU(8, 8, batch_first=True), nn.Linear(8, 8)
    found = [around(Net(each), "mixer", torch.zeros(2, 5).long()) for each in mixers]
    assert [each.before.reach for each in found] == [1, 1, 0]
    assert {(each.positions, each.after.layers, each.after.width) for each in found} == {(5, 1, 9)}


class WrittenOut(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.forward = formula


@pytest.mark.parametrize(
    ("formula", "builtin"),
    [
        (lambda h: h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6), nn.RMSNorm(8)),
        (lambda h: h / (h.var(-1, keepdim=True) + 1e-6).sqrt(), nn.LayerNorm(8)),
        (lambda h: (h - h.mean(-1, keepdim=True)) / h.std(-1, keepdim=True), nn.LayerNorm(8)),
        (lambda h: 0.5 * h * (1 + torch.tanh(0.8 * (h + 0.04 * h**3))), nn.GELU()),
        (lambda h: h * h.sigmoid(), nn.SiLU()),
    ],
)
def test_a_layer_that_is_written_out_looks_like_the_builtin_one(formula, builtin):
    def seen(layer):
        model = nn.Sequential(nn.Linear(4, 8), layer, nn.Linear(8, 2))
        return around(model, "0", torch.zeros(2, 4)).after

    assert seen(WrittenOut(formula)) == seen(builtin) != seen(nn.Identity())


def test_a_blueprint_is_known_by_what_it_does():
    def dilated(width):
        return Residual(nn.Conv2d(width, width, 3, padding=2, dilation=2, bias=False))

    model = nn.Sequential(unit(3, 8), *averaged(8))
    seeds = costs_of(model, IMAGES, ["0"], CNN_BLUEPRINTS | {"dilated": dilated}).candidates["late"]
    reaches = {"conv_small": 0, "conv_light": 2, "conv_heavy": 4, "dilated": 4, "grid_dense": 16}
    assert {name: 16 * seeds[name].body.reach for name in reaches} == reaches
    assert [seeds[name].body.layers for name in ("norm", "dilated", "bottleneck")] == [0, 1, 3]
    assert seeds["dilated"].params == 8 * 8 * 9
    assert (
        seeds["grid_dense"].initial_change
        == 0
        < seeds["conv_light"].initial_change
        < seeds["norm"].initial_change
    )


def test_every_input_is_followed_and_a_mask_is_no_skip():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.head = unit(3, 4), unit(4, 4), nn.Sequential(*averaged(4))

        def forward(self, weights, images):
            return self.head(self.second(self.first(images) * weights[:, None, None, None]))

    found = around(Net(), "second", (torch.ones(2), IMAGES))
    assert (found.before.layers, found.before.unskipped, found.after.layers) == (2, 2, 1)
    assert found.compression == 3 / 4


def test_a_function_that_only_shares_a_layers_name_counts_as_nothing():
    def conv2d(h):
        return torch.overrides.handle_torch_function(conv2d, [h], h) if has_mode([h]) else h + 1

    has_mode = torch.overrides.has_torch_function
    with PathTracer(IMAGES) as tracer:
        output = conv2d(IMAGES)
    assert output.all() and tracer.up_to(output).layers == 0
