from dataclasses import replace
from functools import partial

import pytest

from esper.kasmina.calls import prediction_of
from esper.kasmina.model import count_params
from esper.tamiyo.policy_file import save_policy
from esper.tamiyo.slotwise.fit import SlotwiseFit
from esper.tasks.custom import Pairs
from experiments.slotwise.ranking import RankedTamiyo
from experiments.zoo import growing, models, rivals, score
from experiments.zoo.board import Board, always
from experiments.zoo.data import load
from experiments.zoo.entries import CHOOSING, FRESH, ZOO, Entry
from experiments.zoo.shuffling import Watched
from tests.support import needs_data

TOYS = {
    "narrow": Entry("digits", partial(models.mlp, width=4, layers=2), 6),
    "cnn": Entry("digits", partial(models.vgg, widths=[4, 4]), 2),
    "wide": Entry("digits", partial(models.mlp, width=32, layers=3), 3),
}


@pytest.fixture(autouse=True)
def short_episodes(monkeypatch):
    for module in (growing, rivals):
        monkeypatch.setattr(module, "STEPS", 2)


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("name", [*ZOO, *FRESH, *CHOOSING])
def test_each_model_of_the_zoo_grows_and_has_a_wider_and_a_deeper_rival(name):
    entry = (ZOO | FRESH | CHOOSING)[name]._replace(batches_per_step=4)
    sizes = {}, *rivals.RESIZED.values()
    own, *others = (count_params(growing.built(entry, **size)) for size in sizes)
    assert min(others) > own
    grown = growing.trained(entry, "random", rng_seed=0)
    some = load(entry.data).choosing[:50]
    guessed = prediction_of(grown.model.eval()(some.inputs)).argmax(-1)
    assert growing.accuracy(grown.model, Pairs(some.inputs, guessed)) == 100
    assert grown.history[-1].train_flops <= 1.01 * grown.history[-1].twin_flops


def test_a_score_is_kept_until_the_models_budget_changes(tmp_path):
    board = Board({"wide": TOYS["wide"]}, "choosing", 2, tmp_path)
    each = (growing.trained(TOYS["wide"], "never", seed).model for seed in (0, 1))
    mean = sum(growing.accuracy(model, load("digits").choosing) for model in each) / 2
    assert board.twins() == [pytest.approx(mean)]
    assert board.gains(always("never", "no such policy")) == [0]
    longer = Board({"wide": TOYS["wide"]._replace(batches_per_step=60)}, "choosing", 2, tmp_path)
    assert longer.twins()[0] > mean + 10


def test_the_fixed_recipe_grows_the_best_legal_seeds_at_its_steps():
    ranking = {
        "mlp in the first cnn slot, alone": 9,
        "norm in the last mlp slot, alone": 3,
        "mlp in the first mlp slot, alone": 2,
        "mlp in the last mlp slot, beside another": 2,
        "mlp_small in the first mlp slot, beside another": 1,
    }
    for steps, expected in [(range(2), ["norm@late", "mlp_small@early"]), (range(0), [])]:
        history = growing.trained(TOYS["wide"], RankedTamiyo(ranking, steps), 0).history
        grown = [each.action for each in history if each.action["op"] == "GERMINATE"]
        assert [f"{each['blueprint']}@{each['slot']}" for each in grown] == expected


def test_each_topology_has_its_rival_tuned_on_its_own_models(tmp_path):
    def tune(board, topology):
        return always(f"{topology}: {' '.join(board.entries)}", "never")

    rival = rivals.by_topology(Board(TOYS, "choosing", 3, tmp_path), tune)
    assert [rival(TOYS[name]).key for name in ("wide", "cnn")] == ["mlp: narrow wide", "cnn: cnn"]


def test_a_shuffled_policy_sees_another_models_slots(tmp_path, monkeypatch):
    monkeypatch.setattr(growing, "STEPS", 4)  # in fewer the policy would consider no seed
    fit = SlotwiseFit(memory_size=8)
    network = fit.new_network()
    network.is_fitted.fill_(True)  # so that it says what it passed over
    save_policy(network, fit, tmp_path)

    def played(name, donor=None):
        policy = Watched(str(tmp_path / "policy.pt"), growing.sites_of(TOYS[name]), donor)
        reason = growing.trained(TOYS[name], policy, 0).history[0].reason
        return reason.split("paying for")[1], policy.observations

    narrows_reason, observations = played("narrow")
    assert played("wide", observations)[0] == narrows_reason != played("wide")[0]


def test_a_shuffled_policy_starts_at_the_other_models_size():
    big = Entry("digits", partial(models.mlp, width=512, layers=3), 3)
    sites = growing.sites_of(big)
    honest = Watched("pretrained", sites)
    own = growing.trained(big, honest, 0).history[0].rung
    assert own == growing.trained(big, "pretrained", 0).history[0].rung > 1
    misled = Watched("pretrained", sites, replace(honest.observations, start=1))
    assert honest.observations.start == own
    assert growing.trained(big, misled, 0).history[0].rung == 1


@pytest.mark.parametrize(("helps", "idle"), [("deeper", "searched"), ("searched", "deeper")])
def test_the_table_has_leads_the_worst_model_and_the_sound_ones(helps, idle, tmp_path, capsys):
    gains = {"hers": [3, -1, 1], "wider": [2, 0, 0], helps: [0, 0.4, 0.6], idle: [0, 0, 0]}
    score.print_scores(Board(TOYS, "choosing", 1, tmp_path), gains)
    said = capsys.readouterr().out
    assert "| worst |  | -1.0 | +0.0 | +0.0 | +0.0 |" in said and said.endswith("sound: cnn\n")
    assert "| the first's lead |  |  | +0.33 [" in said
