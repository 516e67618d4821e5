"""The rule picks a size from the budget, and `esper.subnetwork` hands it to any trainer."""

import pickle
from dataclasses import replace

import pytest
import torch

import esper
from esper.kasmina.subnetwork.proof import Prover
from esper.tamiyo.sizing import starting_rung
from tests.subnetwork.models import IMAGES, TOKENS, answer, language_model, resnet, train_a_little
from tests.support import same_state


def ladder(examples, tokens=1, epoch=None, overhead=0.0):
    """Seven rungs, from a million parameters down."""

    def rung(cost):
        bought = examples / cost
        purchases = bought / 32, bought, bought * tokens, epoch and bought / epoch
        return esper.Rung("", round(1e6 * cost), cost, max(cost, overhead), *purchases)

    return [rung(0.5**n) for n in range(7)]


@pytest.mark.parametrize(
    ("rungs", "start"),
    [
        (ladder(1e6), 0),
        (ladder(6e4), 2),
        (ladder(10), 6),
        (ladder(1e4, tokens=256), 1),
        (ladder(1e4, epoch=1e3), 1),  # where it has its twenty epochs
        (ladder(10, overhead=0.5), 2),  # below which a batch takes no less time
    ],
)
def test_the_rule_starts_with_the_largest_size_that_the_budget_feeds(rungs, start):
    assert starting_rung(rungs) == start


def test_under_a_time_limit_a_size_must_be_quicker_to_get_more_data():
    rungs = ladder(6e4)
    stuck = [replace(each, time=1.0, batches=rungs[0].batches, examples=6e4) for each in rungs]
    assert starting_rung([replace(each, targets=6e4) for each in stuck]) == 0


def test_a_subnetwork_trains_anywhere_and_goes_back_into_the_whole(capsys):
    model = resnet()
    before = {key: each.clone() for key, each in model.state_dict().items()}
    chosen = esper.subnetwork(model, IMAGES, train_examples=2000, batch_size=128)
    assert "2,000 examples of the whole model pay for" in " ".join(capsys.readouterr().out.split())
    assert chosen.flops_ratio < 0.3 and b"esper" not in pickle.dumps(chosen.model)
    train_a_little(chosen.model, IMAGES)
    plain = resnet()
    plain.load_state_dict(chosen.to_full().state_dict(), strict=True)
    assert torch.allclose(answer(plain, IMAGES), answer(chosen.model, IMAGES), atol=1e-4)
    assert same_state(chosen.to_full(chosen.model.state_dict()), chosen.to_full())
    assert all(map(torch.equal, before.values(), model.state_dict().values()))
    with pytest.raises(esper.ConfigError, match="not the subnetwork's weights"):
        chosen.to_full(before)


def test_the_whole_language_model_keeps_its_configuration():
    model = language_model("llama", intermediate_size=96)
    chosen = esper.subnetwork(model, {"input_ids": TOKENS}, train_examples=500, batch_size=512)
    assert chosen.model.config.num_hidden_layers < chosen.to_full().config.num_hidden_layers == 4


@pytest.mark.parametrize("budget", [{"train_examples": 1e7}, {"dataset_size": 50}])
def test_a_budget_that_suits_the_model_gets_all_of_it(budget):
    model = resnet()
    chosen = esper.subnetwork(model, IMAGES, **{"train_examples": 2000} | budget)
    assert chosen.flops_ratio == 1 and same_state(chosen.to_full(), model)


@pytest.mark.parametrize("budget", [0, -1, "many", None, float("nan")])
def test_a_bad_budget_is_named(budget):
    with pytest.raises(esper.ConfigError, match="train_examples must be"):
        esper.subnetwork(resnet(), IMAGES, train_examples=budget)


def test_the_ladder_is_proved_only_as_far_as_the_rule_reads_it(monkeypatch):
    def proofs(train_examples):
        sizes.clear()
        esper.subnetwork(resnet(), IMAGES, train_examples=train_examples, quiet=True)
        return len(sizes)

    sizes, measured = [], Prover.measured
    monkeypatch.setattr(Prover, "measured", lambda *given: sizes.append(1) or measured(*given))
    params = sum(each.numel() for each in resnet().parameters())
    assert 0 == proofs(params) < proofs(0.7 * params) < proofs(params / 1000)
