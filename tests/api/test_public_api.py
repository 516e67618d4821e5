"""The public API does what the docs say, in the ways that no test of a single part shows."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import esper
from tests.support import digit_loaders, tiny_config

SHORT = {"rounds": 1, "episode_length": 2}


def blind_cnn():
    """Return a CNN that sees one pixel at a time, so that a seed has much to add."""
    blocks = (
        nn.Sequential(nn.Conv2d(inputs, 8, 1), nn.BatchNorm2d(8), nn.ReLU()) for inputs in (1, 8, 8)
    )
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))


@pytest.mark.parametrize("policy", ["pretrained", "heuristic", "random", "never"])
def test_every_named_policy_but_never_grows_a_seed_into_a_model_that_needs_one(policy):
    def stop_once_a_seed_is_blended_in(record):
        if any(seed["alpha"] for seed in record.seeds.values()):
            raise esper.StopRun("enough")

    train_loader, val_loader = digit_loaders(batch_size=50)
    result = esper.grow(
        blind_cnn(),
        train_loader,
        val_loader,
        policy=policy,
        episode_length=8,
        batches_per_step=8,
        optimizer=lambda parameters: torch.optim.AdamW(parameters, 0.01),
        restore_best=False,
        callbacks=[stop_once_a_seed_is_blended_in],
        quiet=True,
    )
    actions = [record.action for record in result.history]
    germinated = {action["blueprint"] for action in actions if action["op"] == "GERMINATE"}
    grown = {graft.blueprint for graft in result.model.grafts}
    assert grown <= germinated and bool(grown) == bool(germinated) == (policy != "never")


def test_a_config_error_is_an_esper_error_and_a_value_error():
    with pytest.raises(esper.ConfigError) as refused:
        esper.TrainingConfig(envs=0)
    assert isinstance(refused.value, esper.EsperError) and isinstance(refused.value, ValueError)


def test_without_a_folder_two_arms_train_under_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = esper.train(tiny_config(dual_ab="gain-vs-loss", **SHORT), quiet=True)
    assert isinstance(result, esper.TrainingResult) and list(result.arms) == ["gain", "loss"]
    assert result.run_dir.parent == tmp_path / "outputs"
    assert result.history == result.arms["gain"].history


def test_host_target_trusts_a_runs_own_host(train):
    host = "tests.support.UsersNet"
    first = train(task={"host": {"_target_": host}}, **SHORT)
    with pytest.raises(esper.ConfigError, match=host):
        esper.resume(first.run_dir, rounds=2)
    resumed = esper.resume(first.run_dir, rounds=2, host_target=host, quiet=True)
    assert resumed.history[:1] == first.history and len(resumed.history) == 2


def test_a_reward_of_ones_own_sees_the_measurements_of_the_host_and_its_twin(train):
    seen = []

    @esper.register_reward("watching")
    def watching(host, twin):
        seen.append((host.step, twin.step, host.episode_length, host.max_seeds))
        assert host.params == host.host_params and host.val_quality == twin.val_quality
        assert (host.train_loss, host.val_loss) == (twin.train_loss, twin.val_loss)
        return 0

    train(rewards={"family": "watching"}, policy={"name": "never"}, envs=1, **SHORT)
    assert seen == [(step, step, 2, 3) for step in range(3)]


@pytest.mark.slow
def test_the_four_installed_commands_write_their_files(tmp_path):
    small = "episode_length=2", "task.batches_per_step=1"
    run = "preset=digits", "rounds=1", "envs=2", "hardware.workers=1", "hydra.run.dir=run"
    for command, *arguments, written in (
        ("esper-train", *run, *small, "run/policy.pt"),
        ("esper-train", "resume=run", "rounds=2", "run/checkpoints/previous.pt"),
        ("esper-eval", "run=run", "episodes=2", "hardware.workers=1", "run/eval.json"),
        ("esper-report", "run", "run/report.html"),
        ("esper-grow", "task=digits", "policy=run", "out=grown", *small, "grown/grown.pt2"),
    ):
        program = f"{sys.executable.rpartition('/')[0]}/{command}"
        subprocess.run([program, *arguments], cwd=tmp_path, check=True)
        assert (tmp_path / written).is_file()
