import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from esper.leyline.actions import BlendStyle, LifecycleOp
from esper.leyline.stages import InvalidStateMachineError
from esper.tamiyo.heads import MaskedCategorical
from esper.tamiyo.layers import RunningMeanStd
from esper.tamiyo.network import ActorCritic
from esper.tamiyo.space import HEADS
from tests.support import SPACE, act, germinate

ALL_LEGAL = torch.ones(6, 3, dtype=torch.bool)


def network():
    return ActorCritic(SPACE, 80, 16)


def test_an_all_false_mask_is_an_error():
    with pytest.raises(InvalidStateMachineError, match="no legal action"):
        MaskedCategorical(torch.zeros(2, 2), torch.tensor([[True, False], [False, False]]))


def test_entropy_is_a_share_of_what_the_legal_values_allow():
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [0, 1, 0], [1, 1, 0]], dtype=torch.bool)
    logits = torch.tensor([[0, 0, 0], [2, 2, 9], [5, 0, 5], [0, math.log(3), 0]])
    entropy = MaskedCategorical(logits, mask).entropy()
    assert entropy.tolist() == pytest.approx([1, 1, 0, 0.8113], abs=1e-4)


def test_masking_holds_in_half_precision():
    distribution = MaskedCategorical(
        torch.tensor([60.0, -60.0]).half(), torch.tensor([False, True])
    )
    assert distribution.log_probs.isfinite().all()
    assert (distribution.mode(), distribution.entropy()) == (1, 0)


@given(st.integers(0, 2**32), st.booleans())
def test_every_chosen_action_is_legal(seed, deterministic):
    torch.manual_seed(seed)
    legal = torch.rand(200, 6, 3) < 0.3
    legal[:, 0] = True
    pick = MaskedCategorical.mode if deterministic else MaskedCategorical.sample
    choice = network().choose(300 * torch.randn(200, 16), legal, lambda _, d: pick(d))
    assert legal[torch.arange(200), choice.indices[:, 0], choice.indices[:, 1]].all()


@pytest.mark.parametrize(
    ("action", "heads"),
    [
        (act("WAIT"), "op"),
        (germinate(), "op slot blueprint style tempo alpha_target"),
        (act("ADVANCE"), "op slot"),
        (act("SET_ALPHA_TARGET"), "op slot style alpha_target alpha_speed alpha_curve"),
        (act("FOSSILIZE"), "op slot"),
        (act("PRUNE"), "op slot alpha_speed alpha_curve"),
    ],
)
def test_only_heads_that_count_enter_the_log_probability_and_entropy(action, heads):
    choice = network().replay(torch.randn(16), ALL_LEGAL, torch.tensor(SPACE.encode(action)))
    for values in (choice.log_probs, choice.entropies):
        assert [head for head, value in zip(HEADS, values, strict=True) if value] == heads.split()


def test_the_style_is_fixed_where_it_does_not_count():
    action = SPACE.decode([list(LifecycleOp).index(LifecycleOp.PRUNE), 2, 1, 3, 0, 0, 1, 0])
    assert action == act("PRUNE", "late", alpha_speed=3)
    assert action.style is BlendStyle.SIGMOID_ADD


def test_the_initial_weights():
    net = network()
    for layer, gain in ((net.op_head, 0.01), (net.slot_head.logits, 0.01), (net.value_head[-1], 1)):
        assert torch.allclose(torch.linalg.svdvals(layer.weight), torch.tensor(float(gain)))
    biases = (net.lstm.bias_ih_l0 + net.lstm.bias_hh_l0).view(4, 16)
    assert biases.mean(1).tolist() == [0, 1, 0, 0]


def test_the_normaliser_matches_the_statistics_of_all_that_it_has_seen():
    batches = [3 * torch.randn(size, 4) + size for size in (1, 7, 30)]
    normalizer = RunningMeanStd(4)
    for batch in batches:
        normalizer.update(batch)
    assert torch.allclose(normalizer.mean, torch.cat(batches).mean(0))
    assert torch.allclose(normalizer.var, torch.cat(batches).var(0, correction=0))
