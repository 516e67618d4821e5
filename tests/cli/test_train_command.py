import json
from dataclasses import asdict
from pathlib import Path

import pytest

from esper import TrainingConfig
from esper.cli import eval as eval_command
from esper.cli.train import main
from esper.config.presets import GROUPS, options
from tests.support import TINY_ARGUMENTS, run_python


@pytest.mark.parametrize("name", options("preset"))
def test_hydra_and_python_agree_on_every_preset(composed, name):
    assert composed(f"preset={name}") == getattr(TrainingConfig, f"for_{name}")()


def test_the_default_is_cifar10_and_keys_set_their_fields(composed):
    assert composed() == TrainingConfig.for_cifar10()
    keys = "rounds=2 envs=3 episode_length=4 ppo_epochs=5 memory_size=6 entropy_anneal_rounds=7"
    config = composed(*keys.split())
    assert list(config.to_dict().values())[:6] == [2, 3, 4, 5, 6, 7]
    assert config.chunk_length == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("group", "name"),
    [(g, n) for g in GROUPS for n in options(g) if n not in ("scripted", "assorted")],
)
def test_choosing_a_group_replaces_the_presets_whole(composed, group, name):
    expected = TrainingConfig.from_dict({group: name})
    config = composed("preset=cifar10_deep", f"{group}={name}")
    assert getattr(config, group) == getattr(expected, group)


def test_a_named_reward_overrides_the_measure_that_comes_with_a_task(composed):
    assert composed().rewards == composed("rewards=gain_in_quality").rewards
    assert composed().rewards.measure == "quality"
    assert composed("rewards=gain").rewards == composed("task=digits").rewards
    assert TrainingConfig.from_dict({"rewards": "gain"}).rewards.measure == "loss"


def test_the_order_is_defaults_preset_json_command_line(composed, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    values = {"n_episodes": 7, "n_envs": 3, "ppo": {"lr": 0.1, "gamma": 0.5}, "task": {"lr": 0.2}}
    (tmp_path / "é = 1,2.json").write_text(json.dumps(values))
    arguments = ("preset=digits", "config_json=~/é = 1,2.json")
    config, digits = composed(*arguments, "envs=8", "ppo.lr=0.3"), TrainingConfig.for_digits()
    assert (config.seed, config.max_epochs, config.n_episodes) == (42, digits.max_epochs, 7)
    assert (config.n_envs, config.ppo.lr, config.ppo.gamma) == (8, 0.3, 0.5)
    assert (config.task.dataset, config.task.lr) == ("digits", 0.2)
    assert composed(*arguments, "task=cifar10_short").task == TrainingConfig().task


def test_a_runs_saved_config_can_be_the_start_of_another(composed, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TrainingConfig.for_digits().to_dict()))
    config = composed("config_json=config.json", "episode_length=3")
    assert (config.task.dataset, config.max_epochs) == ("digits", 3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("rounds=0", "rounds (n_episodes) must be a whole number from 1"),
        ("envs=-1", "envs (n_envs) must be a whole number from 1"),
        ("rounds=ten", "must be a whole number from 1 to 100,000; got 'ten'"),
        ("slots=[middle]", "slots must be a list of one or more items, each one of early, mid"),
        ("preset=cifar", "preset must be one of cifar10, cifar10_blind"),
        ("task=mnist", "task must be one of assorted, cifar10"),
        ("ppo.lr=nan", "ppo.lr must be a number"),
        ("memory_size=10000000", "from 2 to 4,096"),
        ("slots=[mid,mid]", "each slot once"),
        ("--rounds 50", "write rounds=50"),
        ("--episode-length=5", "write episode_length=5"),
        ("--n_envs 5", "write envs=5"),
        ("round=5", "nearest valid one is 'rounds'"),
        ("n_envs=5 envs=5", "both envs and n_envs"),
        ("ppo.learning_rate=0.1", "nearest valid one is 'ppo.lr'"),
        ("trainer.kwargs.x=1", "needs a trainer._target_ of your own"),
        ("--config-name absent", "There is no absent.yaml"),
        ("--config-dir absent", "absent is no folder"),
        ("+round=5", "nearest valid one is"),
        ("rounds", "Write key=value"),
        ("rounds=1,2", "Add -m"),
        ("-m rounds=1,0", "rounds (n_episodes) must be"),
        ("config_json=absent.json", "absent.json: No such file"),
        ("hardware.devices=[tpu]", "'tpu' is no device"),
    ],
)
def test_a_bad_value_gets_a_line_or_two_and_leaves_nothing(command, arguments, message):
    with pytest.raises(SystemExit) as stopped:
        command(main, *arguments.split())
    assert message in stopped.value.code
    assert stopped.value.code.count("\n") <= 1
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("arguments", "code"), [("--help", 0), ("--rounds 50", 1), ("rounds=0", 1)]
)
def test_help_and_hints_do_not_load_torch(tmp_path, arguments, code):
    finished = run_python(
        "-X", "importtime", "-m", "esper.cli.train", *arguments.split(), cwd=tmp_path
    )
    assert finished.returncode == code
    assert "hydra" in finished.stderr
    assert "torch" not in finished.stderr and "Traceback" not in finished.stderr


def test_help_explains_the_loops_and_every_top_level_key(command, capsys):
    command(main, "--help")
    text = capsys.readouterr().out
    assert "envs × episode_length" in text and "without adding updates" in text
    assert all(
        f"\n  {key}" in text
        for key in [*asdict(TrainingConfig()), "preset", "config_json", "resume"]
    )


def test_runs_get_folders_of_their_own_and_print_plain_lines(command, capsys, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda *_: "the-same-second")
    for _ in range(2):
        command(main, *TINY_ARGUMENTS)
    assert len(list(Path().glob("outputs/*the-same-second*/result.json"))) == 2
    text = capsys.readouterr().out
    assert "\x1b" not in text and "\r" not in text
    assert "rounds=2 envs=2" in text and "cpu: environments 0-1" in text
    line = next(line for line in text.splitlines() if line.startswith("round 2/2"))
    assert all(word in line for word in ("gain", "accuracy", "params", "grew"))
    assert text.splitlines()[-1].startswith("  tensorboard --logdir ")


def test_a_terminal_gets_a_bar_with_the_time_left(command, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    command(main, *TINY_ARGUMENTS)
    assert "left" in capsys.readouterr().out


def test_a_run_in_a_chosen_folder_can_be_evaluated(command, capsys):
    folder = "my [run] é=1"
    command(main, *TINY_ARGUMENTS, f"hydra.run.dir={folder}")
    assert f"{folder}'" in capsys.readouterr().out
    command(eval_command.main, f"run={folder}", "episodes=2", "hardware.workers=1", "task.lr=0.01")
    evaluation = json.loads(Path(folder, "eval.json").read_text())
    assert len(evaluation["policies"]["learned"]["gains"]) == 2
    assert (evaluation["task"]["dataset"], evaluation["task"]["lr"]) == ("digits", 0.01)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "run=DIR"),
        ("run=absent", "absent is no folder"),
        ("run=x episodes=1", "episodes must be"),
    ],
)
def test_eval_refuses_bad_input(command, arguments, message):
    with pytest.raises(SystemExit, match=message):
        command(eval_command.main, *arguments.split())
