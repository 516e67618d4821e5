"""What commit e220da5 stored still opens, whole. These tests never change."""

import json
import math
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml

import esper
from tests.release.models import GROWN, cnn, images

HERE = {"backend": "cpu", "workers": 1}


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("stored"), tmp_path / "stored"))


def read(path):
    return json.loads(path.read_text("utf-8"))


def events(run_dir):
    return [json.loads(line) for line in (run_dir / "events.jsonl").read_text().splitlines()]


def holds(found, kept):
    """Whether all that was kept is still there. A later release may add to it."""
    if isinstance(kept, dict):
        return all(key in found and holds(found[key], value) for key, value in kept.items())
    if isinstance(kept, list):
        return len(found) >= len(kept) and all(map(holds, found, kept))
    return found == kept


def grow(policy):
    torch.manual_seed(0)
    options = {"episode_length": 6, "batches_per_step": 1, "quiet": True}
    return esper.grow(cnn(), [images()], [images()], policy=policy, **options)


def actions(result):
    steps = (record for record in result.history if record.action["op"] != "WAIT")
    return [{"step": record.step, **record.action} for record in steps]


@pytest.mark.parametrize(
    ("name", "arms"), [("lstm", [""]), ("search", [""]), ("dual_ab", ["gain", "loss"])]
)
def test_a_run_resumes_with_its_history_and_events(stored, name, arms):
    folders = {arm: stored / name / arm for arm in arms}
    before = {arm: (read(each / "result.json"), events(each)) for arm, each in folders.items()}
    result = esper.resume(stored / name, rounds=3, quiet=True)
    for arm, (kept, logged) in before.items():
        history = [asdict(record) for record in (result.arms[arm] if arm else result).history]
        assert holds(history, kept["history"]) and [r["round"] for r in history] == [1, 2, 3]
        assert history[2]["train_samples"] > 0 and math.isfinite(history[2]["gain"])
        assert holds(events(folders[arm])[1:], logged[1:])
        rounds = [line["round"] for line in events(folders[arm]) if line["event"] == "round"]
        assert rounds == [1, 2, 3]
    assert len(esper.resume(stored / name, rounds=4, quiet=True).history) == 4


def test_a_resumed_policy_goes_on_from_its_stored_weights(stored):
    before = torch.load(stored / "policy.pt", weights_only=True)["network"]
    esper.resume(stored / "lstm", rounds=3, quiet=True)
    after = torch.load(stored / "lstm/policy.pt", weights_only=True)["network"]
    assert after["normalizer.count"] == before["normalizer.count"] + 2 * 6
    assert 0 < (after["lstm.weight_hh_l0"] - before["lstm.weight_hh_l0"]).abs().max() < 0.02


@pytest.mark.parametrize("name", ["lstm", "search", "dual_ab"])
def test_a_config_keeps_its_values(stored, name):
    kept = read(stored / name / "config.json")
    found = esper.TrainingConfig.from_json_path(stored / name / "config.json").to_dict()
    assert kept["task"]["host"].pop("_target_") is None  # the built-in host may get a name
    assert holds(found, kept)


def test_the_runs_are_reported(stored):
    assert esper.report(stored, quiet=True).is_file()
    table = (stored / "report.csv").read_text("utf-8-sig")
    assert all(name in table for name in ("lstm", "search", "dual_ab/gain", "dual_ab/loss"))
    assert table.count("finished") == 4 and "unfinished" not in table


def test_a_policy_plays_from_its_file_its_run_and_its_checkpoint(stored):
    sources = "policy.pt", "lstm", "lstm/checkpoints/latest.pt"
    first, *others = (grow(stored / source) for source in sources)
    assert first.history[0].action["op"] == "GERMINATE"
    assert all(other.history == first.history for other in others)


def test_a_policy_starts_a_new_run(stored):
    values = read(stored / "lstm/config.json")
    values["policy"]["init_from"], values["n_episodes"] = str(stored / "policy.pt"), 1
    esper.train(esper.TrainingConfig.from_dict(values), run_dir=stored / "new", quiet=True)
    network = torch.load(stored / "new/policy.pt", weights_only=True)["network"]
    assert network["normalizer.count"] == 3 * 2 * 6


@pytest.mark.parametrize("source", ["recipe.yaml", "search"])
def test_a_recipe_plays_from_its_file_and_its_run(stored, source):
    kept = yaml.safe_load((stored / "recipe.yaml").read_text())["actions"]
    assert actions(grow(stored / source)) == kept != []


def test_an_evaluation_is_repeated(stored):
    kept = read(stored / "lstm/eval.json")
    options = {"episodes": 2, "recipe": stored / "recipe.yaml", "hardware": HERE, "quiet": True}
    found = esper.evaluate(stored / "lstm", **options)
    assert found.keys() >= kept.keys() and found["versus"].keys() >= kept["versus"].keys()
    assert found["recipe"] == kept["recipe"]
    for name in ("learned", "never", "random", "recipe", "scratch"):
        then, now = kept["policies"][name], found["policies"][name]
        assert now.keys() >= then.keys() and now["params"] == then["params"]
        # Processors round differently.
        assert now["quality"] == pytest.approx(then["quality"], abs=5)


@pytest.mark.parametrize(("times", "seeds"), [("once", 3), ("twice", 6)])
@pytest.mark.parametrize("name", GROWN)
def test_a_grown_model_gives_its_outputs_and_grows_on(stored, name, times, seeds):
    build, data = GROWN[name]
    model = esper.restore(stored / f"{name}-{times}.pt", build()).eval()
    expected = torch.load(stored / f"{name}-{times}-outputs.pt", weights_only=True)
    assert len(model.grafts) == seeds
    assert torch.allclose(model(data()[0]), expected, atol=1e-4)
    assert torch.allclose(model.host(data()[0]), expected, atol=1e-4)

    options = {"policy": "never", "episode_length": 1, "batches_per_step": 1, "quiet": True}
    again = esper.grow(model, [data()], [data()], **options)
    restored = esper.restore(again.save(stored / "again.pt"), build()).eval()
    assert len(restored.grafts) == seeds
    assert torch.equal(restored(data()[0]), again.model(data()[0]))
