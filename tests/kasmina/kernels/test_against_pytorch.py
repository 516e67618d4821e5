"""Each kernel gives what PyTorch gives in double precision, for any shape and setting."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn

from esper.kasmina.hosts import CNNHost
from esper.kasmina.kernels.mode import FusedMode
from esper.kasmina.kernels.operators import gather
from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.kasmina.seeds.seed import Seed
from esper.leyline.actions import BlendStyle
from esper.leyline.slots import SlotSite
from esper.leyline.stages import SeedStage
from esper.tasks.images.data import gather_augmented
from tests.kasmina.kernels.compare import assert_same_as_pytorch, outcome, randomised

pytestmark = pytest.mark.usefixtures("every_batch_size")

BATCHES = st.sampled_from([1, 2, 7, 16, 20, 33])
WIDTHS, SIDES, FLAGS = st.integers(1, 19), st.integers(1, 13), st.booleans()
ACTIVATIONS = st.sampled_from([nn.Identity, nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU])


def pairs(*values):
    return st.tuples(*[st.sampled_from(values)] * 2)


def features(*shape):
    torch.manual_seed(0)
    return torch.randn(shape, requires_grad=True)


def entered(channels, *layers):
    """The layers behind a convolution, so that their input is in blocks."""
    first = nn.Conv2d(channels, channels, 1)
    nn.init.normal_(first.weight, std=3 / channels**0.5)  # so that a ReLU6 is cut off too
    return randomised(nn.Sequential(first, *layers))


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, h):
        return self.function(h, *self.layers)


@settings(max_examples=200)
@given(
    BATCHES,
    st.tuples(st.integers(1, 7), st.integers(1, 7), st.sampled_from([1, 1, 2, 5])),
    st.tuples(SIDES, SIDES),
    st.tuples(pairs(1, 2, 3, 5, 7), pairs(1, 1, 2, 3), pairs(0, 1, 2, 3), pairs(1, 1, 2)),
    st.tuples(FLAGS, FLAGS, FLAGS),
)
@example(16, (3, 8, 1), (20, 20), (7, 2, 3, 1), (False, False, False))  # a stem
@example(20, (1, 1, 12), (33, 40), (3, 1, 1, 1), (False, True, True))  # depthwise, in patches
@example(20, (1, 2, 6), (9, 9), (5, 2, 2, 1), (True, True, True))
@example(7, (40, 70, 1), (9, 9), (1, 2, 0, 1), (True, False, True))  # a shortcut
@example(20, (4, 6, 1), (1, 1), (3, 1, 1, 1), (True, True, True))  # most taps see only padding
@example(20, (2, 3, 2), (2, 1), (3, 2, 1, 1), (True, False, True))
@example(7, (4, 4, 1), (6, 6), (3, 1, "same", 2), (True, False, True))
@example(7, (4, 4, 1), (6, 6), (2, 1, "valid", 1), (True, False, True))
def test_a_convolution(batch, channels, sides, window, flags):
    (inputs, outputs, groups), (has_bias, channels_last, for_input) = channels, flags
    x = features(batch, inputs * groups, *sides).requires_grad_(for_input)
    conv = nn.Conv2d(inputs * groups, outputs * groups, *window, groups, has_bias)
    axes = zip(sides, conv.kernel_size, conv.dilation, strict=True)
    padding = (0, 0) if isinstance(conv.padding, str) else conv.padding
    assume(all(n + 2 * p > d * (k - 1) for (n, k, d), p in zip(axes, padding, strict=True)))
    if channels_last:
        conv, x = (each.to(memory_format=torch.channels_last) for each in (conv, x))
    assert_same_as_pytorch(conv, x)


@settings(max_examples=60)
@given(BATCHES, WIDTHS, WIDTHS, SIDES, SIDES, pairs(0, 1, 1, 2, 3), FLAGS)
@example(16, 3, 8, 32, 32, (1, 1), False)
@example(2, 40, 36, 21, 38, (1, 1), True)
@example(20, 40, 36, 2, 2, (1, 1), True)
def test_winograds_convolution(batch, inputs, outputs, height, width, padding, for_input):
    assume(min(height + 2 * padding[0], width + 2 * padding[1]) > 2)
    x = features(batch, inputs, height, width).requires_grad_(for_input)
    assert_same_as_pytorch(nn.Conv2d(inputs, outputs, 3, padding=padding), x)


@settings(max_examples=100)
@given(BATCHES, WIDTHS, SIDES, ACTIVATIONS, st.sampled_from([1, 3]), st.tuples(*[FLAGS] * 4))
def test_norms_and_activations_between_layers(batch, channels, side, activation, kernel, flags):
    assume(batch * side * side > 7)
    training, affine, tracks, stride = flags
    x = features(batch, channels, side, side)
    norms = (nn.BatchNorm2d(channels, 1e-3, 0.3, affine, tracks) for _ in range(2))
    conv = nn.Conv2d(channels, channels, kernel, 1 + (stride and side > 6), kernel // 2)
    model = entered(channels, next(norms), activation(), conv, activation(), next(norms))
    assert_same_as_pytorch(model.train(training), x)


@settings(max_examples=100)
@given(
    BATCHES,
    st.tuples(SIDES, SIDES),
    st.tuples(pairs(1, 2, 2, 3), pairs(1, 2, 2, 3), pairs(0, 0, 1)),
    st.sampled_from(["max", "ceil", "mean", "mean without padding"]),
    st.sampled_from(["before", "after", "none"]),
)
@example(20, (8, 8), ((2, 2), (2, 2), (0, 0)), "max", "after")
@example(20, (9, 7), ((2, 2), (2, 2), (0, 0)), "max", "after")
@example(20, (8, 8), ((3, 3), (2, 2), (1, 1)), "max", "before")
def test_a_pool(batch, sides, window, kind, norm):
    taps, _, padding = window
    assume(all(2 * p <= k <= n for p, k, n in zip(padding, taps, sides, strict=True)))
    assume(batch > 3 or norm == "none")
    x, normed = features(batch, 3, *sides), [nn.BatchNorm2d(3), nn.ReLU()]
    pool = nn.MaxPool2d(*window, ceil_mode=kind == "ceil")
    if "mean" in kind:
        pool = nn.AvgPool2d(*window, count_include_pad=kind == "mean")
    layers = {"before": [*normed, pool], "after": [pool, *normed], "none": [pool]}[norm]
    assert_same_as_pytorch(entered(3, *layers), x)


@settings(max_examples=40)
@given(BATCHES, WIDTHS, WIDTHS, pairs(2, 6, 12, 38), st.sampled_from([1, 3, 5]), FLAGS)
def test_a_convolution_that_ends_in_pooling(batch, inputs, outputs, sides, kernel, for_input):
    x = features(min(batch, 2) if 38 in sides else batch, inputs, *sides).requires_grad_(for_input)
    conv = nn.Conv2d(inputs, outputs, kernel, padding="same")
    assert_same_as_pytorch(nn.Sequential(conv, nn.MaxPool2d(2)), x)


@given(BATCHES, st.integers(1, 4), st.integers(1, 4), st.integers(2, 6))
def test_a_group_norm(batch, groups, channels, side):
    x, norm = (
        features(batch, groups * channels, side, side),
        nn.GroupNorm(groups, groups * channels),
    )
    assert_same_as_pytorch(entered(groups * channels, nn.ReLU6(), norm), x)


def residual_in_place(h, conv, norm):
    out = norm(conv(h))
    out += h
    return F.relu(out, inplace=True)


FUNCTIONS = {
    "a residual sum": lambda h, conv, norm: F.silu(h + norm(conv(h))),
    "in place": residual_in_place,
    "two normed branches": lambda h, conv, norm: conv((norm(h) + norm(conv(h))).relu()),
    "a sum with itself": lambda h, conv, norm: norm((h := h.relu()) + h),
    "three terms": lambda h, conv, norm: F.max_pool2d(norm(h) + conv(h) + h.relu(), 2),
    "a weighted sum": lambda h, conv, _: torch.add(h, conv(h), alpha=0.3),
    "a gate": lambda h, conv, _: h * F.hardsigmoid(conv(F.adaptive_avg_pool2d(h, 1))),
    "a gate for each example": lambda h, *_: h / (2 + h.mean((2, 3)).tanh()[:, :, None, None]),
    "a scale for each channel": lambda h, _, norm: norm.bias[:, None, None] * h - 1,
    "other activations": lambda h, *_: F.hardswish(F.leaky_relu_(h.clone(), 0.2)) + F.elu(h),
    "a concatenation": lambda h, conv, _: F.adaptive_max_pool2d(torch.cat([h, conv(h)], 1), 2),
    "a copy": lambda h, *_: h.clone().relu_() * h * h.detach().float().to(h.dtype),
    "a slice": lambda h, conv, _: conv(F.pad(h[:, :2, ::2, ::2], (0, 0, 0, 0, 1, 1))),
    "a write through a view": lambda h, conv, _: (h.view(-1)[::3].mul_(2), conv(h))[1],
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("batch", [16, 21])
def test_a_models_own_code(name, batch):
    x, layers = features(batch, 4, 6, 6), (nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
    assert_same_as_pytorch(entered(4, Function(FUNCTIONS[name], *layers)), x)


def test_a_wide_layer_runs_on_pytorch_and_can_still_be_viewed():
    x, wide = features(4, 40, 2, 2), nn.Conv2d(40, 1000, 1)
    flat = Function(lambda h: h.view(len(h), -1))
    assert_same_as_pytorch(entered(40, wide, flat), x, ["Convolution"])


@pytest.mark.parametrize("blueprint", CNN_BLUEPRINTS)
@settings(max_examples=6)
@given(
    st.sampled_from([7, 16, 20]), WIDTHS, st.sampled_from([3, 4, 8]), st.sampled_from(BlendStyle)
)
def test_a_seed(blueprint, batch, channels, side, style):
    x = features(batch, channels, side, side)
    seed = Seed.new(SlotSite("", channels, "2d"), blueprint, CNN_BLUEPRINTS[blueprint])
    seed.set(style, 0.7, SeedStage.BLENDING)
    on_vectors = {"attention": ["NativeBatchNorm", "Relu"], "grid_dense": ["NativeBatchNorm"]}
    assert_same_as_pytorch(entered(channels, seed), x, on_vectors.get(blueprint, ()))


@pytest.mark.parametrize("blueprint", CNN_BLUEPRINTS)
@pytest.mark.parametrize("before", [nn.Identity(), nn.ChannelShuffle(2)], ids=["served", "not"])
def test_a_seed_that_is_not_blended_in_learns_after_any_layer(blueprint, before):
    seed = Seed.new(SlotSite("", 8, "2d"), blueprint, CNN_BLUEPRINTS[blueprint])
    seed.set(BlendStyle.SIGMOID_ADD, 0, SeedStage.TRAINING)
    module, x, gradient = entered(8, before, seed), features(16, 8, 4, 4), torch.randn(16, 8, 4, 4)
    expected, found = (
        outcome(deepcopy(module), x, gradient),
        outcome(module, x, gradient, FusedMode),
    )
    for name, _ in module.named_parameters():
        torch.testing.assert_close(found[f"d {name}"], expected[f"d {name}"], rtol=1e-3, atol=1e-3)


@given(st.sampled_from([7, 16, 33]), st.integers(8, 13), st.sampled_from([1, 3, 5]), FLAGS, FLAGS)
def test_a_built_in_host(batch, side, kernel, norm, training):
    x = features(batch, 3, side, side)
    host = CNNHost(3, 5, [8, 12, 6], [3, kernel, 3], [2, 2, 1], norm)
    assert_same_as_pytorch(randomised(host).train(training), x)


@pytest.mark.parametrize("threads", [2, 5])
def test_threads_give_the_right_result_and_always_the_same(threads, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(threads)
    x, gradient = features(20, 8, 24, 24), torch.randn(20, 8, 6, 6)
    convs = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 3, 2, 1, groups=4)
    layers = convs[0], nn.BatchNorm2d(8), nn.SiLU(), nn.GroupNorm(2, 8), convs[1], nn.AvgPool2d(2)
    assert_same_as_pytorch(model := entered(8, *layers), x)
    outcomes = []
    for _ in range(2):
        model.zero_grad()
        outcomes.append(outcome(model, x, gradient, FusedMode))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def test_a_large_mean_costs_a_norm_few_digits():
    x = features(16, 2, 8, 8).detach()
    model = nn.Sequential(nn.Conv2d(2, 2, 1, groups=2), nn.BatchNorm2d(2, momentum=1.0))
    nn.init.ones_(model[0].weight)
    with FusedMode():
        model(x + 1000)
    torch.testing.assert_close(model[1].running_var, x.var((0, 2, 3)), rtol=1e-3, atol=0)


@pytest.mark.parametrize("layer", [nn.ReLU(), nn.ReLU6(), nn.SiLU(), nn.GELU(), nn.MaxPool2d(2)])
@pytest.mark.parametrize("place", [0, 1])
def test_a_nan_stays_in_its_example_and_is_not_lost(layer, place):
    x = features(20, 1, 2, 2).detach()
    x[19, 0, place, place] = torch.nan
    with FusedMode():
        output = entered(1, layer)(x)
    assert output.isnan().flatten(1).any(1).tolist() == [False] * 19 + [True]


@pytest.mark.parametrize("activation", [F.silu, F.gelu])
def test_a_smooth_activation_is_right_for_any_size_of_input(activation):
    sizes = torch.logspace(-6, 6, 1024)
    x = torch.cat([sizes, -sizes]).view(16, 1, 8, 16).requires_grad_()
    with FusedMode():
        found = activation(F.conv2d(x, torch.ones(1, 1, 1, 1)))
    expected = activation(x.double()).float()
    slopes = [torch.autograd.grad(each.sum(), x) for each in (found, expected)]
    torch.testing.assert_close(found.clone(), expected, rtol=2e-6, atol=1e-6)
    torch.testing.assert_close(*slopes, rtol=2e-6, atol=2e-6)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (nn.Conv2d(4, 4, 3), "to have 4 channels"),
        (nn.Conv2d(3, 4, 1).half(), "should be the same"),
        (nn.Conv2d(3, 4, 5), "Kernel size can't be greater"),
        (nn.BatchNorm2d(4), "should contain 3 elements"),
        (nn.GroupNorm(2, 4), "shape"),
        (nn.MaxPool2d(5), "too small"),
        (Function(lambda h: h + F.max_pool2d(h, 2)), "must match"),
    ],
)
def test_what_does_not_fit_gets_pytorchs_own_error(layer, message):
    with pytest.raises(RuntimeError, match=message), FusedMode():
        entered(3, layer)(features(16, 3, 4, 4))


@given(BATCHES, st.integers(1, 5), SIDES, SIDES, st.sampled_from([torch.uint8, torch.float32]))
def test_gathering_a_batch(batch, channels, height, width, dtype):
    torch.manual_seed(0)
    pixels = torch.randint(256, (9, height, width, channels)).to(dtype)
    draws = torch.randint(9, (batch,)), torch.randint(-4, 5, (batch, 2)), torch.rand(batch) < 0.5
    expected = (gather_augmented(pixels, *draws).float() - 120).mul(1 / 60).permute(0, 3, 1, 2)
    assert torch.equal(gather(pixels, *draws, 120.0, 60.0), expected)


@pytest.mark.parametrize("first", [-1, 1])
def test_an_index_out_of_range_is_refused(first):
    unmoved = torch.zeros(16, 2, dtype=torch.int64), torch.zeros(16, dtype=torch.bool)
    with pytest.raises(RuntimeError, match="out of range"):
        gather(torch.rand(16, 4, 4, 2), first + torch.arange(16), *unmoved, 0.0, 1.0)
