"""The worked study runs, and its page holds what it found."""

import ast
import csv

import pytest

import esper
from tests.test_docs import ROOT

RESULTS, STUDY = ROOT / "experiments/results", ROOT / "experiments/studies/frugality"


def differences(folder):
    return list(csv.DictReader((folder / "differences.csv").read_text("utf-8-sig").splitlines()))


@pytest.mark.slow
def test_the_worked_study_is_cut_off_and_resumed_and_ends_in_a_verdict(tmp_path):
    from experiments.studies.frugality import study  # which registers its parts

    small = "seed=1,2", "rounds=2", "envs=1", "episode_length=2", "memory_size=8", "ppo_epochs=1"
    small += "task.batches_per_step=1", "task.val_size=40", "task.step_val_size=40"
    study.start_and_cut_off(tmp_path / "sweep", [*small, "hardware=cpu", "hardware.workers=1"])
    assert len(esper.load(tmp_path).rounds) < 4 * 2
    study.finish(tmp_path / "sweep", hosts=2)
    assert len(esper.load(tmp_path).rounds) == 4 * 2
    said = [(row["this"], row["verdict"]) for row in differences(tmp_path / "sweep")]
    assert said == [("rewards.kwargs.price=10", "too few seeds to tell")] * 2  # validation, test


def test_the_worked_study_uses_public_names_alone():
    nodes = [node for file in STUDY.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    used = {
        n.attr for n in nodes if isinstance(n, ast.Attribute) and ast.unparse(n.value) == "esper"
    }
    imported = [ast.unparse(n) for n in nodes if isinstance(n, ast.Import | ast.ImportFrom)]
    assert used and used <= set(esper.__all__)
    assert {line for line in imported if "esper" in line} == {"import esper"}


def test_the_worked_studys_page_holds_its_kept_verdicts():
    rows = differences(RESULTS / "frugality")
    said = (
        "| {on} | {:+.2f} [{:+.2f}, {:+.2f}] | {verdict} |".format(
            *(float(row[key]) for key in ("gain", "low", "high")), **row
        )
        for row in rows
    )
    assert rows and all(line in (STUDY / "README.md").read_text("utf-8") for line in said)
