"""A call of `grow` that is cut off loses no training, and goes on bit for bit."""

import errno
import random
import re
import signal
from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import esper
from esper import ConfigError
from esper.files import cannot_write
from tests.support import UsersNet, digit_loaders, germinate, run_python, same_state, write_recipe

TRAIN, VALIDATION = digit_loaders()


class Killed(BaseException):
    pass


class Augmented:
    """It draws from all three global generators."""

    def __len__(self):
        return 60

    def __getitem__(self, number):
        image, label = TRAIN.dataset[number]
        return image + (random.random() + np.random.rand() + torch.rand(())) / 20, label


def raising(error):
    def cut():
        raise error

    return cut


@pytest.fixture
def grow(tmp_path, monkeypatch):
    """Grow a model that calls `cut` in its n-th training batch, and notes how many it had."""
    monkeypatch.setattr("esper.tolaria.checkpoints.MOST_TIME", float("inf"))  # save at every step
    recipe = write_recipe(tmp_path / "recipe.yaml", germinate("late"), germinate("mid", "norm"))

    def grow_with(cut=None, at=0, weights=0, validation=VALIDATION, **options):
        torch.manual_seed(weights)
        model, batches = nn.Sequential(nn.Dropout(0.1), UsersNet()), count(1)

        def hook(module, inputs):
            tries_the_kernels = torch.equal(inputs[0][0], VALIDATION.dataset[0][0])
            if module.training and not tries_the_kernels:
                grow_with.batches = next(batches)
                if grow_with.batches == at:
                    cut()

        model.register_forward_pre_hook(hook)
        grow_with.batches = 0
        usual = {"policy": recipe, "episode_length": 5, "batches_per_step": 8, "quiet": True}
        train = DataLoader(Augmented(), 12, shuffle=True)
        return esper.grow(model, train, validation, **usual | options)

    return grow_with


def assert_alike(found, expected):
    assert found.history == expected.history and found.best_step == expected.best_step
    assert same_state(found.model, expected.model) and found.comparison == expected.comparison


@pytest.mark.parametrize("options", [{}, {"precision": "16-mixed", "clip_grad_norm": 1}])
def test_the_same_call_goes_on_after_a_kill_whatever_its_models_first_weights(
    grow, tmp_path, options
):
    expected, whole = grow(**options), grow.batches
    with pytest.raises(Killed):
        grow(raising(Killed), whole - 8, checkpoint=tmp_path / "saved", **options)
    assert_alike(grow(weights=1, checkpoint=tmp_path / "saved", **options), expected)
    assert 8 < grow.batches < 20
    assert_alike(grow(checkpoint=tmp_path / "saved", **options), expected)
    assert grow.batches == 0


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_loses_no_batch_even_without_a_folder(grow, capsys, number, error):
    expected, whole, handler = grow(), grow.batches, signal.getsignal(number)
    with pytest.raises(error):
        grow(partial(signal.raise_signal, number), whole - 6)
    folder = re.search(r"checkpoint='(.*)'", capsys.readouterr().err)[1]
    esper.restore(f"{folder}/best.pt", nn.Sequential(nn.Dropout(), UsersNet()))
    assert_alike(grow(checkpoint=folder), expected)
    assert grow.batches == 6 and signal.getsignal(number) == handler


def test_a_comparison_goes_on_too_with_the_first_calls_weights_for_the_twins(grow, capsys):
    expected, whole = grow(compare=True), grow.batches
    with pytest.raises(KeyboardInterrupt):
        grow(partial(signal.raise_signal, signal.SIGINT), whole - 50, compare=True)
    folder = re.search(r"checkpoint='(.*)'", capsys.readouterr().err)[1]
    assert_alike(found := grow(weights=1, checkpoint=folder, compare=True), expected)
    assert same_state(found.comparison.ungrown.model, expected.comparison.ungrown.model)
    assert grow.batches == 50


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "its seed is 0"),
        ({"batches_per_step": 9}, "its length"),
        ({"policy": "never"}, "its policy"),
        ({"schedule": lambda share: 1}, "its schedule"),
        ({"validation": list(TRAIN)[:1]}, "its data"),
        ({"optimizer": partial(torch.optim.SGD, lr=0.2)}, "another optimizer"),
    ],
)
def test_another_calls_checkpoint_is_refused_and_left_whole(grow, tmp_path, changes, message):
    options = {"checkpoint": tmp_path / "saved", "episode_length": 2, "batches_per_step": 2}
    options["optimizer"] = partial(torch.optim.SGD, lr=0.1)
    expected = grow(**options)
    with pytest.raises(ConfigError, match=message):
        grow(**options | changes)
    assert_alike(grow(**options), expected)


def test_a_full_disk_costs_checkpoints_and_curves_but_no_training(grow, tmp_path, monkeypatch):
    def full(*_):
        raise cannot_write(tmp_path, OSError(errno.ENOSPC, "No space left on device"))

    expected = grow()
    monkeypatch.setattr("esper.tolaria.checkpoints.save_tensors", full)
    monkeypatch.setattr("esper.nissa.event_file.EventFile.add", full)
    with pytest.warns(UserWarning, match="training goes on.*Free some space"):
        assert_alike(grow(checkpoint=tmp_path / "saved", log_dir=tmp_path / "board"), expected)


@pytest.mark.slow
def test_a_process_that_is_killed_goes_on_to_the_same_weights(tmp_path):
    script = """
import os, sys, torch, esper
from tests.support import UsersNet, digit_loaders
def kill(record):
    if record.step == int(sys.argv[2]):
        os._exit(9)
torch.set_num_threads(1)
torch.manual_seed(0)
options = dict(policy="random", epochs=20, callbacks=[kill], checkpoint=sys.argv[1])
esper.grow(UsersNet(), *digit_loaders(), **options).save(sys.argv[1] + ".pt")
"""
    calls = ("cut", 15), ("cut", -1), ("whole", -1)
    killed, resumed, _ = (run_python("-c", script, tmp_path / name, step) for name, step in calls)
    assert killed.returncode == 9 and "Going on from the checkpoint" in resumed.stdout
    assert same_state(*(esper.restore(tmp_path / f"{n}.pt", UsersNet()) for n in ("cut", "whole")))


def test_both_sides_keep_their_first_weights_if_it_was_killed_in_its_first_step(grow, tmp_path):
    options = {"compare": True, "optimizer": partial(torch.optim.AdamW, lr=0.01)}
    with pytest.raises(Killed):
        grow(raising(Killed), at=2, checkpoint=tmp_path / "run", **options)
    assert_alike(grow(weights=1, checkpoint=tmp_path / "run", **options), grow(**options))


def test_validation_data_that_shuffles_with_its_own_generator_is_still_the_same(grow, tmp_path):
    shuffled = DataLoader(VALIDATION.dataset, 16, shuffle=True, generator=torch.Generator())
    options = {"compare": True, "optimizer": partial(torch.optim.AdamW, lr=0.01)}
    options |= {"validation": shuffled, "checkpoint": tmp_path / "run"}
    first = grow(**options)
    torch.rand(1, generator=shuffled.generator)
    assert_alike(grow(**options), first)
