import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from torch import nn

from esper.kasmina.hosts import CNNHost, ConvBlock
from esper.kasmina.kernels.classifier import cross_entropy, gather, tally
from esper.kasmina.kernels.layout import in_lanes, is_fused
from esper.kasmina.kernels.modules import fuse, fused_blend
from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.kasmina.seeds.seed import SampleGate
from esper.leyline.actions import BlendStyle
from esper.leyline.measures import Measure
from esper.tasks.images.data import gather_augmented
from esper.tasks.objective import Objective
from tests.kasmina.kernels.compare import assert_same_as_pytorch, both_outcomes, randomised

pytestmark = pytest.mark.usefixtures("every_batch_size")

BATCHES = st.sampled_from([1, 2, 7, 16, 20, 32, 33, 64])
WIDTHS, SIDES, FLAGS = st.integers(1, 19), st.integers(1, 9), st.booleans()
KERNELS = st.sampled_from([1, 3, 3, 5, 7])
NODES = {"norm": "group_norm", "attention": "_squeeze_excite", "grid_dense": "_grid_dense"}


def features(*shape):
    torch.manual_seed(0)
    return torch.randn(shape)


class Blended(nn.Module):
    def __init__(self, style, channels):
        super().__init__()
        self.style, self.gate = style, SampleGate(channels)
        self.seed = nn.Conv2d(channels, channels, 3, padding=1)  # as a user's would, in PyTorch
        self.after = CNN_BLUEPRINTS["norm"](channels)

    def forward(self, h):
        return self.after(fused_blend(self.style, h, self.seed(h), 0.7, self.gate))


@settings(max_examples=150)
@given(BATCHES, WIDTHS, WIDTHS, SIDES, SIDES, KERNELS, FLAGS, FLAGS, FLAGS)
@example(32, 3, 8, 12, 12, 3, True, True, True)
@example(1, 5, 7, 7, 5, 5, True, True, True)
@example(20, 1, 4, 8, 8, 3, False, True, True)
def test_a_block(batch, inputs, outputs, height, width, kernel, pools, norm, training):
    pool = 2 if pools else 1
    assume(batch * (height // pool) * (width // pool) >= (4 if norm and training else 1))
    x = features(batch, inputs, height, width)
    block = randomised(ConvBlock(inputs, outputs, kernel, pool, norm)).train(training)
    assert_same_as_pytorch(block, x, "_conv_unit")


@pytest.mark.parametrize("blueprint", CNN_BLUEPRINTS)
@given(BATCHES, WIDTHS, SIDES, SIDES, FLAGS)
def test_a_seed(blueprint, batch, channels, height, width, training):
    assume(channels * height * width > 3 and (batch > 2 or not training))
    x = features(batch, channels, height, width)
    seed = randomised(CNN_BLUEPRINTS[blueprint](channels)).train(training)
    assert_same_as_pytorch(seed, x, NODES.get(blueprint, "_conv_unit"))


@pytest.mark.parametrize("style", BlendStyle)
@settings(max_examples=10)
@given(BATCHES, st.integers(2, 19), st.integers(2, 9))
def test_a_blend_keeps_what_follows_on_the_kernels(style, batch, channels, side):
    x = features(batch, channels, side, side)
    node = "gated_blend" if style is BlendStyle.GATED_GATE else "group_norm"
    assert_same_as_pytorch(randomised(Blended(style, channels)), x, node)


@given(BATCHES, WIDTHS, st.integers(1, 13))
def test_a_whole_host(batch, width, classes):
    x = features(batch, 3, 9, 10)
    host = CNNHost(3, classes, [4, 6, width], [3, 1, 5], [2, 1, 2])
    assert_same_as_pytorch(randomised(host), x, "head")


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("frozen", ["conv.weight", "norm.weight", "norm.bias"])
def test_a_frozen_parameter(kernel, frozen):
    block = randomised(ConvBlock(3, 5, kernel, 2, True))
    block.get_parameter(frozen).requires_grad_(False)
    assert_same_as_pytorch(block, torch.randn(20, 3, 6, 6), "_conv_unit")


@pytest.mark.parametrize("kernel", [1, 3, 5])
@pytest.mark.parametrize("inputs", [1, 3, 4, 9])
def test_the_weights_gradient_needs_no_gradient_of_the_input(kernel, inputs):
    block, x = fuse(ConvBlock(inputs, 7, kernel, 2, True)), torch.randn(20, inputs, 7, 10)
    fused, expected = (
        torch.autograd.grad(block(each).square().sum(), block.conv.weight)
        for each in (in_lanes(x), x)
    )
    torch.testing.assert_close(fused, expected, rtol=1e-3, atol=2e-3)


def test_the_first_of_equals_wins_a_pool():
    block = ConvBlock(1, 1, 1, 2, False)
    nn.init.ones_(block.conv.weight)
    assert_same_as_pytorch(block, torch.randint(2, 4, (8, 1, 6, 6)).float(), "_conv_unit")


@given(KERNELS, FLAGS, FLAGS, FLAGS, st.integers(0, 5), st.integers(0, 5))
def test_a_nan_spreads_through_a_block_as_in_pytorch(kernel, pools, norm, training, row, column):
    x = features(9, 3, 6, 6)
    x[4, 1, row, column] = torch.nan
    block = ConvBlock(3, 4, kernel, 2 if pools else 1, norm).train(training)
    fused, expected = both_outcomes(block, x, "_conv_unit")
    assert expected["output"].isnan().any()
    # A NaN in a patch spoils more of the filter's taps in Winograd's method.
    assert fused.pop("d conv.weight").isnan().any()
    for name, value in fused.items():
        wanted = expected[name].to(value.dtype)
        torch.testing.assert_close(value, wanted, equal_nan=True, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("blueprint", CNN_BLUEPRINTS)
def test_a_nan_stays_with_its_example_in_evaluation(blueprint):
    x = torch.randn(9, 4, 6, 6)
    x[4, 1, 2, 3] = torch.nan
    seed = CNN_BLUEPRINTS[blueprint](4).eval()
    fused, expected = both_outcomes(seed, x, NODES.get(blueprint, "_conv_unit"))
    assert torch.equal(fused["output"].isnan(), expected["output"].isnan())


@given(BATCHES, st.integers(1, 6), SIDES, SIDES, st.sampled_from([torch.uint8, torch.float32]))
def test_a_gathered_batch_is_exact(batch, channels, height, width, dtype):
    pixels = (features(5, height, width, channels).sigmoid() * 255).to(dtype)
    draws = torch.randint(5, (batch,)), torch.randint(-3, 4, (batch, 2)), torch.rand(batch) < 0.5
    images = gather(pixels, *draws, 120.7, 63.1)
    expected = gather_augmented(pixels, *draws).float().sub_(120.7).mul_(1 / 63.1)
    assert is_fused(images)
    assert torch.equal(images, expected.permute(0, 3, 1, 2))


@given(BATCHES, WIDTHS, st.sampled_from([1.0, 200.0]), st.sampled_from([0.0, torch.nan, torch.inf]))
def test_the_loss_and_the_score(batch, classes, scale, last):
    logits, objective = scale * features(batch, classes), Objective(Measure.ACCURACY)
    logits[-1, -1] += last
    ours, theirs = (logits.clone().requires_grad_() for _ in range(2))
    targets = torch.randint(classes, (batch,))
    losses = cross_entropy(ours, targets), objective.loss(theirs, targets)
    (3 * sum(losses)).backward()
    sums = tally(logits, targets), objective.tally(logits, targets)
    counted = slice(None) if last == 0 else slice(0, None, 2)  # a NaN has no right answer
    for pair in (losses, (ours.grad, theirs.grad), [each[counted] for each in sums]):
        torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-5, equal_nan=True)
