"""What a run records of its origin, and what it refuses for that."""

import hashlib
import json
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import esper
from esper import BlueprintRegistry, ConfigError
from esper.cli.train import main
from esper.config.registry import REWARDS
from esper.leyline.events import RanOn
from esper.runs.folder import write_result
from esper.runs.provenance import read_provenance
from esper.tasks.fingerprint import fingerprint
from esper.tasks.registry import load_task
from tests.support import TINY_ARGUMENTS, marked, stories, text_task, tiny_config

PLUGIN = """
import esper, torch

@esper.BlueprintRegistry.register("pointwise")
def pointwise(width):
    return torch.nn.Conv2d(width, width, 1)
"""
SHORT = {"n_episodes": 1, "max_epochs": 2}


def forget_plugin():
    if sys.modules.pop("my_seeds", None):
        BlueprintRegistry.unregister("pointwise")


@pytest.fixture
def plugin(command):
    Path("my_seeds.py").write_text(PLUGIN)
    yield Path("my_seeds.py")
    forget_plugin()


def test_a_run_records_its_origin_and_does_not_run_again_without_its_plugin(
    command, plugin, capsys
):
    arguments = [*TINY_ARGUMENTS, "rounds=1", "plugins=my_seeds.py", "hydra.run.dir=run"]
    command(main, *arguments)
    (launch,) = json.loads(Path("run/provenance.json").read_text())["launches"]
    assert launch["command"] == ["esper-train", *arguments]
    assert launch["plugins"] == {"my_seeds": hashlib.sha256(PLUGIN.encode()).hexdigest()}
    assert launch["version"] and launch["hardware"]["device"] == "cpu"
    assert launch["hardware"]["processor"] and launch["blueprints"][-1] == "pointwise"
    if Path(esper.__file__).parents[1].joinpath(".git").exists():
        assert len(launch["commit"].removesuffix("-dirty")) == 40

    forget_plugin()
    Path("copy.json").write_bytes(Path("run/config.json").read_bytes())
    for again in ("config_json=copy.json", "--config-path=run/.hydra", "resume=run"):
        with pytest.raises(SystemExit, match="with the plugin my_seeds"):
            command(main, again)
    with pytest.raises(ConfigError, match="with the plugin my_seeds"):
        esper.train(esper.TrainingConfig.from_json_path("copy.json"))
    assert not Path("outputs").exists()

    plugin.write_text(f"{PLUGIN}# mended")
    command(main, "resume=run", "rounds=2", "plugins=my_seeds")
    assert "plugins have changed" in capsys.readouterr().out
    first, second = read_provenance(Path("run")).launches
    assert (first.first_round, second.first_round) == (1, 2) and first.plugins != second.plugins


def test_runs_with_and_without_a_blueprint_are_not_averaged(plugin, train, tmp_path, capsys):
    train(**SHORT, seed=1)
    sys.path.append(str(tmp_path))
    import_module("my_seeds")
    run_dir = train(**SHORT, seed=1).run_dir
    assert json.loads((run_dir / "config.json").read_text())["required_plugins"] == ["my_seeds"]
    esper.report(tmp_path)
    printed = capsys.readouterr().out
    assert printed.count("1 finished") == 2 and "blueprints=['pointwise']" in printed


def test_a_plugin_that_a_program_imported_is_named_before_its_missing_part(plugin, train, tmp_path):
    Path("my_pay.py").write_text(
        "import esper\nesper.register_reward('flat')(lambda host, twin: host.val_quality)"
    )
    sys.path.append(str(tmp_path))
    import_module("my_pay")
    run_dir = train(**SHORT, rewards={"family": "flat"}).run_dir
    del sys.modules["my_pay"], REWARDS["flat"]
    with pytest.raises(ConfigError, match="with the plugin my_pay"):
        esper.train(esper.TrainingConfig.from_json_path(run_dir / "config.json"))


def test_a_resume_without_a_scripts_blueprint_is_refused(train):
    BlueprintRegistry.register("bare")(
        eval("lambda width: Conv2d(width, width, 1)", vars(nn) | {"__name__": "__main__"})
    )
    try:
        run_dir = train(**SHORT, policy={"name": "random"}).run_dir
    finally:
        BlueprintRegistry.unregister("bare")
    with pytest.raises(ConfigError, match="had the blueprint bare"):
        esper.resume(run_dir, rounds=2)


def test_a_resume_on_other_data_is_refused_and_changes_nothing(train, tmp_path):
    draw, path = np.random.default_rng(0), tmp_path / "images.npz"
    images, labels = draw.integers(0, 255, (200, 8, 8), dtype=np.uint8), np.arange(200) % 2
    np.savez(path, x=images, y=labels)
    run_dir = train(**SHORT, task={"dataset": "images", "path": path, "val_size": 40}).run_dir
    before = (run_dir / "result.json").read_bytes()
    edited = images.copy()
    edited[77, 3, 3] ^= 1
    np.savez(path, x=edited, y=labels)
    with pytest.raises(ConfigError, match="trained on other data"):
        esper.resume(run_dir, rounds=2, quiet=True)
    assert (run_dir / "result.json").read_bytes() == before
    np.savez_compressed(path, x=images, y=labels)  # another file, with the same examples
    assert len(esper.resume(run_dir, rounds=2, quiet=True).history) == 2


def test_a_run_that_began_without_a_record_stays_like_its_fellows(tmp_path):
    write_result(tmp_path, tiny_config(**SHORT), [], RanOn("cpu", "torch"))
    assert esper.resume(tmp_path, quiet=True).history and read_provenance(tmp_path) is None


def test_a_texts_fingerprint_follows_its_content_and_not_its_place(tmp_path):
    def of(name, documents):
        (tmp_path / name).write_text(marked(documents), "utf-8")
        return fingerprint(load_task(tiny_config(task=text_task(tmp_path / name)).task))

    edited = [each.replace("cat", "dog") for each in stories()]
    assert of("a.txt", stories()) == of("b.txt", stories()) != of("c.txt", edited)


def test_a_table_that_now_gives_other_splits_is_evaluated_only_on_request(train, tmp_path):
    path, random = tmp_path / "t.csv", np.random.default_rng(0)
    rows = [f"{random.random():.4f},{n % 2}" for n in range(60)]
    path.write_text("\n".join(["x,y", *rows]))
    task = {"dataset": "table", "path": str(path), "label": "y", "val_size": None}
    task["host"] = dict.fromkeys(["channels", "kernels", "pools"])
    run_dir = train(task=task, **SHORT).run_dir
    options = {"episodes": 2, "hardware": {"workers": 1}, "quiet": True}
    assert esper.evaluate(run_dir, **options)["episodes"] == 2
    path.write_text("\n".join(["x,y", *reversed(rows)]))
    for changes in (None, {"lr": 0.01}):
        with pytest.raises(ConfigError, match=r"other splits or inputs.*task\.path=.*t\.csv"):
            esper.evaluate(run_dir, task=changes, **options)
    assert esper.evaluate(run_dir, task={"path": str(path)}, **options)["episodes"] == 2
