"""The docs list what the code has, and their examples work."""

import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import pytest
from torch import nn

import esper
from docs import reference
from esper import BlueprintRegistry, TrainingConfig
from esper.tamiyo.features import feature_names
from esper.tamiyo.slotwise.features import FEATURES
from experiments.slotwise import showcase
from experiments.studies import prove
from tests.support import needs_data

ROOT = Path(__file__).parents[1]
KEPT = ROOT / "experiments/results"


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def examples(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_every_feature_is_documented():
    names = feature_names(priced=["BLUEPRINT"], wakes=True)
    assert all(f"`{name.split('.', 1)[-1]}`" in page("features") for name in names)


def test_every_slotwise_feature_is_documented():
    parts = {part for name in FEATURES for part in name.split(".")}
    assert [part for part in parts if f"`{part}`" not in page("features")] == []


@pytest.mark.parametrize("name", reference.PAGES)
def test_the_references_are_those_of_the_source(name):
    written = (ROOT / "docs" / name).read_text("utf-8")
    assert written == reference.PAGES[name](), "Run `python docs/reference.py`."


def check_results_page_quotes(printed, heading):
    """Each table of the section that has a printed header must have only printed rows."""
    section = page("results").partition(f"# {heading}\n")[2].partition("\n#")[0]
    tables = re.findall(r"(?:^\|.*\n)+", section.replace("−", "-"), re.MULTILINE)
    lines = printed.splitlines()
    quoted = [table.splitlines() for table in tables if table.splitlines()[0] in lines]
    assert quoted
    assert [row for rows in quoted for row in rows if row not in lines] == []


@pytest.fixture
def only_kept_results(monkeypatch):
    monkeypatch.setattr("experiments.kept._run", lambda _: pytest.fail("Run the study again."))


@pytest.mark.parametrize(
    ("preset", "heading"), [("cifar10", "The main job"), ("digits", "The digits")]
)
def test_the_comparisons_are_those_of_the_kept_runs(preset, heading, capsys):
    prove.print_tables(KEPT / preset, prove.SEEDS[preset])
    check_results_page_quotes(capsys.readouterr().out, heading)


@pytest.mark.slow
@needs_data
def test_the_zoos_table_is_that_of_the_policy_that_ships(capsys, only_kept_results):
    from experiments.zoo import score  # it needs the optional libraries

    score.main(["pretrained", "wider", "deeper"], "zoo", "test", 3, score.FORKS, KEPT / "zoo")
    check_results_page_quotes(capsys.readouterr().out, "The zoo")


@pytest.mark.slow
@needs_data
def test_the_default_policys_leads_are_those_of_the_kept_runs(capsys, only_kept_results):
    import_module("experiments.zoo.default_policy").score(1, KEPT / "zoo")
    check_results_page_quotes(capsys.readouterr().out, "The default policy")


@pytest.mark.slow
@needs_data
def test_the_table_on_starting_small_is_that_of_the_kept_runs(capsys, only_kept_results):
    import_module("experiments.standard.score").main(KEPT / "standard")
    check_results_page_quotes(capsys.readouterr().out, "Starting small")


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("study", "figure"), [("choosing", "67.1"), ("waking", "73.8"), ("small_images", "-7.1")]
)
def test_the_studies_behind_the_rule_print_their_kept_runs(
    study, figure, capsys, only_kept_results
):
    import_module(f"experiments.standard.{study}").main(KEPT / "standard")
    assert f"| {figure} |" in capsys.readouterr().out


def test_the_showcase_is_that_of_the_policy_that_ships(tmp_path, capsys, only_kept_results):
    shutil.copy(KEPT / "showcase/scores.json", tmp_path)
    showcase.main("pretrained", 3, tmp_path)
    check_results_page_quotes(capsys.readouterr().out, "From 0.25 to 16 TFLOP")
    assert (tmp_path / "showcase.png").read_bytes().startswith(b"\x89PNG")


def test_the_examples_work(train, tmp_path):
    assert TrainingConfig.from_dict(json.loads(examples("configuration", "json")[0])).n_envs == 8
    (tmp_path / "recipe.yaml").write_text(examples("baselines", "yaml")[0])
    assert train(policy={"name": "scripted", "recipe": tmp_path / "recipe.yaml"}).gain != 0


def test_the_example_of_a_blueprint_works(train):
    exec(examples("extending", "python")[1], {"esper": esper, "nn": nn})
    try:
        run = train(policy={"name": "heuristic", "heuristic": {"blueprints": ["dilated"]}})
    finally:
        BlueprintRegistry.unregister("dilated")
    assert "dilated" in (run.run_dir / "recipe.yaml").read_text()
