"""`grow` as a trainer, on a GPU."""

import signal
from itertools import count

import pytest
import torch
from torch import nn

import esper
from esper.cli import grow as grow_command
from tests.support import UsersNet, digit_loaders, germinate, same_state, write_recipe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture
def grow(tmp_path):
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("late"))

    def grow_with(interrupt_at=0, **options):
        torch.manual_seed(0)
        model, batches = nn.Sequential(nn.Dropout(0.1), UsersNet()).cuda(), count(1)

        def interrupt(module, _inputs):
            if module.training and next(batches) == interrupt_at:
                signal.raise_signal(signal.SIGINT)

        model.register_forward_pre_hook(interrupt)
        usual = {"policy": recipe, "episode_length": 5, "epochs": 15, "quiet": True}
        return esper.grow(model, *digit_loaders(), **usual | options)

    return grow_with


@pytest.mark.parametrize("precision", ["32", "bf16-mixed", "16-mixed"])
def test_it_learns_and_goes_on_exactly_from_a_checkpoint(grow, tmp_path, precision):
    options = {"precision": precision, "clip_grad_norm": 1}
    expected = grow(**options)
    assert expected.history[-1].val_quality > 60
    with pytest.raises(KeyboardInterrupt):
        grow(interrupt_at=80, checkpoint=tmp_path / "saved", **options)
    found = grow(checkpoint=tmp_path / "saved", **options)
    assert found.history == expected.history and same_state(found.model, expected.model)


def test_the_callers_autocast_is_its_precision(grow):
    with torch.autocast("cuda"):
        around = grow()
    assert around.history == grow(precision="16-mixed").history


def test_the_verdict_on_held_back_examples_leaves_both_models_on_the_gpu(grow):
    found = grow(compare=2).comparison
    assert found.grown.train_flops == pytest.approx(found.ungrown.train_flops, rel=0.01)
    assert found.split == "held-out" and found.ungrown.score > 60
    assert all(next(side.model.parameters()).is_cuda for side in (found.grown, found.ungrown))


def test_the_command_writes_a_model_that_runs_on_a_cpu(command, tmp_path):
    command(grow_command.main, "task=digits", "policy=random", "epochs=3", "device=cuda", "out=o")
    outputs = torch.export.load(tmp_path / "o/grown.pt2").module()(torch.rand(3, 1, 8, 8))
    assert outputs.shape == (3, 10)
