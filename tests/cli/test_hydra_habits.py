"""What someone who knows Hydra will try."""

import json
import logging
from pathlib import Path

import pytest
import yaml

import esper
from esper import TrainingConfig
from esper.cli import eval as eval_command
from esper.cli import grow as grow_command
from esper.cli.train import main
from esper.config import flattened
from esper.config.spellings import ALIAS_OF
from tests.support import TINY_ARGUMENTS
from tests.test_docs import examples

GIVEN_BACK = [
    ["--config-path", "my=confs", "--config-name", "x"],
    ["--config-dir=my=confs", "--config-name=x.yaml"],
    ["-cd", "my=confs", "-cn", "config"],
    ["experiment=my=confs/x.yaml"],
]
PARTS = {
    "task.host": "esper.default_host",
    "policy.network": "esper.ActorCritic",
    "trainer": "esper.Trainer",
}


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.fixture
def printed(command, capsys):
    def show(*arguments):
        capsys.readouterr()
        command(main, *arguments, "--cfg", "job")
        return capsys.readouterr().out

    return show


@pytest.fixture
def called(monkeypatch):
    """The keyword arguments with which the last command resumed or evaluated."""
    last = {}
    for name in ("resume", "evaluate"):
        monkeypatch.setattr(esper, name, lambda *_, **given: last.update(given))
    return last


def test_the_three_parts_are_shown(printed):
    shown = flattened(yaml.safe_load(printed("preset=cifar10")))
    assert {part: shown[f"{part}._target_"] for part in PARTS} == PARTS


@pytest.mark.slow
@pytest.mark.parametrize("way", GIVEN_BACK)
@pytest.mark.parametrize("more", [[], ["config_json=c.json"]])
def test_what_is_printed_runs_the_same_job(composed, printed, tmp_path, way, more):
    host = {"kwargs": {"text": "${no}"}}
    write("c.json", json.dumps({"envs": 3, "seed": 5, "task": {"host": host}}))
    first = ["preset=digits", "envs=6", "rewards=loss", "task.host._target_=my.Net", *more]
    for name in ("x", "config"):
        write(f"my=confs/{name}.yaml", printed(*first))
    expected = composed(*first)
    Path("c.json").unlink()
    assert composed(*way) == expected and expected.seed == (5 if more else 42)
    assert Path.cwd() == tmp_path and not list(tmp_path.rglob("*.log"))
    assert not any(str(tmp_path) in repr(each) for each in logging.getLogger().handlers)
    changed = composed(*way, "task=cifar10_short", "n_envs=2")
    assert (changed.task, changed.envs, changed.rounds) == (TrainingConfig().task, 2, 40)


def test_what_is_printed_with_hydras_own_settings_runs_too(composed, command, capsys):
    command(main, "preset=digits", "--cfg", "all")
    write("all.yaml", capsys.readouterr().out)
    assert composed("-cd", ".", "-cn", "all") == TrainingConfig.for_digits()


def test_the_example_of_a_preset_works(composed):
    write("mine/preset/quick.yaml", examples("configuration", "yaml")[0])
    config = composed("--config-dir", "mine", "preset=quick")
    assert (config.rounds, config.task.dataset) == (5, "digits")


def test_what_is_printed_names_its_plugins(composed, printed, monkeypatch):
    write("printed_plugin.py", "")
    write("x.yaml", printed("plugins=printed_plugin.py"))
    imported = []
    monkeypatch.setattr("esper.cli.settings._import", imported.append)
    composed("experiment=x.yaml")
    assert imported == [str(Path("printed_plugin.py").resolve())]


@pytest.mark.parametrize(
    "way",
    ["-cp {}", "-cp {} -cn config", "-cd {} -cn config", "-cd {}", "experiment={}/config.yaml"],
)
def test_a_runs_hydra_config_runs_it_again_once_its_classes_are_named(composed, way):
    write("c.json", json.dumps({"n_envs": 3, "trainer": {"kwargs": {"text": "${no}"}}}))
    first = composed("preset=digits", "config_json=c.json", "trainer._target_=my.Trainer")
    (folder,) = Path().glob("outputs/*/.hydra")
    arguments = way.format(folder).split()
    with pytest.raises(SystemExit, match=r"add trust=my\.Trainer"):
        composed(*arguments)
    assert composed(*arguments, "trust=my.Trainer") == first
    assert not any("trust" in path.read_text() for path in Path().glob("outputs/*/.hydra/*"))


@pytest.mark.parametrize("line", ["plugins: os", "hydra: {callbacks: {}}", "trust: [my.Net]"])
def test_a_runs_hydra_config_holds_settings_only(composed, line):
    write("run/.hydra/config.yaml", line)
    with pytest.raises(SystemExit, match=r"is no setting|Unknown key"):
        composed("-cp", "run/.hydra")


def test_each_job_of_a_sweep_has_its_hydra_folder(jobs):
    assert [config.rounds for config in jobs("-m", "n_episodes=1,2")] == [1, 2]
    for rounds, folder in enumerate(sorted(Path().glob("outputs/*/*/.hydra")), 1):
        saved = {path.stem: yaml.safe_load(path.read_text()) for path in folder.iterdir()}
        assert (saved["config"]["rounds"], saved["overrides"]) == (rounds, [f"rounds={rounds}"])
        assert saved["hydra"]["hydra"]["job"]["num"] == rounds - 1
    assert rounds == 2


def test_neither_a_refused_run_nor_a_resume_changes_the_hydra_folder(command):
    def contents(folder):
        return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

    command(main, *TINY_ARGUMENTS, "hydra.run.dir=run")
    run, hydra = contents("run"), contents("run/.hydra")
    with pytest.raises(SystemExit, match="already holds a run"):
        command(main, *TINY_ARGUMENTS, "seed=1", "hydra.run.dir=run")
    assert contents("run") == run and len(hydra) == 3
    command(main, "resume=run", "n_episodes=3", "n_envs=2", "task.host._target_=null")
    assert contents("run/.hydra") == hydra
    result = json.loads(Path("run/result.json").read_text())
    assert (result["format"], len(result["history"])) == (3, 3)


def test_a_users_groups_load_from_their_folder(composed, command, called, monkeypatch):
    write("mine/task/small.yaml", "defaults: [digits, _self_]\nlr: 0.5")
    write("mine/policy/warm.yaml", "warm_start_rounds: 5")
    write(
        "mine/preset/quick.yaml",
        "# @package _global_\ndefaults: [digits, _self_, override /task: small]\nn_episodes: 3",
    )
    config = composed("--config-dir", "mine", "preset=quick", "policy=warm")
    assert (config.rounds, config.envs, config.policy.warm_start_rounds) == (3, 8, 5)
    assert (config.task.dataset, config.task.lr) == ("digits", 0.5)
    assert composed("--config-dir", "mine", "preset=quick", "rounds=4").rounds == 4
    command(eval_command.main, "run=x", "task=small", "--config-dir", "mine")
    assert called["task"]["lr"] == 0.5


@pytest.mark.parametrize("flag", ["--config-dir", "--config-path"])
def test_a_users_primary_config_starts_from_espers(composed, flag):
    write("mine/x.yaml", "defaults: [config, _self_, override preset: digits]\nn_envs: 3")
    config = composed(flag, "mine", "--config-name", "x")
    assert (config.rounds, config.envs) == (40, 3)


def test_a_sweep_over_a_users_presets_takes_either_spelling(jobs):
    for name, line in (("a", "n_envs: 2"), ("b", "envs: 3")):
        write(
            f"mine/preset/{name}.yaml", f"# @package _global_\ndefaults: [digits, _self_]\n{line}"
        )
    assert [config.envs for config in jobs("-m", "-cd", "mine", "preset=a,b")] == [2, 3]


def test_an_alias_in_a_file_that_only_hydra_reads_is_refused_by_name(composed):
    write("mine/preset/base.yaml", "# @package _global_\nn_envs: 2")
    write("mine/preset/x.yaml", "# @package _global_\ndefaults: [base, _self_]")
    with pytest.raises(SystemExit, match=r"preset/base.*n_envs"):
        composed("-cd", "mine", "preset=x")


@pytest.mark.slow
@pytest.mark.parametrize(("key", "field"), ALIAS_OF.items())
def test_the_later_layer_wins_in_either_spelling(composed, key, field):
    write("c.json", json.dumps({key: 7}))
    write("x.yaml", f"{field}: 6")
    assert getattr(composed("preset=digits", "experiment=x.yaml"), key) == 6
    assert getattr(composed("experiment=x.yaml", "config_json=c.json"), key) == 7
    assert getattr(composed("config_json=c.json", f"{field}=9"), key) == 9


def test_an_experiment_sweeps_either_spelling(jobs):
    write("x.yaml", "hydra: {mode: MULTIRUN, sweeper: {params: {n_envs: '1,2'}}}")
    assert [config.envs for config in jobs("experiment=x.yaml")] == [1, 2]
    assert [config.envs for config in jobs("experiment=x.yaml", "envs=3")] == [3]


@pytest.mark.parametrize("way", ["experiment=preset/x.yaml", "-cd . preset=x"])
@pytest.mark.parametrize(
    ("text", "message"),
    [("envs: 1\nn_envs: 2", "x.*both envs and n_envs"), ("roundz: 2", "x.*'roundz'")],
)
def test_a_fault_in_a_file_is_named(composed, way, text, message):
    write("preset/x.yaml", f"# @package _global_\n{text}")
    with pytest.raises(SystemExit, match=message):
        composed(*way.split())


@pytest.mark.slow
@pytest.mark.parametrize("part", PARTS)
def test_a_part_is_chosen_with_its_kwargs_and_must_be_named_again(composed, command, called, part):
    target = f"{part}._target_=my.Part"
    first = composed(target, f"{part}.kwargs.x=1", "hydra.run.dir=run")
    assert flattened(first.to_dict())[f"{part}.kwargs"] == {"x": 1}
    write("c.json", json.dumps(first.to_dict()))
    with pytest.raises(SystemExit, match=r"add trust=my\.Part"):
        composed("config_json=c.json", "trust=my.Other")
    for named in (target, "trust=a.B,my.Part", "trust=[a.B, 'my.Part']"):
        assert composed("config_json=c.json", named) == first
        command(main, "resume=run", named)
        assert "my.Part" in called.pop("trust")
        if named != "task.host._target_=my.Part":  # which is a setting of esper-eval
            command(eval_command.main, "run=run", named)
            assert "my.Part" in called.pop("trust")


def test_only_the_exact_built_in_names_need_no_trust(composed):
    write("c.json", json.dumps({"trainer": {"_target_": "esper.files.os.system"}}))
    with pytest.raises(SystemExit, match="If you trust it"):
        composed("config_json=c.json")


def test_a_named_group_replaces_a_stored_class_with_its_kwargs(composed):
    write("c.json", json.dumps({"task": {"host": {"_target_": "my.Net", "kwargs": {"x": 1}}}}))
    expected = TrainingConfig.for_digits_seeds().task
    assert composed("config_json=c.json", "task=digits").task == expected


def test_grow_takes_trust_and_either_spelling(command, monkeypatch):
    seen = []
    monkeypatch.setattr(
        "esper.cli.grow_on_task.grow_on_task", lambda config, _: seen.append(config)
    )
    command(grow_command.main, "trust=a.B", "policy.network._target_=c.D", "max_epochs=3")
    assert (seen[0].trust, seen[0].episode_length) == (["a.B", "c.D"], 3)
