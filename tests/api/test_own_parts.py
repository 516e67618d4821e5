"""A user's class stands in for the host, Tamiyo's network and the trainer."""

import pytest
import torch
from torch import nn

import esper
from esper import ConfigError
from esper.cli import eval as eval_command
from esper.cli import grow as grow_command
from esper.cli import train as train_command
from esper.leyline.actions import FactoredAction, TamiyoDecision
from tests.api.own_loop import IMAGES, LABELS, stack
from tests.support import TINY_ARGUMENTS, germinate

NETWORK, TRAINER = "tests.api.test_own_parts.Deeper", "tests.api.test_own_parts.Noting"
HOST = "tests.support.UsersNet"


class Deeper(esper.ActorCritic):
    def __init__(self, space, observation_size, memory_size, layers=1):
        super().__init__(space, observation_size, memory_size)
        self.feature_net.extend(nn.Linear(memory_size, memory_size) for _ in range(layers))


class Noting(esper.Trainer):
    def __init__(self, *arguments, file):
        super().__init__(*arguments)
        self.file = self.folder / file

    def finish_round(self, episodes):
        super().finish_round(episodes)
        self.file.write_text(f"{len(self.history)} {episodes[0].twin.params}")


def grow(**options):
    batches = [(IMAGES, LABELS)]
    options |= {"episode_length": 3, "batches_per_step": 1, "quiet": True}
    return esper.grow(stack(), batches, batches, **options)


@pytest.mark.slow
def test_all_three_stand_in_and_are_run_again_only_if_trusted(command, tmp_path):
    network = f"policy.network._target_={NETWORK}", "policy.network.kwargs.layers=2"
    trainer = f"trainer._target_={TRAINER}", "trainer.kwargs.file=note"
    own = *network, *trainer, f"task.host._target_={HOST}"
    command(train_command.main, *TINY_ARGUMENTS, *own, "hydra.run.dir=run")
    assert (tmp_path / "run/note").read_text() == "2 1456"
    assert "feature_net.4.weight" in torch.load("run/policy.pt")["network"]

    small = "task=digits", "episode_length=2", "out=grown"
    for main, arguments, needed in (
        (train_command.main, ["resume=run", "rounds=3"], [HOST, NETWORK, TRAINER]),
        (eval_command.main, ["run=run", "episodes=2", "hardware.workers=1"], [HOST, NETWORK]),
        (grow_command.main, ["policy=run", *small], [NETWORK]),
    ):
        for missing in needed:
            others = ",".join(["os.path", *(name for name in needed if name != missing)])
            with pytest.raises(SystemExit, match=f"add trust={missing}"):
                command(main, *arguments, f"trust={others}")
        command(main, *arguments, f"trust={','.join(needed)}")
    assert (tmp_path / "run/note").read_text() == "3 1456"
    with pytest.raises(ConfigError, match="imports no code"):
        grow(policy="run/policy.pt", trust=f"other.{NETWORK}")
    assert grow(policy="run", trust=NETWORK).history[0].reason == "the network's likeliest"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"trainer": {"_target_": TRAINER}}, "cannot be built.*'file'"),
        ({"trainer": {"_target_": "no.such.Trainer"}}, "Cannot import trainer._target_"),
        ({"trainer": {"_target_": "torch.nn.Identity"}}, "subclass of esper.Trainer"),
        ({"policy": {"network": {"_target_": "torch.nn.Identity"}}}, "subclass of esper.Actor"),
    ],
)
def test_a_part_that_cannot_stand_in_is_refused_before_anything_is_written(
    train, tmp_path, changes, message
):
    with pytest.raises(ConfigError, match=message):
        train(**changes)
    assert not (tmp_path / "run-0").exists()


def test_an_object_is_a_policy_and_each_episode_gets_a_copy():
    class Once:
        done = False

        def decide(self, signals, reports, masks):
            action, self.done = FactoredAction() if self.done else germinate(), True
            return TamiyoDecision(action, "mine")

    policy = Once()
    for _ in range(2):
        assert [record.action["op"] for record in grow(policy=policy).history][:2] == [
            "GERMINATE",
            "WAIT",
        ]
