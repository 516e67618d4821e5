import copy
from dataclasses import replace
from functools import partial
from itertools import chain, repeat

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper
from esper import ConfigError
from esper.evaluation.paired_scores import PairedScores
from esper.evaluation.uncertainty import over_examples, over_pairs, over_twins
from esper.kasmina.model import count_params
from esper.tolaria.training_run import TrainingRun
from tests.support import UsersNet, digit_loaders, germinate, same_state, write_recipe

X = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
TEST = list(digit_loaders(50)[0])[:2]


@pytest.fixture
def grow(tmp_path):
    model, recipe = UsersNet(), write_recipe(tmp_path / "recipe.yaml", germinate("late"))
    usual = {"episode_length": 5, "batches_per_step": 4, "policy": recipe, "quiet": True}
    usual |= {"restore_best": False, "optimizer": partial(torch.optim.AdamW, lr=0.01)}
    usual["test_loader"] = TEST

    def grow_with(loaders=None, **options):
        return esper.grow(model, *(loaders or digit_loaders()), **usual | options)

    return grow_with


def linear(noise, outputs=3):
    """It reads the right answer off its inputs, but for the noise."""
    layer = nn.Linear(4, outputs, bias=False)
    layer.weight.data = torch.eye(4)[:outputs]
    layer.weight.data[0, 3] = noise
    return layer


def shuffled(targets=Y):
    return DataLoader(TensorDataset(X, targets), 64, shuffle=True)


def macro_f1(logits, targets):
    return f1_score(targets, logits.argmax(1), average="macro")


def test_the_twin_gets_the_same_compute_and_the_verdict_takes_three_lines(grow, capsys):
    result, alone = grow(compare=True, quiet=False), grow()
    found = result.comparison
    assert alone.comparison is None and same_state(alone.model, result.model)
    assert found.grown.train_flops == pytest.approx(found.ungrown.train_flops, rel=0.01)
    assert found.grown.score == pytest.approx(result.test.quality) and found.split == "test"
    assert (found.grown.params, found.ungrown.params) == (count_params(result.model), 1456)
    assert found.grown.flops > found.ungrown.flops > 0 < found.ungrown.latency
    lines = capsys.readouterr().out.splitlines()[-3:]
    assert lines == str(found).splitlines() and max(map(len, lines)) <= 100
    assert lines[0].startswith("For the same compute") and lines[2].count("trained in") == 2
    assert found.grown.seconds > 0 < found.ungrown.seconds
    assert result.best is (result.model if found.keep == "grown" else found.ungrown.model)
    assert alone.best is alone.model


def test_the_twin_starts_from_the_same_weights_and_gets_the_same_batches(grow):
    gradients = []

    def optimizer(parameters):
        sgd, norms = torch.optim.SGD(parameters, lr=0.01), []
        gradients.append(norms)
        sgd.register_step_pre_hook(lambda *_: norms.append(parameters[0].grad.norm().item()))
        return sgd

    grow(compare=True, optimizer=optimizer, schedule=lambda _: 1)
    grown, twin, *_ = gradients
    assert grown[:2] == twin[:2] and grown[0] != grown[1]


def test_minutes_that_are_only_a_limit_do_not_make_it_a_verdict_at_equal_time(grow):
    assert str(grow(compare=True, minutes=60).comparison).startswith("For the same compute")


def test_two_models_that_tie_with_different_answers_are_not_called_alike():
    first, second = linear(1.0), linear(-1.0)
    mirrored = [(X, Y), (X * torch.tensor([1, 1, 1, -1]), Y)]
    found = esper.compare(first, second, mirrored)
    assert found.diff == 0 and "neither model is clearly better" in str(found)


def test_no_twin_is_trained_if_nothing_grew(grow):
    built = []
    optimizer = lambda each: built.append(each) or torch.optim.AdamW(each)  # noqa: E731
    result = grow(policy="never", compare=5, optimizer=optimizer)
    assert len(built) == 1 and result.comparison.diff == 0 and result.comparison.winner is None
    assert result.best.host is result.model.host and "no twin" in str(result.comparison)


def test_with_the_default_optimizer_the_twin_gets_the_best_of_three_rates(grow, monkeypatch):
    runs, finish = [], TrainingRun.finish
    monkeypatch.setattr(TrainingRun, "finish", lambda run: runs.append(run) or finish(run))
    found = grow(compare=True, optimizer=None, batches_per_step=16).comparison
    grown, twins = runs[0], runs[1:4]
    factors = [twin.plan.optimizer.lr / grown.plan.optimizer.lr for twin in twins]
    assert factors == pytest.approx([1, 1 / 3, 3])
    scores = [twin.history[-1].val_quality for twin in twins]
    assert len(set(scores)) > 1
    assert found.ungrown.model.host is twins[scores.index(max(scores))].host
    assert found.ungrown.train_flops == pytest.approx(found.grown.train_flops, rel=0.01)


@pytest.mark.parametrize("batch_size", [64, 10, 1])
def test_without_test_data_the_verdict_is_made_on_examples_that_no_step_saw(grow, batch_size):
    images, labels = digit_loaders()[1].dataset.tensors
    scored = []

    def metric(_logits, targets):
        scored.append(targets[:, 1].tolist())
        return 0.0

    def loss(logits, targets):
        return F.cross_entropy(logits, targets[:, 0])

    numbered = TensorDataset(images, torch.stack([labels, torch.arange(64)], 1))
    loaders = DataLoader(numbered, 16), DataLoader(numbered, batch_size, shuffle=True)
    options = {"loss": loss, "metric": metric, "higher_is_better": True, "episode_length": 2}
    found = grow(loaders, compare=True, test_loader=None, **options).comparison
    watched = set(scored[0])
    held_back = set(next(each for each in scored if set(each) != watched))
    assert set(scored[1]) == set(scored[2]) == watched and len(watched) == len(held_back) == 32
    assert watched.isdisjoint(held_back) and found.split == "held-out"


def test_one_pair_names_no_winner_that_the_twins_own_luck_explains():
    deviations = (torch.randn(400) * 0.1).tolist()
    pair = PairedScores((82.0, 80.0), deviations, 400, "examples")
    assert over_examples(pair).margin < over_twins(pair, [80.0, 80.1, 79.9]).margin < pair.diff
    assert over_twins(pair, [80.0, 81.5, 78.8]).margin > pair.diff


def test_more_pairs_do_not_average_away_the_luck_of_the_examples():
    deviations = torch.randn(100).tolist()
    pairs = [PairedScores((51.0 + n / 100, 50.0), deviations, 100, "examples") for n in range(5)]
    assert over_pairs(pairs).margin == pytest.approx(over_examples(pairs[0]).margin, rel=0.01)
    exact = [replace(pair, deviations=[0.0] * 100) for pair in pairs]
    interval = stats.ttest_1samp([pair.diff for pair in exact], 0).confidence_interval()
    assert over_pairs(exact).margin == pytest.approx((interval.high - interval.low) / 2)


def test_a_lead_on_the_examples_is_checked_against_two_more_twins(grow):
    """The host's own optimizer does nothing, so only the seed can learn."""
    still = partial(torch.optim.SGD, lr=0.0)
    options = {"optimizer": still, "seed_optimizer": partial(torch.optim.AdamW, lr=0.03)}
    result = grow(compare=True, batches_per_step=20, **options)
    assert result.comparison.over == "3 runs of the twin and 100 examples"
    assert result.comparison.winner == "grown" and result.best is result.model


@pytest.mark.parametrize("batches_per_step", [4, None])
def test_where_seeds_cost_extra_the_twin_trains_longer_and_its_rate_falls(grow, batches_per_step):
    rates = []

    def optimizer(parameters):
        rates.append(own := [])
        sgd = torch.optim.SGD(parameters, lr=0.01)
        sgd.register_step_pre_hook(lambda *_: own.append(sgd.param_groups[0]["lr"]))
        return sgd

    options = {"optimizer": optimizer, "batches_per_step": batches_per_step, "budget": "batches"}
    found = grow(compare=True, **options).comparison
    grown, twin, *_ = (each for each in rates if each)
    assert len(twin) > 1.2 * len(grown) and max(twin[-1], grown[-1]) < max(grown) / 8
    assert found.ungrown.train_flops == pytest.approx(found.grown.train_flops, rel=0.01)


def test_a_twin_stops_where_a_callback_stopped_the_growth(grow):
    def stop(record):
        if record.step == 2:
            raise esper.StopRun("enough")

    result = grow(compare=True, callbacks=[stop])
    found, curves = result.comparison, result.plot().axes[1].lines
    assert [len(line.get_ydata()) for line in curves[-2:]] == [3, 3]
    assert found.ungrown.train_flops == pytest.approx(found.grown.train_flops, rel=0.1)


def test_a_twin_that_diverges_is_owned_up_to_and_loses_no_result(grow):
    rates = chain([0.01], repeat(1e30))
    result = grow(compare=True, optimizer=lambda each: torch.optim.SGD(each, lr=next(rates)))
    assert (result.comparison.grown.diverged, result.comparison.ungrown.diverged) == (0, 5)
    assert str(result.comparison).endswith("diverged in 5 steps.")


def test_several_pairs_give_an_interval_over_runs_and_examples(grow):
    result = grow(compare=3, seed=4)
    found = result.comparison
    over_runs = stats.ttest_1samp(found.diffs, 0)
    standard_error = found.diff / over_runs.statistic
    assert found.ci[1] - found.diff > 1.96 * standard_error > 0
    assert found.diff == pytest.approx(found.grown.score - found.ungrown.score)
    assert same_state(result.model, grow(seed=4).model)
    assert found.over == "3 pairs of runs and 100 examples"
    in_order = [list(each) for each in digit_loaders()]
    assert len(set(grow(in_order, compare=3).comparison.diffs)) > 1


def test_the_interval_is_paired_over_the_examples_even_if_they_are_shuffled():
    good, poor = linear(0.2), linear(1.0)
    right = [100.0 * (model(X).argmax(1) == Y).numpy() for model in (good, poor)]
    found = esper.compare(good, poor, shuffled())
    assert found.ci == pytest.approx(tuple(stats.ttest_rel(*right).confidence_interval()))
    assert (found.winner, found.over) == ("grown", "300 examples") and good.training
    assert "same compute" not in str(found) and f"{right[0].mean():.2f}% grown" in str(found)
    assert "one run each" in str(found)
    assert "2.00× the compute" in str(esper.compare(good, poor, shuffled(), train_flops=(2, 1)))
    losing = esper.compare(poor, good, shuffled())
    assert losing.winner == "ungrown" and "ungrown model is better, and the one to" in str(losing)
    alike = esper.compare(good, copy.deepcopy(good), shuffled())
    assert alike.winner is None and "nothing grew" in str(alike)
    alone = esper.compare(good, poor, [(X[:1], Y[:1])])
    assert alone.winner is alone.to_dict()["ci"] is None and "too little data" in str(alone)


def test_a_lower_loss_wins_and_one_that_is_no_mean_is_paired_over_batches():
    good, poor, targets = linear(0.2, 1), linear(1.0, 1), X[:, :1]
    errors = [(model(X) - targets).square().detach().flatten() for model in (good, poor)]
    found = esper.compare(good, poor, shuffled(targets))
    assert found.ci == pytest.approx(tuple(stats.ttest_rel(*errors).confidence_interval()), 1e-4)
    assert found.winner == "grown" and found.diff < 0
    root = esper.compare(good, poor, shuffled(targets), loss=lambda o, y: F.mse_loss(o, y).sqrt())
    assert root.over == "5 batches"


def test_tokens_count_alike_in_long_and_short_examples():
    first, second, tokens = nn.Embedding(5, 5), nn.Embedding(5, 5), torch.randint(5, (40, 6))
    targets = tokens.masked_fill(torch.arange(6) >= torch.arange(40)[:, None] % 7, -100)
    found = esper.compare(first, second, zip(tokens.split(16), targets.split(16), strict=True))
    expected = F.cross_entropy(first(tokens).flatten(0, 1), targets.flatten()).item()
    assert found.grown.score == pytest.approx(expected) and found.over == "40 examples"


def test_a_metric_decides_in_its_own_direction_with_a_bootstrapped_interval():
    def errors(logits, targets):
        return 100 * (logits.argmax(1) != targets).float().mean()

    models = linear(0.2), linear(1.0)
    by_accuracy = esper.compare(*models, shuffled())
    found = esper.compare(*models, shuffled(), metric=errors, higher_is_better=False)
    assert (found.measure, found.winner) == ("errors", "grown") and "% grown" not in str(found)
    assert (-found.ci[1], -found.ci[0]) == pytest.approx(by_accuracy.ci, abs=1)


def test_a_metric_is_taken_over_the_whole_split_in_every_step(grow, capsys):
    result = grow(metric=macro_f1, higher_is_better=True, quiet=False)
    images, labels = digit_loaders()[1].dataset.tensors
    expected = macro_f1(result.model(images), labels)
    assert result.history[-1].val_metric == expected
    assert f"macro_f1 {expected:.4g}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_torchmetrics_metric_brings_its_direction_and_is_left_as_it_was(grow):
    from torchmetrics import AUROC, MeanAbsoluteError

    metric = AUROC("multiclass", num_classes=10)
    result = grow(metric=metric, compare=True, test_loader=digit_loaders()[1])
    assert not metric.update_called
    images, labels = digit_loaders()[1].dataset.tensors
    expected = pytest.approx(metric(result.model(images), labels).item())
    assert result.history[-1].val_metric == expected == result.comparison.grown.score
    models = linear(0.2, 1), linear(1.0, 1)
    found = esper.compare(*models, shuffled(X[:, 0]), metric=MeanAbsoluteError())
    assert found.winner == "grown" and found.diff < 0


def test_a_result_draws_itself_and_shows_itself_in_a_notebook(grow, tmp_path):
    metric = lambda logits, targets: logits.std()  # noqa: E731
    metric.__name__ = "<b>mine"
    result = grow(
        compare=True, metric=metric, higher_is_better=True, test_loader=digit_loaders()[1]
    )
    curves = {line.get_label(): line.get_ydata() for line in result.plot().axes[1].lines}
    assert list(curves["host"]) == [record.val_metric for record in result.history]
    assert curves["ungrown twin"][-1] == result.comparison.ungrown.score != curves["host"][-1]
    page = result._repr_html_()
    assert "data:image/png" in page and "conv_light" in page and "&lt;b&gt;mine" in page
    assert len(grow().plot(tmp_path / "new/episode.svg").axes[1].get_legend().texts) == 1
    assert "<svg" in (tmp_path / "new/episode.svg").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compare": -1}, "compare must be"),
        ({"compare": "yes"}, "compare must be"),
        ({"compare": True, "loaders": list(map(iter, digit_loaders()))}, "can start again"),
        ({"metric": macro_f1}, "which way the metric points"),
        ({"metric": "f1"}, "metric must be a function"),
        ({"higher_is_better": True}, "none is given"),
        (
            {"metric": partial(F.cross_entropy, reduction="none"), "higher_is_better": False},
            "one n",
        ),
    ],
)
def test_what_cannot_be_compared_is_refused(grow, options, message):
    with pytest.raises(ConfigError, match=message):
        grow(**options)
