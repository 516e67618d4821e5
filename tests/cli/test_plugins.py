"""The examples in docs/extending.md, from a file outside the package."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn

import esper
from esper import ConfigError
from esper.cli import eval as eval_command
from esper.cli import grow as grow_command
from esper.cli import train as train_command
from esper.config import TaskConfig
from esper.simic.rewards import episode_rewards
from esper.tasks.custom import tensor_task
from tests.support import (
    TINY_ARGUMENTS,
    UsersNet,
    events_of,
    germinate,
    play,
    tiny_scenario,
)
from tests.test_docs import examples

KEEN = """
import torch


class Keen(Deeper):
    def logits(self, *inputs):  # it grows the plugin's blueprint whenever it can
        own = super().logits(*inputs)
        ops, names = (self.space.values[head] for head in ("op", "blueprint"))
        grows = own.op + 20 * torch.tensor([op == "GERMINATE" for op in ops])
        dilated = 20 * torch.tensor([name == "dilated" for name in names])

        def details(slot):
            blueprints, *others = own.details(slot)
            return [blueprints + dilated, *others]

        return type(own)(grows, own.slot, details)
"""


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text("\n\n".join([*examples("extending", "python"), KEEN]))
    yield "plugins=mine.py"
    del sys.modules["mine"]
    esper.BlueprintRegistry.unregister("dilated")


TASK = "task=stripes", "task.kwargs.size=4", "task.batches_per_step=2"
TAUGHT = (
    *("rewards=frugal", "rewards.kwargs.price=2", "learner=reinforce", "learner.kwargs.lr=1e-6"),
    *("features.names=[overfit,young]", "features.kwargs.young.steps=1"),
    "ppo.race_episodes=0",
    *("policy.network._target_=mine.Keen", "policy.network.kwargs.layers=2"),
)
WRITTEN = "policy=patient", "policy.kwargs.blueprint=dilated", "policy.kwargs.wait=0"


@pytest.mark.slow
@pytest.mark.parametrize("policy", [TAUGHT, WRITTEN], ids=["taught", "written"])
def test_every_part_works_in_workers_and_in_each_command(command, mine, tmp_path, capsys, policy):
    stop = "callbacks.names=[good_enough]", "callbacks.kwargs.good_enough.quality=0"
    parts = *TASK, *policy, *stop, "blueprints.kwargs.dilated.dilation=3", "episode_length=8"
    here = "trainer._target_=mine.Noting", "hardware.workers=2", "hydra.run.dir=run"
    command(train_command.main, *TINY_ARGUMENTS, mine, *parts, *here)
    printed, run_dir = capsys.readouterr().out, tmp_path / "run"
    assert "2 workers" in printed and "shape (1, 4, 4)" in printed
    assert "stopped the run after round 1" in printed
    assert "dilated" in {line["blueprint"] for line in events_of(run_dir, "stage_change")}

    again = mine, "trust=mine.Keen,mine.Noting"
    command(train_command.main, "resume=run", "rounds=2", "hardware.workers=1", *again)
    assert len(events_of(run_dir, "round")) == 2 and (run_dir / "gain.txt").is_file()
    command(eval_command.main, "run=run", "episodes=2", "hardware.workers=1", *again)
    evaluation = json.loads((run_dir / "eval.json").read_text())
    assert "dilated" in str(evaluation["behaviour"]["final_seeds"])

    assert grown_dilations(command, "policy=run", *again) == {1, 3}


def grown_dilations(command, *arguments):
    last_weights = "episode_length=8", "compare=false", "restore_best=false"
    command(grow_command.main, *TASK, *last_weights, "out=grown", *arguments)
    grown = esper.restore("grown/grown.pt", sys.modules["mine"].stripes_host())
    return {module.dilation[0] for module in grown.modules() if isinstance(module, nn.Conv2d)}


def test_esper_grow_takes_the_settings_of_a_policy_and_a_blueprint(command, mine):
    wider = "blueprints.kwargs.dilated.dilation=4"
    assert grown_dilations(command, mine, *WRITTEN, wider) == {1, 4}
    with pytest.raises(SystemExit, match="kwargs is for a part of your own"):
        command(grow_command.main, mine, *TASK, "policy=heuristic", "policy.kwargs.wait=1")


def test_a_users_reward_pays_the_changes_in_its_score():
    esper.register_reward("lead")(lambda host, twin: host.val_quality - twin.val_quality)
    scenario = tiny_scenario(rewards={"family": "lead"})
    (episode,) = play(scenario, {0: germinate(blueprint="conv_heavy")})
    paid = episode_rewards(episode, scenario.config.rewards)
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
    scenario = replace(
        tiny_scenario(), blueprints={"bare": lambda width: nn.Conv2d(width, width, 3)}
    )
    with pytest.raises(ConfigError, match="bare must keep the shape"):
        play(scenario, {0: germinate(blueprint="bare")})


def test_built_in_names_are_taken_and_unknown_ones_refused(command):
    for register, name in (
        (esper.register_task, "digits"),
        (esper.register_reward, "gain_in_quality"),
        (esper.register_policy, "slotwise_from_forks"),
    ):
        with pytest.raises(ConfigError, match="built-in"):
            register(name)(print)
    for key in ("task.dataset", "rewards.family"):
        with pytest.raises(SystemExit, match=f"{key} must be one of .*; got 'mine'"):
            command(train_command.main, *TINY_ARGUMENTS, f"{key}=mine")
