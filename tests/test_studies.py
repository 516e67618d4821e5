"""The worked study and the outside check of PPO run, and the docs hold what they found."""

import ast
import csv
import json

import pytest

import esper
from esper.simic.scenario import load_scenario
from experiments.studies import budgets, maskable_ppo
from tests.support import tiny_config
from tests.test_docs import ROOT, page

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


@pytest.mark.slow
def test_every_learner_of_the_outside_check_gets_equal_episodes(tmp_path):
    pytest.importorskip("sb3_contrib")
    maskable_ppo.run(tiny_config(max_epochs=2), tmp_path, seeds=[1], count=2)
    for name in maskable_ppo.LEARNERS:
        result = json.loads((tmp_path / f"{name}_seed=1.json").read_text())
        assert len(result["training_gains"]) == len(result["test_gains"]) == 2


@pytest.mark.slow
def test_over_a_range_of_budgets_a_recipe_is_level_with_its_replay(tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("actions: [{step: 1, op: GERMINATE, slot: mid, blueprint: conv_light}]")
    config = tiny_config(budget="compute", budget_range=[1, 4])
    hosts = budgets.compare(load_scenario(config), recipe, hosts=3)
    assert len({each["tflop"] for each in hosts}) > 1
    assert all(each["gains"]["learned"] == each["gains"]["replay"] != 0 for each in hosts)


def test_the_docs_hold_the_outside_checks_kept_results(capsys):
    maskable_ppo.print_comparison(RESULTS / "maskable_ppo", maskable_ppo.SEEDS)
    assert capsys.readouterr().out.strip() in page("gymnasium")


def test_the_worked_studys_page_holds_its_kept_verdicts():
    rows = differences(RESULTS / "frugality")
    said = (
        "| {on} | {:+.2f} [{:+.2f}, {:+.2f}] | {verdict} |".format(
            *(float(row[key]) for key in ("gain", "low", "high")), **row
        )
        for row in rows
    )
    assert rows and all(line in (STUDY / "README.md").read_text("utf-8") for line in said)
