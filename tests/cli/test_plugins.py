"""The examples in docs/extending.md, from a file outside the package."""

import json
from dataclasses import replace

import pytest
import torch
from torch import nn

import esper
from esper import ConfigError
from esper.cli import train as train_command
from esper.config import TaskConfig
from esper.simic import rewards
from esper.simic.rewards import episode_rewards
from esper.tasks.custom import tensor_task
from tests.support import (
    TINY_ARGUMENTS,
    UsersNet,
    events_of,
    germinate,
    play,
    run_python,
    tiny_world,
)
from tests.test_docs import examples


@pytest.mark.slow
def test_a_task_a_blueprint_and_a_reward_reach_the_workers(tmp_path):
    (tmp_path / "mine.py").write_text("\n\n".join(examples("extending", "python")))

    def run(command, *arguments):
        return run_python("-P", "-m", f"esper.cli.{command}", *arguments, cwd=tmp_path)

    choices = "task=stripes", "rewards=frugal", "policy.warm_start=heuristic", "episode_length=8"
    small = "task.batches_per_step=2", "policy.heuristic.blueprints=[dilated]", "hydra.run.dir=run"
    trained = run(
        "train", *TINY_ARGUMENTS, "hardware.workers=2", "plugins=mine.py", *choices, *small
    )
    assert trained.returncode == 0, trained.stderr
    assert "2 workers" in trained.stdout and "600 training" in trained.stdout
    assert "dilated" in {line["blueprint"] for line in events_of(tmp_path / "run", "stage_change")}
    assert json.loads((tmp_path / "run/config.json").read_text())["rewards"]["family"] == "frugal"
    assert "name that in plugins=" in run("train", "resume=run", "rounds=3").stderr
    evaluated = run("eval", "run=run", "episodes=2", "plugins=mine")
    assert evaluated.returncode == 0, evaluated.stderr


def test_a_users_reward_pays_the_changes_in_its_score(monkeypatch):
    monkeypatch.setattr(rewards, "USERS_REWARDS", {})
    esper.register_reward("lead")(lambda host, twin: host.val_quality - twin.val_quality)
    world = tiny_world(rewards={"family": "lead"})
    (episode,) = play(world, {0: germinate(blueprint="conv_heavy")})
    paid = episode_rewards(episode, world.config.rewards)
    assert len(paid) == 6 and sum(paid) == pytest.approx(episode.gain + episode.rent) != 0


def test_a_task_that_cannot_work_is_explained():
    split, shared = (torch.zeros(4, 1, 8, 8), torch.arange(4)), UsersNet()
    task = esper.CustomTask(build_host=UsersNet, train=split, validation=split, test=split)
    for changes, message in [
        ({"build_host": lambda: shared}, "a new model every time"),
        ({"train": (split[0].double(), split[1])}, "fails on torch.float64 inputs"),
        ({"test": torch.utils.data.TensorDataset(*split)}, "test is not two tensors"),
    ]:
        with pytest.raises(ConfigError, match=message):
            tensor_task(replace(task, **changes), TaskConfig())


def test_a_blueprint_that_changes_the_shape_is_named():
    world = replace(tiny_world(), blueprints={"bare": lambda width: nn.Conv2d(width, width, 3)})
    with pytest.raises(ConfigError, match="bare must keep the shape"):
        play(world, {0: germinate(blueprint="bare")})


def test_built_in_names_are_taken_and_unknown_ones_refused(command):
    for register, name in ((esper.register_task, "digits"), (esper.register_reward, "gain")):
        with pytest.raises(ConfigError, match="built-in"):
            register(name)(print)
    for key in ("task.dataset", "rewards.family"):
        with pytest.raises(SystemExit, match=f"{key} must be one of .*; got 'mine'"):
            command(train_command.main, *TINY_ARGUMENTS, f"{key}=mine")
