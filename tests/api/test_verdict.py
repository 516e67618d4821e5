import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from sklearn.metrics import f1_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper
from esper import ConfigError
from esper.kasmina.model import count_params
from tests.support import UsersNet, digit_loaders, germinate, same_state, write_recipe

X = torch.randn(300, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)


@pytest.fixture
def grow(tmp_path):
    model, recipe = UsersNet(), write_recipe(tmp_path / "recipe.yaml", germinate("late"))
    usual = {"episode_length": 5, "batches_per_step": 4, "policy": recipe, "quiet": True}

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


def test_under_a_compute_budget_the_twin_is_the_run_that_never_grows(grow, capsys):
    result = grow(budget="compute", compare=True, quiet=False)
    found, alone = result.comparison, grow(budget="compute")
    assert alone.comparison is None and same_state(alone.model, result.model)
    assert same_state(found.ungrown.model, grow(budget="compute", policy="never").model)
    assert found.grown.train_flops == pytest.approx(found.ungrown.train_flops, rel=0.01)
    assert found.grown.score == pytest.approx(result.history[-1].val_quality)
    assert (found.grown.params, found.ungrown.params) == (count_params(result.model), 1456)
    assert found.grown.flops > found.ungrown.flops > 0 < found.ungrown.latency
    assert capsys.readouterr().out.splitlines()[-1] == str(found)
    assert str(found).startswith("For the same compute") and "luck of the seed" in str(found)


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
    grown, twin = (each for each in rates if each)
    assert len(twin) > 1.2 * len(grown) and twin[-1] == grown[-1] < grown[0] / 4
    assert found.ungrown.train_flops == pytest.approx(found.grown.train_flops, rel=0.03)


def test_a_twin_stops_where_a_callback_stopped_the_growth(grow):
    def stop(record):
        if record.step == 2:
            raise esper.StopRun("enough")

    found = grow(compare=True, budget="compute", callbacks=[stop]).comparison
    ungrown = grow(policy="never", callbacks=[stop])
    assert same_state(found.ungrown.model, ungrown.model) and len(ungrown.history) == 3


def test_a_twin_that_diverges_is_owned_up_to_and_loses_no_result(grow):
    rates = iter([0.01, 1e30])
    result = grow(compare=True, optimizer=lambda each: torch.optim.SGD(each, lr=next(rates)))
    assert (result.comparison.grown.diverged, result.comparison.ungrown.diverged) == (0, 5)
    assert "though the ungrown model diverged in 5 of its steps" in str(result.comparison)


def test_several_pairs_give_the_interval_over_runs(grow):
    result, later = grow(compare=3, seed=4), grow(compare=True, seed=6).comparison
    found = result.comparison
    assert found.diffs[2] == later.diff and len(set(found.diffs)) > 1
    assert found.ci == pytest.approx(tuple(stats.ttest_1samp(found.diffs, 0).confidence_interval()))
    assert found.diff == pytest.approx(found.grown.score - found.ungrown.score)
    assert same_state(result.model, grow(seed=4).model)
    assert "3 pairs of runs" in str(found) and "luck" not in str(found)
    in_order = [list(each)[:2] for each in digit_loaders()]
    assert "every twin scored" in str(grow(in_order, compare=2, episode_length=1).comparison)


def test_the_interval_is_paired_over_the_examples_even_if_they_are_shuffled():
    good, poor = linear(0.2), linear(1.0)
    right = [100.0 * (model(X).argmax(1) == Y).numpy() for model in (good, poor)]
    found = esper.compare(good, poor, shuffled())
    assert found.ci == pytest.approx(tuple(stats.ttest_rel(*right).confidence_interval()))
    assert (found.winner, found.over) == ("grown", "300 examples") and good.training
    assert "same compute" not in str(found) and f"{right[0].mean():.2f}% grown" in str(found)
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
    result = grow(metric=metric, compare=True)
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
    result = grow(compare=True, metric=metric, higher_is_better=True)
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
