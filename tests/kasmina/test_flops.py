"""The count of FLOPs, against counts made by hand, or by PyTorch in a real backward pass."""

import math
import time

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from esper.kasmina.analysis import flops
from esper.kasmina.analysis.flops import count_batch


class Applies(nn.Module):
    """It calls a function with its input and with weights of the given shapes."""

    def __init__(self, function, *shapes, dtype=None):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.weights)


@pytest.fixture(autouse=True)
def products_only(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(flops, "PER_ACTIVATION", 0)


def counted(model, inputs):
    count = count_batch(model.eval(), inputs)
    assert not count.is_timed
    return count.forward, count.backward


def run_by_pytorch(model, inputs, output=lambda y: y):
    with FlopCounterMode(display=False) as counter:
        output(model(inputs)).sum().backward()
    return counter.get_total_flops()


SPARSE = torch.eye(40).to_sparse()
OFFSETS = torch.tensor([2, 3, 8], dtype=torch.int32)
MM = 2 * 8 * 40 * 40  # of the input, (8, 40), with a square matrix
FORMULAS = {
    "vector": (lambda x, w: x @ w, (40,), 2 * 8 * 40),
    "dot": (lambda x, w: x[0] @ w, (40,), 2 * 40),
    "addbmm": (lambda x, w: x.addbmm(x.expand(3, 8, 40), w), (3, 40, 40), 3 * MM),
    "bilinear": (lambda x, w: F.bilinear(x, x, w), (5, 40, 40), 5 * (MM + 2 * 8 * 40)),
    "cdist": (lambda x, w: torch.cdist(x, w, p=1), (30, 40), 3 * 8 * 30 * 40),
    "euclidean": (torch.cdist, (30, 40), 2 * 8 * 30 * 40),
    "coo": (lambda _, w: torch.sparse.mm(SPARSE, w), (40, 7), 2 * 40 * 7),
    "csr": (lambda _, w: SPARSE.to_sparse_csr() @ w, (40, 7), 2 * 40 * 7),
    "complex": (lambda x, w: x.cfloat() @ w.cfloat(), (40, 40), 4 * MM),
    "fft": (lambda _, w: torch.fft.fft(w.cfloat()), (8, 64), 8 * 5 * 64 * 6),
    "rfft2": (lambda _, w: torch.fft.rfft2(w), (8, 32), 2.5 * 256 * 8),
    "irfft": (lambda _, w: torch.fft.irfft(w.cfloat()), (8, 33), 8 * 2.5 * 64 * 6),
    "inverse": (lambda _, w: w.inverse(), (3, 40, 40), 3 * 2 * 40**3),
    "solve": (lambda x, w: torch.linalg.solve(w, x.T), (40, 40), 2 / 3 * 40**3 + MM),
    "svd": (lambda _, w: torch.linalg.svd(w).S, (40, 10), 21 * 40 * 10 * 10),
}
if hasattr(F, "grouped_mm"):
    FORMULAS["grouped"] = lambda x, w: F.grouped_mm(x, w, offs=OFFSETS), (3, 40, 40), MM


@pytest.mark.parametrize("name", FORMULAS)
def test_an_operator_costs_what_its_formula_says(name):
    function, shape, expected = FORMULAS[name]
    forward, backward = counted(Applies(function, shape), torch.randn(8, 40))
    assert forward == pytest.approx(expected) and backward == pytest.approx(expected)


def test_a_sort_costs_its_comparisons():
    assert counted(Applies(torch.sort), torch.randn(8, 64)) == (8 * 64 * 6, 0)


def test_a_product_of_integers_is_not_free():
    model = Applies(lambda x: x @ torch.ones(40, 40, dtype=torch.long))
    assert counted(model, torch.ones(8, 40, dtype=torch.long)) == (MM, 0)


def test_a_bag_of_embeddings_costs_what_its_look_ups_and_their_sum_do(monkeypatch):
    monkeypatch.setattr(flops, "PER_ACTIVATION", 4)
    words = torch.randint(50, (2, 100))
    written_out = Applies(lambda x, w: F.embedding(x, w).sum(1), (50, 16))
    assert counted(nn.EmbeddingBag(50, 16, mode="sum"), words) == counted(written_out, words)


@pytest.mark.slow
def test_a_mixture_of_experts_costs_what_its_loop_over_the_experts_does():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "attn_implementation": "eager"}
    default, looped = (
        transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads, **experts))
        for experts in ({}, {"experts_implementation": "eager"})
    )
    words = torch.randint(50, (2, 12))
    expected = run_by_pytorch(looped, words, lambda output: output.logits)
    assert sum(counted(default, words)) == pytest.approx(expected, rel=0.001)


@pytest.mark.parametrize(("sign", "products"), [(1, 1), (-1, 2)])
def test_a_condition_costs_the_branch_that_it_takes(sign, products):
    def branching(x, w):
        return torch.cond(x.sum() > 0, lambda x: x @ w, lambda x: x @ w @ w, (x,))

    found = counted(Applies(branching, (40, 40)), sign * torch.ones(8, 40))
    assert found == (products * MM, (2 * products - 1) * MM)


def test_a_loop_costs_each_of_its_turns():
    def looping(x, w):
        start = torch.tensor(0), x
        return torch.while_loop(lambda n, _: n < 3, lambda n, h: (n + 1, h @ w), start)[1]

    assert counted(Applies(looping, (40, 40)), torch.ones(8, 40)) == (3 * MM, 5 * MM)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("share", [1, 3 / 4])
def test_flex_attention_costs_the_blocks_that_its_mask_leaves(share):
    causal = create_block_mask(lambda b, h, q, k: q >= k, None, None, 256, 256, device="cpu")
    model = Applies(lambda x: flex_attention(x, x, x, block_mask=causal if share < 1 else None))
    forward, _ = counted(model, torch.randn(2, 3, 256, 16))
    assert forward == pytest.approx(share * 2 * 2 * (2 * 3 * 256 * 256 * 16))


@torch.library.custom_op("test_flops::in_torch", mutates_args=())
def in_torch(x: Tensor, w: Tensor) -> Tensor:
    return F.linear(x, w).subtract(1) @ w


@torch.library.custom_op("test_flops::in_numpy", mutates_args=())
def in_numpy(x: Tensor, terms: int) -> Tensor:
    return torch.from_numpy(sum(np.sin(n * x.numpy()) for n in range(terms)))


@torch.library.custom_op("test_flops::adds_one", mutates_args=["x"])
def adds_one(x: Tensor) -> None:
    x.numpy()[:] += 1


def test_a_custom_operator_costs_the_products_that_it_calls():
    assert counted(Applies(in_torch, (40, 40)), torch.ones(8, 40)) == (2 * MM, 2 * MM)


def test_an_operator_that_hides_its_work_is_timed_once(monkeypatch):
    def cost(terms):
        return count_batch(Applies(lambda x: in_numpy(x, terms)), torch.ones(64, 64)).forward

    few, many = cost(4), cost(256)
    assert many >= 8 * few and many > 256 * 64 * 64
    monkeypatch.setattr(time, "perf_counter", lambda: math.nan)
    assert cost(256) == many


def test_timing_an_operator_does_not_repeat_its_effect():
    x = torch.zeros(3)
    assert count_batch(Applies(adds_one), x).is_timed and x.tolist() == [1, 1, 1]


def without_gradient(x, w, v):
    with torch.no_grad():
        h = x @ w @ w
    return h @ v


@pytest.mark.parametrize(
    "function",
    [
        without_gradient,
        lambda x, w, v: (x @ w @ w).detach() @ v,
        lambda x, w, v: [x @ w @ w, x @ v][1],
    ],
    ids=["no_grad", "detached", "unused"],
)
def test_no_gradient_is_charged_where_none_goes(function):
    model, x = Applies(function, (40, 40), (40, 40)), torch.ones(8, 40)
    assert sum(counted(model, x)) == run_by_pytorch(model, x) == 4 * MM


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpointed_block_has_the_gradients_of_a_plain_one(reentrant):
    frozen = torch.ones(40, 40)

    def checkpointed(x, w):
        return checkpoint(lambda h: (h @ w).relu() @ frozen, x @ w, use_reentrant=reentrant)

    assert counted(Applies(checkpointed, (40, 40)), torch.ones(8, 40)) == (3 * MM, 4 * MM)


def test_a_model_that_needs_its_autocast_is_counted_under_it():
    with torch.autocast("cpu"):
        assert counted(nn.Linear(40, 40).bfloat16(), torch.ones(8, 40)) == (MM, MM)


def test_the_usual_layers_are_never_timed():
    layers = [
        *(nn.Conv2d(4, 8, 3), nn.ConvTranspose2d(8, 8, 2), nn.BatchNorm2d(8), nn.GroupNorm(2, 8)),
        *(nn.InstanceNorm2d(8), nn.LocalResponseNorm(2), nn.PReLU(), nn.RReLU(), nn.Hardtanh()),
        *(nn.Softplus(), nn.LogSigmoid(), nn.Mish(), nn.Hardswish(), nn.GLU(1), nn.Threshold(0, 0)),
        *(nn.ReflectionPad2d(1), nn.CircularPad2d(1), nn.ZeroPad2d(1), nn.PixelShuffle(2)),
        *(nn.Upsample(scale_factor=2, mode="bicubic"), nn.MaxPool2d(2), nn.LPPool2d(2, 2)),
        *(nn.AdaptiveMaxPool2d(5), nn.AdaptiveAvgPool2d(4), nn.Unfold(2), nn.RMSNorm(9)),
        *(nn.TransformerEncoderLayer(9, 3, 8), nn.LogSoftmax(-1), nn.LSTM(9, 4)),
    ]
    assert not count_batch(nn.Sequential(*layers).eval(), torch.randn(2, 4, 8, 8)).is_timed
