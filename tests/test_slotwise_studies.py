"""The studies of the slotwise policy measure what they say."""

import math

import pytest
import torch

import esper
from esper.simic.fitting import examples_of
from esper.simic.fork_files import forked_hosts
from esper.tamiyo.policy_file import read_policy
from experiments.kept import read_kept
from experiments.slotwise import features, probes, runs, showcase, stages
from experiments.slotwise.showcase import Network
from experiments.zoo import rivals, score
from experiments.zoo.board import Board, always
from tests.simic.test_slotwise import FORKED
from tests.support import needs_data, tiny_config
from tests.test_zoo import TOYS


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    config = tiny_config(**FORKED | {"n_envs": 4})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("esper.simic.fitting.UPDATES", 50)
        return esper.train(config, run_dir=tmp_path_factory.mktemp("run"), quiet=True).run_dir


def test_probes_tell_what_would_explain_a_gradient():
    torch.manual_seed(0)
    h = torch.randn(256, 4, 6)

    def found(gradients):
        return dict(zip(probes.PROBES, probes.measure(h, gradients), strict=True))

    noise, linear, bent = found(torch.randn_like(h)), found(-h), found(h.abs())
    placed = found((h[:, :1] - h[:, 1:2]).expand_as(h))
    assert max(abs(noise[name]) for name in probes.PROBES[3:]) < 0.05
    assert linear["linear"] > 0.9 and bent["nonlinear"] > 0.05 > abs(bent["linear"])
    assert placed["placed"] > 0.3 > 0.05 > abs(placed["pooled"])
    h[..., :3] = 0
    assert found(h)["dead"] == 0.5 and found(h)["rank"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
def test_probes_are_taken_in_the_very_states_that_were_forked(run, monkeypatch):
    seen, tapped = [], probes._tapped
    monkeypatch.setattr(probes, "_tapped", lambda own: seen.append(own.state) or tapped(own))
    scenario, forks = runs.scenario_of(run), runs.forks_of(run)[0]
    steps = [len(fork.states) - 1 for fork in forks]
    list(probes.probes_at(scenario.setup, forked_hosts(scenario.config)["host_0"], steps))
    assert len(forks) == 2
    assert [each.signals for each in seen] == [fork.states[-1].signals for fork in forks]


@pytest.mark.slow
def test_no_chooser_beats_hindsight(run, monkeypatch, capsys):
    monkeypatch.setattr("esper.simic.fitting.UPDATES", 25)
    monkeypatch.setattr(features, "GROUPS", {"widths": ("channels",)})
    features.main(run)
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "[" in line]
    gains = [float(row[1].split()[0]) for row in rows]
    assert len(gains) == 6 and max(gains) == gains[-1] > 0


@pytest.mark.slow
def test_the_policy_before_ppo_expects_the_same_and_has_other_heads(run, capsys):
    saved = read_policy(run)
    before, examples = stages.before_ppo(saved), examples_of(runs.forks_of(run)[0], saved.fit, 0)
    seen = examples[0].observations[None]
    assert torch.equal(before(seen)[0].gains, saved.network(seen)[0].gains)
    assert not torch.equal(before.op_head.bias, saved.network.op_head.bias)
    stages.main(run, hosts=2)
    assert capsys.readouterr().out.count("[") == 3


@pytest.mark.slow
@pytest.mark.parametrize("name", ["recipe", "heuristic"])
def test_a_tuned_rival_is_the_best_of_all_that_were_tried(name, run, tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.zoo.growing.STEPS", 5)
    monkeypatch.setattr(score, "CHOOSING", {"cnn": TOYS["cnn"]})
    board = Board(score.CHOOSING, "choosing", 1, tmp_path)
    if name == "recipe":
        (own,) = board.scores(score.contestant(name, board, run / "forks"))
    else:
        rival = always("the best", rivals.best_heuristic(board, "cnn"))
        (own,) = Board(score.CHOOSING, "choosing", 1, tmp_path / "again").scores(rival)
    tried = read_kept(tmp_path / "choosing.json")
    assert own == max(score for key, score in tried.items() if not key.endswith("never"))
    assert len(tried) > len(rivals.RECIPE_STEPS)


@pytest.mark.slow
def test_a_models_own_search_is_scored_on_rng_seeds_that_it_never_saw(tmp_path, monkeypatch):
    monkeypatch.setattr("experiments.zoo.growing.STEPS", 5)
    board = Board({"cnn": TOYS["cnn"]}, "test", 1, tmp_path)
    board.scores(score.contestant("searched", board, tmp_path))
    tried, (tested,) = read_kept(tmp_path / "choosing.json"), read_kept(tmp_path / "test.json")
    assert tested.replace("seed 0", "seed 1") == max(tried, key=tried.get)
    assert all("seed 1" in key for key in tried) and len(set(tried.values())) > 4


def test_the_showcase_climbs_to_the_best_network_at_each_budget(tmp_path, monkeypatch):
    def accuracy(network, tflop, host):
        return -abs(network.width - 2 * tflop) - abs(network.depth - 4) - abs(network.lr - 0.4)

    monkeypatch.setattr(showcase, "accuracy", accuracy)
    found = showcase.climbed(Network(width=8), showcase.other_shapes, tmp_path / "scores.json")
    assert found == [Network(width, 4, 0.4) for width in (4, 4, 8, 32)]


def test_the_showcase_climbs_on_from_a_rival_that_beats_it(tmp_path, monkeypatch):
    by_width = {4: 2, 6: 1, 8: 0, 12: 0, 16: 3, 24: 4, 32: 0}
    monkeypatch.setattr(showcase, "accuracy", lambda network, *_: by_width[network.width])
    rivals = [Network(width) for width in (8, 8, 8, 16)]
    found = showcase.climbed(Network(width=6), showcase.other_shapes, tmp_path / "scores", rivals)
    assert [network.width for network in found] == [4, 4, 4, 24]


def test_compute_saved_is_read_between_the_budgets():
    own, rival = [40, 60, 65, 95], [50, 60, 70, 80]  # at 0.25, 1, 4 and 16 TFLOP
    assert showcase.savings(own, rival) == pytest.approx([math.nan, 0, -1, 0.5], nan_ok=True)


@pytest.mark.slow
@needs_data
def test_every_network_of_the_showcase_spends_its_budget(monkeypatch):
    traces, run_episodes = [], showcase.run_episodes
    monkeypatch.setattr(
        showcase, "run_episodes", lambda *given: traces.extend(run_episodes(*given)) or traces[-1:]
    )
    for network in (Network(policy="random"), Network(is_resnet=True)):
        showcase.accuracy(network, 0.02, None)
    assert [trace.train_flops for trace in traces] == pytest.approx([2e10] * 2, rel=0.01)
    assert len(traces[0].states[0].reports) == 6 and traces[1].params == 78_042
