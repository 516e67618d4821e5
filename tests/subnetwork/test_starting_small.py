"""`grow` starts an oversized model as a part of itself, and hands back the user's architecture."""

import pickle
import subprocess
import sys
from copy import deepcopy
from dataclasses import dataclass

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import esper
from esper.leyline.actions import WAKING
from esper.seeding import seeded
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.sizing import SizingTamiyo
from esper.tolaria.optimizers import Optimizers
from tests.subnetwork.models import answer, language_model, mlp, resnet
from tests.support import digit_loaders, same_state

SHORT = {"epochs": 1, "episode_length": 5, "quiet": True}
DIGITS = next(iter(digit_loaders()[1]))[0]


@dataclass
class Plan:
    """It starts at a rung, and takes its actions in turn."""

    start: int
    actions: tuple = ()

    def starting_rung(self, ladder):
        return self.start

    def decide(self, signals, reports, masks):
        step = signals.metrics.step
        return self.actions[step] if step < len(self.actions) else WAIT


WAIT = esper.FactoredAction()
SEED = esper.FactoredAction(esper.LifecycleOp.GERMINATE, "mid", "conv_light", tempo=3)


def grown(policy, model=None, **options):
    with seeded(0):
        model = resnet(1) if model is None else model
    return esper.grow(model, *digit_loaders(), policy=policy, **SHORT | options)


def size_of(model):
    return sum(each.numel() for each in model.parameters())


@pytest.mark.parametrize("policy", ["pretrained", "heuristic"])
def test_a_model_that_is_too_big_ends_better_and_smaller_for_the_same_compute(policy, capsys):
    result = grown(policy, resnet(1, 64), epochs=0.5, compare=True, quiet=False)
    printed, verdict = " ".join(capsys.readouterr().out.split()), result.comparison
    assert "Starting with " in printed and "0.5 epochs of the whole model pay for" in printed
    assert verdict.grown.train_flops == pytest.approx(verdict.ungrown.train_flops, rel=0.02)
    assert verdict.diff > 10 and result.best is result.model
    assert verdict.grown.params == size_of(result.compact()) < verdict.ungrown.params / 4
    assert f"{verdict.ungrown.params / verdict.grown.params:.1f}× smaller" in printed


def test_the_result_is_plain_and_its_compact_form_is_ordinary(tmp_path):
    result = grown(Plan(3, (WAIT, WAKING)))
    plain, compact, expected = resnet(1), result.compact(), answer(result.model, DIGITS)
    plain.load_state_dict(result.model.state_dict(), strict=True)
    exported = torch.export.load(result.export(tmp_path / "grown.pt2")).module()
    for model in plain.eval(), compact, torch.fx.symbolic_trace(compact), exported:
        assert torch.allclose(model(DIGITS), expected, atol=1e-4)
    assert size_of(exported) == size_of(compact) == result.history[result.best_step].params
    assert b"esper" not in pickle.dumps(compact) + pickle.dumps(result.model.host)


@pytest.mark.slow
def test_a_language_model_opens_by_from_pretrained_without_esper(tmp_path):
    tokens = torch.randint(50, (8, 8))
    batches = [{"input_ids": tokens, "labels": tokens}]
    model = language_model("llama", intermediate_size=96)
    result = esper.grow(model, batches * 4, batches, policy=Plan(2), **SHORT)
    result.model.save_pretrained(tmp_path)
    torch.save((tokens, answer(result.compact(), tokens)), tmp_path / "expected.pt")
    script = """
import sys, torch, transformers
sys.modules["esper"] = None
model, found = transformers.AutoModelForCausalLM.from_pretrained(".", output_loading_info=True)
tokens, logits = torch.load("expected.pt")
assert not any(found.values()) and torch.allclose(model(tokens).logits, logits, atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_compact_keeps_what_further_training_has_woken():
    result = grown(Plan(3))
    with torch.no_grad():
        result.model.get_parameter("1.1.bn2.bias").fill_(1)
    assert torch.allclose(result.compact()(DIGITS), result.model(DIGITS), atol=1e-4)


def test_a_run_can_go_from_a_part_to_more_than_the_whole(tmp_path):
    plan = Plan(2, (WAKING, WAKING, SEED))
    result = grown(plan, episode_length=7, restore_best=False, log_dir=tmp_path)
    assert [step.rung for step in result.history] == [1, 0, 0, 0, 0, 0, 0]
    assert result.history[0].params < size_of(resnet(1)) < size_of(result.compact())
    curve = EventAccumulator(str(tmp_path)).Reload().Scalars("growth/rung")
    assert [each.value for each in curve][:2] == [1, 0]
    assert "awake" in [each.get_text() for each in result.plot().axes[0].get_yticklabels()]


def test_the_best_weights_may_be_those_of_a_smaller_size():
    falling = iter(range(0, -100, -1))
    metric = {"metric": lambda *_: abs(next(falling) + 1), "higher_is_better": False}
    result = grown(Plan(2, (WAIT, WAKING, WAKING, SEED)), episode_length=6, **metric)
    assert result.best_step == 0 and size_of(result.compact()) == result.history[0].params
    labels = torch.cat([y for _, y in digit_loaders()[1]])
    images = torch.cat([x for x, _ in digit_loaders()[1]])
    loss = nn.functional.cross_entropy(result.model(images), labels)
    assert loss.item() == pytest.approx(result.history[0].val_loss, abs=1e-4)


@pytest.mark.parametrize(
    ("policy", "options", "message"),
    [
        (Plan(1, (SEED,)), {}, "until the whole model is awake"),
        (Plan(1, (WAKING, WAKING)), {}, "no part of the model is dormant"),
        (Plan(0, (SEED,)), {"add_modules": False}, "add_modules is false"),
        (Plan(40), {}, "rung 40"),
    ],
)
def test_an_illegal_choice_is_named(policy, options, message):
    with pytest.raises(esper.ConfigError, match=message):
        grown(policy, **options)


def test_without_modules_even_a_random_policy_adds_none():
    assert grown("random").history[-1].seeds
    assert not any(step.seeds for step in grown("random", add_modules=False).history)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"start_small": False}, None),
        ({"policy": "never"}, None),
        ({"budget": "batches"}, "budget=batches"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, 10))}, "too few"),
    ],
)
def test_a_model_trains_whole_and_one_line_says_why(options, reason, capsys):
    result = grown(**{"policy": "pretrained", "episode_length": 1, "quiet": False} | options)
    printed = " ".join(capsys.readouterr().out.split())
    assert result.history[0].rung == 0 and "Starting with" not in printed
    assert reason in printed if reason else "whole model" not in printed


def test_a_loader_that_is_read_once_keeps_the_model_whole():
    train, val = digit_loaders()
    result = esper.grow(resnet(1), iter(train), val, episode_length=2, batches_per_step=2)
    assert result.history[0].rung == 0


def test_a_loss_that_needs_the_whole_width_keeps_the_model_whole(capsys):
    model, anchor = mlp(64), torch.zeros(128, 128)

    def loss(logits, labels):
        return nn.functional.cross_entropy(logits, labels) + (model[3].weight - anchor).mean() ** 2

    assert grown(Plan(2), model, loss=loss, quiet=False).history[0].rung == 0
    assert "the loss fails on a part" in capsys.readouterr().out


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.Adafactor])
def test_waking_keeps_the_optimizers_state_for_awake_weights(kind, monkeypatch):
    seen, widen_state = [], Optimizers.widen_state

    def watched(self, *arguments):
        weight = self.by_part["host"].param_groups[0]["params"][2]
        state = self.by_part["host"].state[weight]
        seen.append(deepcopy(state))
        widen_state(self, *arguments)
        seen.append(deepcopy(state))

    monkeypatch.setattr(Optimizers, "widen_state", watched)
    result = grown(Plan(2, (WAIT, WAKING)), mlp(64), optimizer=lambda p: kind(p, lr=0.01))
    before, after = seen
    assert not any(step.rolled_back for step in result.history)
    assert bool(after) == (kind is not torch.optim.Adafactor)  # whose state has other shapes
    for key, old in before.items() if after else ():
        assert torch.equal(after[key][tuple(map(slice, old.shape))], old)
        assert not old.dim() or len(after[key]) > len(old)


def test_a_step_that_diverges_after_waking_goes_back_to_the_woken_model():
    def schedule(share):
        return 1e9 if 0.25 < share < 0.35 else 1

    sgd = {"optimizer": lambda p: torch.optim.SGD(p, 0.05, 0.9), "schedule": schedule}
    history = grown(Plan(2, (WAIT, WAKING)), **sgd).history
    assert [step.rolled_back for step in history] == [False, True, False, False, False]
    assert history[1].rung == 1 and history[1].val_loss == pytest.approx(history[0].val_loss, 1e-4)


@pytest.mark.parametrize("stop", [0, 2, 4])
def test_a_resumed_run_ends_as_an_unbroken_one(stop, tmp_path, monkeypatch):
    monkeypatch.setattr("esper.tolaria.checkpoints.MOST_TIME", 1e9)

    def crash(record):
        if record.step == stop:
            raise SystemError

    plan = Plan(3, (WAIT, WAKING, WAKING, WAKING, SEED))
    options = {"episode_length": 7, "checkpoint": tmp_path, "restore_best": False}
    with pytest.raises(SystemError):
        grown(plan, callbacks=[crash], **options)
    saved = torch.load(tmp_path / "grown.checkpoint.pt")["weights"]["host"]
    assert stop == 4 or not resnet(1).load_state_dict(saved, strict=True).missing_keys
    resumed = grown(plan, resnet(1), **options)
    unbroken = grown(plan, **options | {"checkpoint": None})
    assert resumed.history == unbroken.history and same_state(resumed.model, unbroken.model)


def test_a_recipe_can_start_small_and_wake(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("start: 2\nactions:\n- {step: 2, op: GERMINATE, blueprint: wake}\n")
    assert [step.rung for step in grown(recipe).history] == [2, 2, 1, 1, 1]
    with pytest.raises(esper.ConfigError, match="start: 2, and this model trains whole"):
        grown(recipe, start_small=False)


def test_muon_buys_a_subnetwork_no_extra_compute(capsys):
    ladders = []

    class Watching(Plan):
        def decide(self, signals, reports, masks):
            ladders.append(signals.metrics.ladder)
            return WAIT

    batch = [(torch.randn(512, 20), torch.randint(10, (512,)))]
    for optimizer in None, torch.optim.AdamW:
        options = {"epochs": 40, "episode_length": 1, "optimizer": optimizer}
        esper.grow(
            nn.Sequential(mlp(width=64), nn.Identity()), batch, batch, policy=Watching(3), **options
        )
    assert "Muon" in capsys.readouterr().out and ladders[0][-1].cost > 1.02 * ladders[1][-1].cost


def test_the_rule_wakes_a_model_whose_capacity_binds():
    rows = torch.randn(2048, 48)
    train, val = [(each, each) for each in rows.split(32)], [(rows[:256], rows[:256])]
    model = nn.Sequential(nn.Linear(48, 64), nn.Identity(), nn.Linear(64, 48))

    class FromTooLow(SizingTamiyo):
        starting_rung = staticmethod(lambda ladder: 2)

    options = {"epochs": 4, "optimizer": lambda p: torch.optim.Adam(p, 0.01), "quiet": True}
    woken = esper.grow(model, train, val, policy=FromTooLow(NeverTamiyo()), **options).history
    stayed = esper.grow(model, train, val, policy=Plan(2), **options).history
    assert woken[-1].rung < 2 and woken[-1].val_loss < 0.7 * stayed[-1].val_loss


def test_a_model_that_learns_its_data_by_heart_gets_no_seed():
    class Eager:
        def decide(self, signals, reports, masks):
            seed = esper.FactoredAction(esper.LifecycleOp.GERMINATE, "late", "mlp_small")
            return esper.TamiyoDecision(seed if masks.allows(seed) else WAIT, "")

    def seeds(epochs):
        options = {"epochs": epochs, "episode_length": 10, "start_small": False}
        return grown(SizingTamiyo(Eager()), mlp(64), **options).history[-1].seeds

    assert seeds(epochs=2) and not seeds(epochs=20)
