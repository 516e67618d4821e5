import pytest
import torch
from torch import nn
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from esper.kasmina.hosts import CNNHost, ConvBlock
from esper.kasmina.kernels import operators
from esper.kasmina.kernels.classifier import cross_entropy, gather, tally
from esper.kasmina.kernels.layout import in_lanes
from esper.kasmina.kernels.modules import fuse, fused_blend
from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.kasmina.seeds.seed import SampleGate
from esper.leyline.actions import BlendStyle

DIFFERENTIABLE = ["conv_unit", "group_norm", "squeeze_excite", "grid_dense", "gated_blend", "head"]
BACKWARD = [f"{name}_backward" for name in DIFFERENTIABLE]
DIFFERENTIABLE.append("cross_entropy")
OPERATORS = ["gather", "tally", *DIFFERENTIABLE, *BACKWARD]
UNMOVED = torch.zeros(16, 2, dtype=torch.int64), torch.zeros(16, dtype=torch.bool)


def use_every_operator():
    host, pixels = fuse(CNNHost(2, 3, [3, 3, 4], [3, 1, 3], [2, 1, 1])), torch.rand(16, 4, 4, 2)
    h = host.forward_to_segment("early", gather(pixels, torch.arange(16), *UNMOVED, 0.5, 0.3))
    s = nn.Sequential(*(CNN_BLUEPRINTS[name](3) for name in ("norm", "attention", "grid_dense")))
    h = fused_blend(BlendStyle.GATED_GATE, h, fuse(s)(h), 0.5, SampleGate(3))
    logits, targets = host.forward_from_segment("early", h), torch.arange(16) % 3
    tally(logits.detach(), targets)
    cross_entropy(logits, targets).backward()


@pytest.fixture(scope="module")
def inputs():
    """Those of each operator's last call."""
    found = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
            if function.namespace == "esper":
                found[function._opname] = args
            return function(*args, **(kwargs or {}))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operators, "_is_watched", lambda: True)
        patch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)
        with Recorder():
            use_every_operator()
    return found


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(inputs, name):
    def leaf(tensor):
        return tensor.detach().requires_grad_(tensor.requires_grad and name in DIFFERENTIABLE)

    arguments = tree_map_only(torch.Tensor, leaf, inputs[name])
    torch.library.opcheck(getattr(torch.ops.esper, name).default, arguments)


def test_the_profiler_sees_every_operator():
    with profile() as profiler:
        use_every_operator()
    seen = {event.key for event in profiler.key_averages() if event.key.startswith("esper::")}
    assert seen == {f"esper::{name}" for name in OPERATORS}


@pytest.mark.parametrize(
    ("block", "side", "message"),
    [
        (ConvBlock(4, 4, 3, 1, True), 4, r"shape \(4, 3, 3, 3\)"),
        (ConvBlock(3, 4, 3, 1, True).half(), 4, "got torch.float16"),
        (ConvBlock(3, 4, 3, 2, True), 1, "too small"),
    ],
)
def test_what_does_not_fit_never_reaches_a_kernel(block, side, message):
    with pytest.raises(RuntimeError, match=message):
        fuse(block)(in_lanes(torch.randn(16, 3, side, side)))


@pytest.mark.parametrize("first", [-1, 1])
def test_an_index_out_of_range_is_refused(first):
    with pytest.raises(RuntimeError, match="out of range"):
        gather(torch.rand(16, 4, 4, 2), first + torch.arange(16), *UNMOVED, 0.0, 1.0)


@pytest.mark.parametrize("target", [-1, 3])
def test_a_target_out_of_range_is_refused(target):
    with pytest.raises(RuntimeError, match="out of range"):
        cross_entropy(torch.rand(1, 3), torch.tensor([target]))


def test_a_second_derivative_is_refused():
    block = fuse(ConvBlock(3, 4, 3, 1, True))
    loss = block(in_lanes(torch.randn(16, 3, 4, 4))).sum()
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(loss, block.conv.weight, create_graph=True)
