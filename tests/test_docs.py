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


def check_results_page_has(printed, min_rows, marks="["):
    rows = [line for line in printed.splitlines() if set(marks) & set(line)]
    documented = page("results").replace("−", "-").replace("**", "").splitlines()
    assert len(rows) >= min_rows
    assert [row for row in rows if row not in documented] == []


@pytest.mark.parametrize(("preset", "seeds"), prove.SEEDS.items())
def test_the_comparisons_are_those_of_the_kept_runs(preset, seeds, capsys):
    prove.print_tables(ROOT / "experiments/results" / preset, seeds)
    check_results_page_has(capsys.readouterr().out, len(seeds))


@pytest.mark.slow
@needs_data
def test_the_zoos_table_is_that_of_the_policy_that_ships(capsys, monkeypatch):
    from experiments.zoo import score  # it needs the optional libraries

    monkeypatch.setattr("experiments.kept._run", lambda _: pytest.fail("Score the zoo again."))
    players = ["pretrained", "shuffled", "wider", "deeper"]
    score.main(players, "zoo", "test", 3, score.FORKS, ROOT / "experiments/results/zoo")
    score.main(players[:1], "fresh", "test", 3, score.FORKS, ROOT / "experiments/results/zoo")
    check_results_page_has(capsys.readouterr().out, 3)


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize("study", ["score", "choosing", "waking", "small_images"])
def test_the_tables_on_starting_small_are_those_of_the_kept_runs(study, capsys, monkeypatch):
    monkeypatch.setattr("experiments.kept._run", lambda _: pytest.fail("Run the study again."))
    import_module(f"experiments.standard.{study}").main(ROOT / "experiments/results/standard")
    check_results_page_has(capsys.readouterr().out, 3, marks=".")


def test_the_showcase_is_that_of_the_policy_that_ships(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("experiments.kept._run", lambda _: pytest.fail("Run the showcase again."))
    shutil.copy(ROOT / "experiments/results/showcase/scores.json", tmp_path)
    showcase.main("pretrained", 3, tmp_path)
    check_results_page_has(capsys.readouterr().out, 9, marks="(%")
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
