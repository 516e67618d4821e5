"""The docs list what the code has, and their examples work."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import esper
from esper import BlueprintRegistry, TrainingConfig
from esper.config import flattened
from esper.tamiyo.features import feature_names
from experiments import prove

ROOT = Path(__file__).parents[1]


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def examples(name, language):
    return re.findall(rf"```{language}\n(.*?)```", page(name), re.DOTALL)


def test_every_feature_and_public_name_is_documented():
    assert all(f"`{name.rpartition('.')[2]}`" in page("features") for name in feature_names())
    assert all(f"`{name}" in page("python") for name in esper.__all__)


def test_every_setting_is_listed_with_its_default():
    for name, value in flattened(TrainingConfig().to_dict()).items():
        default = json.dumps(value, separators=(",", ":")).replace('"', "")
        if name != "chunk_length":
            assert re.search(rf"`{name}`\)? \| `{re.escape(default)}`", page("configuration")), name


@pytest.mark.parametrize(
    "source", [ROOT / "README.md", *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_somewhere(source):
    targets = re.findall(r"\]\((?!http)([^)#]+)", source.read_text())
    assert [target for target in targets if not (source.parent / target).exists()] == []


@pytest.mark.parametrize("preset", prove.SEEDS)
def test_the_comparisons_are_those_of_the_kept_runs(preset, capsys):
    seeds = prove.SEEDS[preset]
    prove.print_tables(ROOT / "results" / preset, seeds)
    rows = [line for line in capsys.readouterr().out.splitlines() if "[" in line]
    documented = page("results").replace("−", "-").replace("**", "").splitlines()
    assert len(rows) >= len(seeds)
    assert [row for row in rows if row not in documented] == []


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


@pytest.mark.slow
def test_the_readmes_example_and_the_loop_of_ones_own_work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, names = examples("../README", "python")[0], {}
    exec(source, names)
    assert len(source.strip().splitlines()) <= 10
    images, labels = next(iter(names["val_loader"]))
    outputs = torch.export.load("grown.pt2").module()(images)
    assert names["result"].model.grafts and (outputs.argmax(1) == labels).float().mean() > 0.8
    exec(examples("growing", "python")[1], names)
    assert names["result"].model.grafts and names["result"].history[-1].val_quality > 80
