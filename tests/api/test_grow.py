import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import esper
from esper import ConfigError
from esper.kasmina.model import count_params
from esper.leyline.actions import BlendStyle
from esper.tamiyo.policy import SHIPPED
from tests.support import (
    STORED_LSTM,
    UsersNet,
    act,
    digit_loaders,
    germinate,
    run_python,
    same_state,
    write_recipe,
)

IMAGES = torch.rand(5, 1, 8, 8, generator=torch.Generator().manual_seed(0))


def grow(model=None, loaders=None, **options):
    options = {
        "episode_length": 6,
        "batches_per_step": 2,
        "quiet": True,
        "restore_best": False,
    } | options
    return esper.grow(model or UsersNet(), *(loaders or digit_loaders()), **options)


@pytest.fixture
def recipe(tmp_path):
    """It ends with a gated seed at 0.7, a seed halfway in, and one that is still unseen."""
    gated = germinate("late", style=BlendStyle.GATED_GATE, alpha_target=0.7)
    ramping = germinate("mid", "attention", tempo=8, style=BlendStyle.LINEAR_MULTIPLY)
    idle = [act("WAIT")] * 3
    return write_recipe(tmp_path / "recipe.yaml", gated, ramping, *idle, germinate("early"))


def test_it_grows_a_copy_and_tells_what_happened(recipe, tmp_path, capsys):
    model, state = UsersNet(), torch.get_rng_state()
    original = copy.deepcopy(model)
    result = grow(model, policy=recipe, quiet=False, log_dir=tmp_path / "board", batches_per_step=8)
    assert same_state(model, original) and model.training and not model.stem._forward_hooks
    assert torch.equal(torch.get_rng_state(), state)
    assert result.slots == {"early": "stem", "mid": "body.2", "late": "body"}
    assert [(g.blueprint, g.alpha) for g in result.model.grafts] == [
        ("attention", 0.5),
        ("conv_light", 0.7),
    ]
    first, last = result.history[0], result.history[-1]
    assert first.action["op"] == "GERMINATE" and last.seeds["early"]["alpha"] == 0
    assert last.params == count_params(result.model) and last.val_loss < first.val_loss
    images, labels = digit_loaders()[1].dataset.tensors
    assert F.cross_entropy(result.model(images), labels).item() == pytest.approx(last.val_loss)
    printed = capsys.readouterr().out
    assert "Slots: early = stem, mid = body.2" in printed and "step 6/6" in printed
    curve = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("growth/alpha/late")
    assert curve[-1].value == pytest.approx(0.7)


def test_a_seed_fixes_the_result_and_every_policy_gets_the_same_batches(recipe):
    model = nn.Sequential(nn.Dropout(0.1), UsersNet())
    first, again, other = (grow(model, policy=recipe, seed=seed) for seed in (1, 1, 2))
    assert first.history == again.history != other.history
    never, unseen = (grow(model, policy=each, budget="batches") for each in ("never", recipe))
    assert never.history[0].val_loss == unseen.history[0].val_loss


def test_every_kind_of_policy(train):
    run, search = train(advance="manual").run_dir, train(policy={"name": "search"}).run_dir
    reasons = {
        "heuristic": "the host is not stable yet",
        "random": "by chance",
        "never": "never grows",
        run: "the network's likeliest",
        search: "by the recipe",
    }
    for policy, reason in reasons.items():
        assert grow(policy=policy).history[0].reason == reason
    assert grow(policy=run).history[0].seeds.popitem()[1]["stage"] == "GERMINATED"


@pytest.mark.parametrize("policy", [STORED_LSTM, "heuristic", "random"], ids=["lstm", None, None])
def test_the_budget_is_never_passed(policy):
    model, blind = UsersNet(), partial(torch.optim.SGD, lr=0.01)
    budget, options = count_params(model) + 150, {"episode_length": 12, "optimizer": blind}
    sizes = [
        max(record.params for record in grow(model, policy=policy, max_params=n, **options).history)
        for n in (count_params(model), budget, None)
    ]
    assert count_params(model) == sizes[0] < sizes[1] <= budget < sizes[2]


@pytest.mark.slow
def test_the_export_runs_without_esper_at_any_batch_size(recipe, tmp_path):
    result = grow(policy=recipe)
    path = result.export(tmp_path / "new folder/grown.pt2")
    torch.save((IMAGES, result.model(IMAGES).detach()), tmp_path / "expected.pt")
    script = f"""
import sys, torch
sys.modules["esper"] = sys.modules["tests"] = None
model, (images, expected) = torch.export.load({str(path)!r}).module(), torch.load("expected.pt")
print(max((model(images[:n]) - expected[:n]).abs().max().item() for n in (1, 2, 5)))
"""
    finished = run_python("-c", script, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert float(finished.stdout) < 1e-5


def test_a_saved_model_is_restored_and_trains_and_grows_on(recipe, tmp_path):
    result, blank = grow(policy=recipe), UsersNet()
    restored = esper.restore(result.save(tmp_path / "grown.pt"), blank).eval()
    assert torch.equal(restored(IMAGES), result.model(IMAGES)) and not blank.body._forward_hooks
    again = grow(restored, policy=recipe)
    assert len(again.model.grafts) == 4 and len(restored.grafts) == 2
    assert not same_state(again.model.grafts[0], restored.grafts[0])
    twice = esper.restore(again.save(tmp_path / "grown.pt"), blank).eval()
    assert torch.equal(twice(IMAGES), again.model(IMAGES))
    with pytest.raises(ConfigError, match="another kind of model"):
        esper.restore(tmp_path / "grown.pt", UsersNet(width=4))
    assert grow(result.model.host, policy=recipe).history == again.history


@pytest.mark.parametrize("frozen", ["body", ""])
def test_frozen_parts_keep_their_weights_and_statistics(tmp_path, frozen):
    model = UsersNet()
    model.get_submodule(frozen).requires_grad_(False)
    recipe = write_recipe(tmp_path / "late.yaml", act("WAIT"), germinate("body"))
    result = grow(
        model, [digit_loaders()[1]] * 2, policy=recipe, batches_per_step=6, budget="batches"
    )
    found, kept = (each.get_submodule(frozen).state_dict() for each in (result.model.host, model))
    assert all(torch.equal(found[key], value) for key, value in kept.items())
    assert result.history[-1].val_loss < result.history[0].val_loss


def test_a_lazy_layer_of_the_original_stays_lazy():
    model = nn.Sequential(nn.LazyConv2d(4, 3), nn.ReLU(), nn.Flatten(), nn.LazyLinear(10))
    assert grow(model, policy="never").model(IMAGES).shape == (5, 10)
    assert model[0].has_uninitialized_params()


def test_by_default_it_says_what_a_seed_should_bring_and_cost(capsys):
    torch.manual_seed(0)
    units = ((nn.Conv2d(n, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for n in (1, 8))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    model = nn.Sequential(*(nn.Sequential(*unit) for unit in units), *head)
    result = esper.grow(model, *digit_loaders(), episode_length=15, budget="compute")
    grew = next(each for each in result.history if each.action["op"] == "GERMINATE")
    assert grew.reason.startswith("{blueprint} in {slot} should bring +".format(**grew.action))
    assert grew.reason in " ".join(capsys.readouterr().out.split())


def test_one_small_policy_is_shipped():
    (path,) = SHIPPED["pretrained"].parent.iterdir()
    assert path.stat().st_size < 2_000_000


def test_a_loss_and_optimizers_of_ones_own_in_double_precision(recipe):
    pairs = [[(x.double(), x.double().mean(2)[:, 0]) for x, _ in each] for each in digit_loaders()]
    model, still = UsersNet(num_classes=8).double(), partial(torch.optim.SGD, lr=0.0)
    options = {"loss": F.mse_loss, "policy": recipe, "optimizer": still, "budget": "batches"}
    moving, resting = (
        grow(model, pairs, **options),
        grow(model, pairs, seed_optimizer=still, **options),
    )
    assert torch.equal(moving.model.host.head.weight, model.head.weight)
    assert moving.history[-1].val_loss < resting.history[-1].val_loss
    assert moving.history[-1].val_quality == pytest.approx(-100 * moving.history[-1].val_loss)


def test_batches_of_one_and_whole_epochs(recipe):
    train, validation = digit_loaders(batch_size=1)
    seen = []
    counted = lambda out, y: seen.append(out.requires_grad) or F.cross_entropy(out, y)  # noqa: E731
    loaders = list(train)[:3], iter(validation)
    options = {"budget": "batches", "optimizer": torch.optim.AdamW}
    result = grow(loaders=loaders, policy=recipe, batches_per_step=None, loss=counted, **options)
    assert sum(seen) == 6 * 3 and len(result.model.grafts) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "clever"}, "policy must be pretrained, heuristic"),
        ({"policy": "pretrained-0.1"}, r'came with Esper 0\.2\.0. Use policy="pretrained"'),
        ({"episode_length": 0}, r"episode_length \(max_epochs\) must be"),
        ({"epochs": 2}, "Both epochs and batches_per_step"),
        ({"minutes": -1}, "minutes must be"),
        ({"precision": "half"}, "precision must be one of 32, bf16-mixed, 16-mixed"),
        ({"clip_grad_norm": 0}, "clip_grad_norm must be"),
        ({"schedule": "cosine"}, "schedule must be a function"),
        ({"schedule": lambda share: -1}, "a factor of 0 or more"),
        ({"test_loader": [(IMAGES[..., :4], torch.arange(5))]}, "fails on a batch of test_loader"),
        ({"loaders": map(iter, digit_loaders()), "batches_per_step": None}, "has no epochs"),
        ({"max_params": 10}, "already has 1,456"),
        ({"slots": ["stem", "body.*"], "policy": STORED_LSTM}, "at most three slots"),
        ({"optimizer": torch.optim.SGD([torch.zeros(1)])}, "a function of the parameters"),
        ({"optimizer": partial(torch.optim.SGD, lr=1e9)}, "diverged in every step"),
        ({"model": UsersNet(num_classes=3)}, "has 3 outputs"),
        ({"loaders": [[(IMAGES, torch.arange(5) + n)] for n in (6, 0)]}, "a target is 10"),
        ({"loaders": [[(IMAGES, torch.arange(5), torch.arange(5))]] * 2}, "but its last part"),
        ({"loss": partial(F.cross_entropy, reduction="none")}, r"got the shape \(32,\)"),
        ({"model": "resnet18"}, "must be a torch.nn.Module"),
        ({"loaders": ([], list(digit_loaders()[1]))}, "train_loader gives no batch"),
        ({"loaders": ([IMAGES], [IMAGES])}, r"must be \(inputs, targets\)"),
        ({"loaders": [[(IMAGES / 0, torch.arange(5))]] * 2}, "Look for NaN"),
    ],
)
def test_what_cannot_work_is_explained(options, message):
    with pytest.raises(ConfigError, match=message):
        grow(**options)
