"""A stored run of `preset=generalist` still loads, reports and plays, but cannot be resumed."""

import shutil
from pathlib import Path

import pytest

import esper
from esper.cli import train as train_command
from tests.release.test_stored_files import HERE, grow, holds, read

RUN = Path("sweep/1")


@pytest.fixture(autouse=True)
def _beside_the_sweep(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("retired"), tmp_path / "sweep")
    monkeypatch.chdir(tmp_path)


def test_it_loads_and_is_reported():
    kept = read(RUN / "config.json")
    assert kept["vary_hosts"] and kept["policy"]["warm_start"] == "plans"
    assert holds(esper.TrainingConfig.from_json_path(RUN / "config.json").to_dict(), kept)
    assert list(esper.load(RUN).rounds["gain"]) == [read(RUN / "result.json")["history"][0]["gain"]]
    assert esper.report(RUN, quiet=True).is_file()


@pytest.mark.parametrize("source", ["", "policy.pt", "checkpoints/latest.pt"])
def test_its_policy_plays(source):
    assert grow(RUN / source).history[0].reason == "the network's likeliest"


def test_it_is_evaluated_on_a_task_that_is_named():
    options = {"episodes": 2, "hardware": HERE, "quiet": True}
    with pytest.raises(esper.ConfigError, match="name a task with task="):
        esper.evaluate(RUN, **options)
    task = {"dataset": "digits", "batches_per_step": 1}
    assert "learned" in esper.evaluate(RUN, task=task, **options)["policies"]


def test_a_resume_is_refused_with_the_version_that_can():
    kept = (RUN / "result.json").read_bytes()
    with pytest.raises(esper.ConfigError, match=r"Esper 0\.2\.0, so only that version can resume"):
        esper.resume(RUN, rounds=2, quiet=True)
    assert (RUN / "result.json").read_bytes() == kept


@pytest.mark.parametrize("folder", ["sweep", "sweep/1"])
def test_the_command_refuses_too(command, folder):
    with pytest.raises(SystemExit, match=r"Esper 0\.2\.0"):
        command(train_command.main, f"resume={folder}", "rounds=2")
