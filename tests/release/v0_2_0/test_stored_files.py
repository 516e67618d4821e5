"""What version 0.2.0 (commit d583fe6) stored still opens, resumes and plays.

These tests never change. Policies play in a loop of the user's own, so that nothing here depends
on how `grow` trains by default.
"""

import json
import math
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml

import esper
from esper.cli import grow as grow_command
from esper.cli import train as train_command
from esper.config import overlay
from esper.nissa.report.runs import find_runs
from tests.release.models import images
from tests.release.test_stored_files import HERE, actions, events, holds, read
from tests.release.v0_2_0.models import (
    EPISODE_LENGTH,
    GROWN,
    POLICIES,
    STEPS_STORED,
    Loop,
    table_mlp,
    table_text,
)

RUNS = "lstm", "racing", "slotwise", "search"


@pytest.fixture(autouse=True)
def _among_the_stored_files(tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).with_name("stored"), tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def load(path):
    return torch.load(path, weights_only=True)


def played(policy, steps=1):
    return actions(Loop(policy).start().run(steps).controller.result())


@pytest.mark.parametrize("name", RUNS)
def test_a_run_resumes_with_its_history_and_events(name):
    kept, logged = read(Path(name, "result.json"))["history"], events(Path(name))
    history = [asdict(record) for record in esper.resume(name, rounds=4, quiet=True).history]
    assert holds(history, kept) and [each["round"] for each in history] == [1, 2, 3, 4]
    assert history[3]["train_samples"] > 0 and math.isfinite(history[3]["gain"])
    found = events(Path(name))
    assert holds(found[1:], [line for line in logged[1:] if line["event"] != "warning"])
    assert [line["round"] for line in found if line["event"] == "round"] == [1, 2, 3, 4]
    launches = read(Path(name, "provenance.json"))["launches"]
    assert [launch["first_round"] for launch in launches] == [1, len(kept) + 1]


@pytest.mark.parametrize("name", ["lstm", "slotwise"])
def test_a_resumed_policy_goes_on_from_its_stored_weights(name):
    before = load(f"{name}/policy.pt")["network"]
    esper.resume(name, rounds=3, quiet=True)
    after = load(f"{name}/policy.pt")["network"]
    weights = [key for key in before if "weight" in key]
    assert 0 < max((after[key] - before[key]).abs().max() for key in weights) < 0.05


def rewritten(name, changes):
    """Change a stored run's settings, as if 0.2.0 had been given those."""
    path = Path(name, "result.json")
    result = read(path)
    path.write_text(json.dumps(result | {"config": overlay(result["config"], changes)}))


@pytest.mark.parametrize(("name", "racing"), [("lstm", []), ("racing", [1, 2])])
def test_a_run_keeps_the_race_that_it_had_and_a_report_names_it(name, racing):
    rewritten(name, {"ppo": {"race_episodes": 72}})  # which these rounds skipped, or cut short
    esper.resume(name, rounds=3, quiet=True)
    rounds = (line for line in events(Path(name)) if line["event"] == "round")
    assert [line["round"] for line in rounds if not line["update"]] == racing
    assert find_runs(Path(name))[0].traits["race"] == ("2_rounds" if racing else "off")


def test_a_run_that_cloned_the_heuristic_resumes_and_no_new_one_starts():
    rewritten("lstm", {"policy": {"warm_start": "heuristic"}})
    assert len(esper.resume("lstm", rounds=3, quiet=True).history) == 3
    with pytest.raises(esper.ConfigError, match=r"heuristic was last in Esper 0\.2\.0"):
        esper.train(esper.TrainingConfig.from_json_path("lstm/config.json"), run_dir="new")


@pytest.mark.parametrize("name", RUNS)
def test_a_config_keeps_its_values(name):
    path = Path(name, "config.json")
    assert holds(esper.TrainingConfig.from_json_path(path).to_dict(), read(path))


def test_a_sweep_is_finished(command):
    kept = read(Path("sweep/1/result.json"))["history"]
    command(train_command.main, "resume=sweep")
    assert holds(read(Path("sweep/1/result.json"))["history"], kept)
    second = read(Path("sweep/2/result.json"))
    assert second["config"]["seed"] == 2 and len(second["history"]) == 1


def test_the_runs_are_reported_and_loaded():
    assert esper.report(".", quiet=True).is_file()
    assert all(name in Path("report.csv").read_text("utf-8-sig") for name in RUNS)
    rounds, decisions = esper.load(".")
    counts = {"lstm": 2, "racing": 1, "slotwise": 2, "search": 2, "sweep/1": 1}
    assert rounds["run"].value_counts().to_dict() == counts and len(decisions) == 8 * 2 * 6


@pytest.mark.parametrize("source", ["", "policy.pt", "checkpoints/latest.pt"])
@pytest.mark.parametrize("name", ["lstm", "slotwise"])
def test_a_policy_plays_from_its_run_its_file_and_its_checkpoint(name, source):
    first = load(f"controller-{name}.pt")["actions"][0]
    assert played(Path(name, source)) == [{"step": 0, **first}]


@pytest.mark.parametrize("name", ["lstm", "slotwise"])
def test_a_policy_starts_a_new_run(name):
    config = esper.TrainingConfig.from_json_path(f"{name}/config.json")
    config.rounds, config.seed, config.policy.warm_start = 1, 7, None
    config.policy.init_from = f"{name}/policy.pt"
    esper.train(config, run_dir="new", quiet=True)
    before, after = (load(f"{run}/policy.pt")["network"] for run in (name, "new"))
    assert max((after[key] - before[key]).abs().max() for key in before if "weight" in key) < 0.05


@pytest.mark.parametrize("source", ["search/recipe.yaml", "search"])
def test_a_recipe_plays_from_its_file_and_its_run(source):
    kept = yaml.safe_load(Path("search/recipe.yaml").read_text())["actions"]
    assert played(source, steps=6) == kept != []


def test_a_new_run_is_fitted_to_the_stored_forks():
    files = sorted(Path("slotwise/forks").glob("*.gz"))
    kept = [(path.read_bytes(), path.stat().st_mtime_ns) for path in files]
    config = esper.TrainingConfig.from_json_path("slotwise/config.json")
    config.rounds, config.policy.forks = 1, "slotwise/forks"
    assert len(esper.train(config, run_dir="new", quiet=True).history) == 1
    assert [(path.read_bytes(), path.stat().st_mtime_ns) for path in files] == kept != []
    assert f"made by unknown code ({len(files)})" in Path("new/events.jsonl").read_text()
    config.seed = 2
    with pytest.raises(esper.ConfigError, match="were played with seed=1"):
        esper.train(config, run_dir="other", quiet=True)


def test_an_evaluation_is_repeated():
    kept = read(Path("lstm/eval.json"))
    options = {"episodes": 2, "recipe": "search/recipe.yaml", "hardware": HERE, "quiet": True}
    found = esper.evaluate("lstm", **options)
    assert found.keys() >= kept.keys() and found["versus"].keys() >= kept["versus"].keys()
    assert found["recipe"] == kept["recipe"]
    for name in ("never", "recipe"):
        then, now = kept["policies"][name], found["policies"][name]
        assert now.keys() >= then.keys() and now["params"] == then["params"]
        # Processors round differently.
        assert now["quality"] == pytest.approx(then["quality"], abs=5)


@pytest.mark.parametrize("name", GROWN)
def test_a_grown_model_gives_its_outputs_and_grows_on(name):
    build, data = GROWN[name]
    model = esper.restore(f"{name}.pt", build()).eval()
    assert len(model.grafts) == 3
    assert torch.allclose(model(data()[0]), load(f"{name}-outputs.pt"), atol=1e-4)

    options = {"policy": "never", "episode_length": 1, "batches_per_step": 1, "quiet": True}
    sgd = {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.01), "budget": "batches"}
    again = esper.grow(model, [data()], [data()], **options, **sgd)
    restored = esper.restore(again.save("again.pt"), build()).eval()
    assert len(restored.grafts) == 3
    assert torch.equal(restored(data()[0]), again.model(data()[0]))


@pytest.mark.parametrize("name", GROWN)
def test_a_grown_models_state_dict_loads(name):
    build, data = GROWN[name]
    state, expected = load(f"{name}-state.pt"), load(f"{name}-outputs.pt")
    esper.load_state_dict(fresh := build(), state)
    assert torch.allclose(fresh.eval()(data()[0]), expected, atol=1e-4)

    grown = esper.restore(f"{name}.pt", build()).eval()
    nested = torch.nn.Sequential(grown)
    for model, prefix in ((grown, ""), (nested, "0.")):
        for parameter in model.parameters():
            torch.nn.init.zeros_(parameter)
        model.load_state_dict({prefix + key: value for key, value in state.items()})
        assert torch.allclose(model(data()[0]), expected, atol=1e-4)


@pytest.mark.parametrize("name", POLICIES)
def test_a_loop_goes_on_from_its_controllers_state(name):
    saved, loop = load(f"controller-{name}.pt"), Loop(POLICIES[name])
    for part in ("model", "optimizer", "controller"):
        getattr(loop, part).load_state_dict(saved[part])
    resumed = loop.controller.result()
    assert [record.action for record in resumed.history] == saved["actions"]
    assert torch.allclose(resumed.model(images()[0]), saved["outputs"], atol=1e-4)

    history = loop.run(EPISODE_LENGTH - STEPS_STORED).controller.result().history
    assert [record.step for record in history] == list(range(EPISODE_LENGTH))
    assert history[-1].train_loss < history[STEPS_STORED - 1].train_loss


def test_a_tables_inputs_and_model_predict():
    Path("table.csv").write_text(table_text())
    inputs, kept = esper.table_inputs("table.csv", "table/inputs.json"), load("table-outputs.pt")
    assert torch.allclose(inputs, kept["inputs"], atol=1e-6)
    grown = esper.restore("table/grown.pt", table_mlp()).eval()
    assert torch.allclose(grown(inputs), kept["outputs"], atol=1e-4)
    assert not esper.restore("table/ungrown.pt", table_mlp()).grafts


def test_esper_grow_takes_the_stored_settings_and_writes_the_same_keys(command):
    Path("table.csv").write_text(table_text())
    kept = read(Path("table/growth.json"))
    task = "task=table", "task.path=table.csv", "task.label=kind", "task.host.width=4"
    keys = "policy", "episode_length", "seed", "deterministic", "budget", "compare"
    settings = [f"{key}={kept['config'][key]}" for key in keys]
    command(grow_command.main, *task, *settings, "task.batches_per_step=2", "out=again")
    found = json.loads(Path("again/growth.json").read_bytes())
    assert found.keys() >= kept.keys() and found["slots"] == kept["slots"]
    for key in ("config", "before", "after", "test", "comparison"):
        assert found[key].keys() >= kept[key].keys()
    assert found["history"][0].keys() >= kept["history"][0].keys()
    assert found["history"][0]["action"] == kept["history"][0]["action"]
    assert holds(read(Path("again/inputs.json")), read(Path("table/inputs.json")) | {"format": 2})
