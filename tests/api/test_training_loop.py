"""What `grow` does as a trainer: its budget, schedule, precision, clipping and best weights."""

from functools import partial
from itertools import count, pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import esper
from tests.support import germinate, same_state, write_recipe

X = torch.randn(200, 6, generator=torch.Generator().manual_seed(0))
Y = X[:, :3].argmax(1)
VALIDATION = [(X[100:], Y[100:])]
adamw = partial(torch.optim.AdamW, lr=0.01)


def mlp(outputs=3):
    return nn.Sequential(nn.Sequential(nn.Linear(6, 8), nn.ReLU()), nn.Linear(8, outputs))


def loader(size=100, batch_size=8):
    return DataLoader(TensorDataset(X[:size], Y[:size]), batch_size, shuffle=True)


def grow(model=None, train=None, validation=VALIDATION, **options):
    usual = {"policy": "never", "optimizer": adamw, "quiet": True}
    return esper.grow(model or mlp(), train or loader(), validation, **usual | options)


def training_sizes(model):
    """The size of each batch that the model, or a copy of it, goes on to train on."""
    sizes = []
    model.register_forward_pre_hook(
        lambda m, args: sizes.append(len(args[0])) if m.training else None
    )
    return sizes


def recording(values, of):
    """An optimizer that notes something of itself before each update."""

    def optimizer(parameters):
        built = torch.optim.SGD(parameters, lr=0.1)
        built.register_step_pre_hook(lambda *_: values.append(of(built.param_groups[0])))
        return built

    return optimizer


def stop(record):
    raise esper.StopRun


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        return ((X[:4], Y[:4]) for _ in (range(self.batches) if self.batches else count()))


@pytest.fixture
def recipe(tmp_path):
    return write_recipe(tmp_path / "recipe.yaml", germinate("late", "mlp"))


def test_epochs_are_passes_of_the_ungrown_model_and_a_grown_one_gets_the_same_flops(recipe, capsys):
    sizes = training_sizes(model := mlp())
    plain = grow(model, epochs=6, quiet=False)
    assert capsys.readouterr().out.startswith("Training for 6 epochs (78 batches).\n")
    assert sum(sizes) == 600 and len(plain.history) == 25
    grown = grow(model, epochs=6, policy=recipe)
    assert 0 < sum(sizes) - 600 < 300
    assert grown.history[-1].train_flops == pytest.approx(plain.history[-1].train_flops, rel=0.02)


@pytest.mark.parametrize(
    ("train", "length"),
    [
        (loader(), "61.5 epochs (800 batches)"),
        ([(X[:4], Y[:4])] * 300, "3 epochs (900 batches)"),
        (Stream(400), "3 epochs (1,200 batches)"),
        (Stream(None), "800 batches of an epoch whose length is unknown"),
    ],
)
def test_the_usual_length_is_three_epochs_or_800_batches(train, length, capsys):
    grow(train=train, quiet=False, callbacks=[stop])
    assert capsys.readouterr().out.startswith(f"Training for {length}.\n")


def test_the_trial_of_learning_rates_comes_out_of_the_budget():
    sizes = training_sizes(model := mlp())
    own = grow(model, loader(batch_size=10), epochs=30).history
    tried = grow(model, loader(batch_size=10), epochs=30, optimizer=None).history
    assert tried[-1].train_flops == pytest.approx(own[-1].train_flops, rel=0.01)
    assert tried[0].train_flops > 1.2 * own[0].train_flops
    assert sum(sizes) == pytest.approx(2 * 3000, rel=0.05)


@pytest.mark.parametrize("validation_seconds", [0.1, 4, 25])
def test_minutes_cover_training_validation_and_the_test(monkeypatch, validation_seconds):
    now, model, rates = [0.0], mlp(), []

    def tick(module, args):
        now[0] += validation_seconds if len(args[0]) == 100 else 0.5

    model.register_forward_pre_hook(tick)
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    optimizer = recording(rates, lambda group: group["lr"])
    result = grow(model, minutes=5, test_loader=VALIDATION, optimizer=optimizer)
    assert now[0] == pytest.approx(300, rel=0.05) and rates[-1] < max(rates) / 10
    assert (len(result.history) == 25) == (validation_seconds == 0.1)


def test_the_schedule_sets_the_rate_of_every_batch_by_the_share_that_is_spent(recipe):
    rates = []
    optimizer = recording(rates, lambda group: group["lr"])
    grow(train=loader(batch_size=10), epochs=2, optimizer=optimizer, schedule=lambda s: 1 - s)
    assert rates == pytest.approx([0.1 * (1 - (n + 0.5) / 20) for n in range(20)])
    rates.clear()
    grow(epochs=30, optimizer=optimizer, policy=recipe)
    peak = rates.index(0.1)
    assert rates[0] < 0.05 and rates[-1] < 0.005 and rates.count(0.1) > len(rates) / 10
    assert all(a >= b for a, b in pairwise(rates[peak:]))


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("32", torch.float32), ("bf16-mixed", torch.bfloat16), ("16-mixed", torch.float16)],
)
def test_it_learns_in_each_precision_and_under_the_callers_autocast(precision, dtype):
    model, seen = mlp(), set()
    model.register_forward_hook(lambda m, _, out: seen.add(out.dtype) if m.training else None)
    asked = grow(model, epochs=10, precision=precision, episode_length=3)
    with torch.autocast("cpu", torch.bfloat16 if precision == "32" else dtype, precision != "32"):
        around = grow(model, epochs=10, episode_length=3)
    assert seen == {dtype} and asked.history[-1].val_quality > 80
    assert around.history == asked.history


@pytest.mark.parametrize("precision", ["32", "16-mixed"])
def test_gradients_are_clipped_and_an_unseen_seed_leaves_that_alone(recipe, precision):
    norms = []
    norm = lambda group: nn.utils.get_total_norm([p.grad for p in group["params"]])  # noqa: E731
    model, options = mlp(), {"episode_length": 1, "batches_per_step": 6, "budget": "batches"}
    options |= {"clip_grad_norm": 0.01, "optimizer": recording(norms, norm), "precision": precision}
    plain, beside = (grow(model, policy=policy, **options) for policy in ("never", recipe))
    assert norms and all(each == pytest.approx(0.01, rel=0.01) for each in norms)
    assert same_state(plain.model, beside.model)


def test_it_returns_the_weights_that_validated_best_and_says_so(recipe, capsys):
    """The labels turn wrong after three steps, while the seed is being blended in."""
    train = [(X[:100], Y[:100])] * 30 + [(X[:100], (Y[:100] + 1) % 3)] * 70
    options = {"train": train, "policy": recipe, "budget": "batches", "test_loader": VALIDATION}
    options |= {"episode_length": 10, "batches_per_step": 10}
    result = grow(model := mlp(), quiet=False, **options)
    best = max(reversed(result.history), key=lambda record: record.val_quality)
    assert result.best_step == best.step < 9
    assert f"those of step {best.step + 1}," in capsys.readouterr().out
    assert F.cross_entropy(result.model(X[100:]), Y[100:]).item() == pytest.approx(best.val_loss)
    assert [seed.alpha for seed in result.model.grafts] == [best.seeds["late"]["alpha"]]
    assert result.test.quality == best.val_quality
    last = grow(model, restore_best=False, **options)
    assert last.best_step == 9 and last.test.quality == last.history[-1].val_quality


def test_a_model_that_no_step_improves_keeps_its_weights():
    trained = grow(epochs=20, episode_length=2).model.host
    wrong = [(X[:100], (Y[:100] + 1) % 3)]
    result = grow(trained, wrong, episode_length=2)
    assert result.best_step is None and same_state(result.model.host, trained)


def test_a_metric_picks_the_best_weights_in_its_own_direction():
    accuracy = lambda logits, labels: (logits.argmax(1) == labels).float().mean()  # noqa: E731
    result = grow(epochs=5, episode_length=5, metric=accuracy, higher_is_better=False)
    assert result.best_step == 0 and result.history[0].val_metric < result.history[-1].val_metric


class Centres(nn.Module):
    def __init__(self):
        super().__init__()
        self.centres = nn.Parameter(torch.randn(3, 5))

    def forward(self, features, labels):
        return F.cross_entropy(features @ self.centres.T, labels)


@pytest.mark.parametrize(
    "wrapped",
    [
        lambda loss: loss,
        lambda loss: loss.forward,
        lambda loss: lambda output, labels: loss(output, labels),
        lambda loss: partial(Centres.forward, loss),
    ],
)
def test_a_copy_of_a_losss_own_weights_trains_however_it_holds_them(wrapped):
    centres, features = Centres(), torch.randn(100, 5)
    before = centres(features, Y[100:])
    model = mlp(5).requires_grad_(False)
    result = grow(model, loss=wrapped(centres), epochs=5, episode_length=2)
    assert centres(features, Y[100:]) == before != result.loss(features, Y[100:])
    found = result.loss(result.model(X[100:]), Y[100:]).item()
    assert found == pytest.approx(result.history[-1].val_loss) and found < centres(model(X), Y)


def test_a_plain_tensor_that_a_loss_learns_trains_too():
    scale = torch.ones(1, requires_grad=True)
    loss = lambda output, labels: F.cross_entropy(scale * output, labels)  # noqa: E731
    result = grow(loss=loss, epochs=5, episode_length=2)
    assert result.loss.__closure__[0].cell_contents > 1.1 and scale == 1


def test_a_twin_trains_its_own_copy_of_the_loss(recipe):
    options = {"policy": recipe, "compare": True, "test_loader": VALIDATION, "episode_length": 3}
    found = grow(mlp(5), loss=Centres(), **options).comparison
    assert not torch.equal(found.grown.loss.centres, found.ungrown.loss.centres)
    for side in (found.grown, found.ungrown):
        assert side.score == pytest.approx(side.loss(side.model(X[100:]), Y[100:]).item())


def test_a_penalty_on_the_models_weights_reaches_the_copy_and_a_teacher_stays_as_it_is():
    model, teacher = mlp(), nn.Linear(3, 3).eval()

    def loss(output, labels):
        return F.cross_entropy(teacher(output), labels) + model[1].weight.square().sum()

    result = grow(model, loss=loss, epochs=10, episode_length=2)
    assert result.model.host[1].weight.norm() < model[1].weight.norm() / 2
    assert model[1].weight.grad is None
    copied = [cell.cell_contents for cell in result.loss.__closure__]
    assert same_state(next(each for each in copied if isinstance(each, nn.Linear)), teacher)


def test_a_penalty_reaches_the_copy_through_a_scripts_other_functions():
    script = {"F": F, "model": mlp()}
    source = """
def penalty():
    return sum(model[n].weight.square().sum() for n in [1])

def loss(output, labels):
    return F.cross_entropy(output, labels) + penalty()
"""
    exec(source, script)
    weight = script["model"][1].weight
    result = grow(script["model"], loss=script["loss"], epochs=10, episode_length=2)
    assert result.model.host[1].weight.norm() < weight.norm() / 2 and weight.grad is None


def test_the_best_weights_include_frozen_ones_that_the_model_updates_itself():
    class Drifting(nn.Linear):
        def forward(self, x):
            self.bias.data[0] += 0.2 * self.training
            return super().forward(x)

    model = nn.Sequential(mlp()[0], Drifting(8, 3))
    model[1].bias.requires_grad_(False)
    result = grow(model, epochs=3, episode_length=6, test_loader=VALIDATION, loss=F.cross_entropy)
    assert result.best_step != 5
    step = result.best_step
    assert step is None or result.test.loss == pytest.approx(result.history[step].val_loss)
    assert result.model.host[1].bias[0] < model[1].bias[0] + 7


@pytest.mark.parametrize("without_gradients", [torch.no_grad, torch.inference_mode])
def test_it_trains_even_where_its_caller_has_turned_gradients_off(without_gradients):
    model = mlp()
    expected = grow(model, epochs=1, episode_length=2)
    with without_gradients():
        found = grow(model, epochs=1, episode_length=2)
    assert found.history == expected.history


def test_a_stream_that_runs_out_loses_no_training(tmp_path):
    model, batches = mlp(), list(loader(96))
    with pytest.raises(esper.ConfigError, match=r"ran out.*best\.pt"):
        grow(model, iter(batches), batches_per_step=4, episode_length=5, checkpoint=tmp_path)
    saved = esper.restore(tmp_path / "best.pt", model)
    assert F.cross_entropy(saved(X), Y) < F.cross_entropy(model(X), Y)


def test_a_model_returns_to_training_through_its_own_train():
    class Merging(nn.Linear):
        """It does work when its mode changes, as a LoRA layer does."""

        is_merged = False

        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

        def forward(self, x):
            assert self.is_merged != self.training
            return super().forward(x)

    model = nn.Sequential(mlp(8), nn.ReLU(), Merging(8, 3))
    grow(model, episode_length=2, optimizer=None)
    esper.attach(model, X, quiet=True)
    assert model.training and not model[2].is_merged
