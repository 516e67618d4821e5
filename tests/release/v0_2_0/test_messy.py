"""A run of version 0.2.0 keeps its splits and inputs, though new runs read its data otherwise.

A resume and an evaluation refuse data whose hash is not the one that 0.2.0 stored.
"""

import shutil
from pathlib import Path

import pytest

import esper
from esper.cli import train as train_command
from esper.tasks.registry import load_task
from tests.release.test_stored_files import HERE, holds, read
from tests.release.v0_2_0.messy_data import TASKS, write_data

RUNS = "images", "table/1"


@pytest.fixture(autouse=True)
def _among_the_stored_files(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("messy"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    write_data()


def data_of(run):
    return read(Path(run, "provenance.json"))["data"]


@pytest.mark.parametrize("run", RUNS)
def test_a_run_resumes_twice_and_is_evaluated_on_the_data_that_it_had(run):
    kept, data = read(Path(run, "result.json"))["history"], data_of(run)
    assert esper.evaluate(run, episodes=2, hardware=HERE, quiet=True)["episodes"] == 2
    for rounds in (2, 3):
        assert len(esper.resume(run, rounds=rounds, quiet=True).history) == rounds
    assert holds(read(Path(run, "result.json"))["history"], kept) and data_of(run) == data


def test_a_sweeps_last_job_gets_the_data_of_its_first(command):
    command(train_command.main, "resume=table", *TASKS["table"], "task.batches_per_step=2")
    assert data_of("table/2") == data_of("table/1")


def test_other_data_is_still_refused():
    Path("messy.csv").write_text(Path("messy.csv").read_text("utf-8")[:-200] + "\n", "utf-8")
    with pytest.raises(esper.ConfigError, match="other data"):
        esper.resume("table/1", rounds=2, quiet=True)


def test_a_new_run_leaves_out_the_leaks_that_an_earlier_one_keeps(capsys):
    task = esper.TrainingConfig.from_dict(read(Path("table/1/result.json"))["config"]).task
    assert "code" not in [each["name"] for each in load_task(task).encoding["columns"]]
    assert "also among the training rows" not in capsys.readouterr().err
    task.read_as = "0.2.0"
    assert "code" in [each["name"] for each in load_task(task).encoding["columns"]]
