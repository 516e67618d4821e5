import csv
import json
from itertools import product

import pytest

import esper
from esper import ConfigError
from esper.cli.report import main
from esper.leyline.events import RanOn, RoundRecord
from esper.nissa.report.page import _curves
from esper.nissa.report.runs import find_runs
from esper.runs.folder import record_failure, write_result
from esper.runs.sweep_plan import PlannedJob, SweepPlan, write_plan
from tests.support import germinate, tiny_config, write_recipe

NASTY = "=1+1 <img src=x onerror=alert(1)> [red]$\\frac$"


def store(folder, gains, measure="accuracy", flops=(), **changes):
    folder.mkdir(parents=True)
    history = [
        RoundRecord(n, gain, 50, 400, 10, 1, measure, *flops)
        for n, gain in enumerate(gains, start=1)
    ]
    write_result(folder, tiny_config(**changes), history, RanOn("cpu", "torch"))


@pytest.fixture
def sweep(tmp_path):
    for seed, gain in enumerate([1, 2, 3]):
        store(tmp_path / f"sweep/small-{seed}", [0, gain], seed=seed)
    store(tmp_path / "other/large", [0, 9], n_envs=8)
    store(tmp_path / "sweep/cut-short", [99], seed=7)
    store(tmp_path / NASTY, [0, -4], policy={"name": "scripted", "recipe": NASTY})
    (tmp_path / "sweep/refused").mkdir()
    record_failure(tmp_path / "sweep/refused", ConfigError(NASTY))
    write_plan(tmp_path / "sweep", SweepPlan({"waiting": PlannedJob([], None)}))
    (tmp_path / "garbled").mkdir()
    (tmp_path / "garbled/result.json").write_text("{")
    return tmp_path


def test_runs_are_grouped_by_seed_and_ranked_and_none_is_dropped(sweep, command, capsys):
    command(main, sweep)
    with (sweep / "report.csv").open(encoding="utf-8-sig") as file:
        rows = {row["run"]: row for row in csv.DictReader(file)}
    assert len(rows) == 9 and rows["sweep/waiting"]["status"] == "not started"
    assert [rows[name]["rank"] for name in ("other/large", "sweep/small-0", "garbled")] == [
        "1",
        "2",
        "",
    ]
    small = rows["sweep/small-0"]
    assert [float(small[f"group_{key}"]) for key in ("gain", "low", "high")] == pytest.approx(
        [2, -0.484, 4.484], abs=1e-3
    )
    statuses = [rows[name]["status"] for name in ("sweep/cut-short", "sweep/refused", "garbled")]
    assert statuses == ["unfinished", "failed", "failed"]
    printed = capsys.readouterr().out
    assert "+2.00 [-0.48, +4.48]" in printed and f"failed: sweep/refused: {NASTY}" in printed


def test_names_and_values_stay_text(sweep):
    page = esper.report(sweep, quiet=True).read_text()
    assert "<img src=x" not in page and "&lt;img src=x" in page
    with (sweep / "report.csv").open(encoding="utf-8-sig") as file:
        row = next(row for row in csv.DictReader(file) if row["gain"] == "-4.0")
    assert row["run"] == f"'{NASTY}" and row["policy.recipe"].endswith(NASTY)


def test_a_folder_without_runs_is_refused(tmp_path, command):
    with pytest.raises(SystemExit, match="There are no runs in"):
        command(main, tmp_path / "absent")


def sheet(folder, name, monkeypatch):
    monkeypatch.setattr("esper.nissa.report.page._pictures", lambda ranking: {})
    esper.report(folder)
    with (folder / f"{name}.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def verdicts(folder, monkeypatch):
    return {(row["this"], row["less"]): row for row in sheet(folder, "differences", monkeypatch)}


def test_each_key_gets_its_difference_paired_by_seed(tmp_path, monkeypatch, capsys):
    luck, effect = {1: 0, 2: 50, 3: -30}, {1: 0.9, 2: 1.0, 3: 1.1}
    for seed, envs, family in product(luck, (2, 10), ("gain", "loss")):
        gain = luck[seed] + effect[seed] * (envs == 10) + (seed - 2) * (family == "loss")
        changes = {"seed": seed, "n_envs": envs, "rewards": {"family": family}}
        store(tmp_path / f"{seed}-{envs}-{family}", [0, gain], **changes)
    envs, family = verdicts(tmp_path, monkeypatch).values()
    figures = [float(envs[key]) for key in ("gain", "low", "high", "seeds")]
    assert figures == pytest.approx([1, 0.7516, 1.2484, 3], abs=1e-4)
    assert (envs["verdict"], family["verdict"]) == ("envs=10 gains more", "no clear difference")
    assert "envs=10 gains more" in capsys.readouterr().out
    assert "envs=10 gains more" in (tmp_path / "report.html").read_text()


def test_a_gain_that_had_more_compute_than_its_twin_says_so(tmp_path, monkeypatch, capsys):
    store(tmp_path / "equal", [0, 1], flops=(2e9, 2e9), max_seeds=1)
    store(tmp_path / "more", [0, 2], flops=(3e9, 2e9), max_seeds=2)
    rows = sheet(tmp_path, "report", monkeypatch)
    assert [float(row["compute_factor"]) for row in rows] == [1.5, 1]
    for text in (capsys.readouterr().out, (tmp_path / "report.html").read_text("utf-8")):
        assert "+2.00 at 1.50× the compute" in text and "max_seeds=2 at 1.50× the compute" in text
        assert text.count("× the compute") == 2 and "3 GFLOP" in text and "2 GFLOP" in text


def test_only_seeds_that_both_sides_finished_count(tmp_path, monkeypatch):
    for seed, envs in product((1, 2, 3), (2, 4)):
        gains = [0] if (seed, envs) == (3, 4) else [0, envs + seed / 100 * envs]
        store(tmp_path / f"{seed}-{envs}", gains, seed=seed, n_envs=envs)
    (row,) = verdicts(tmp_path, monkeypatch).values()
    assert (row["seeds"], row["low"], row["verdict"]) == ("2", "", "too few seeds to tell")


def test_a_parts_own_setting_is_a_key_and_goes_with_its_part(tmp_path, monkeypatch):
    own = [{"family": "frugal", "kwargs": {"price": price}} for price in (1, 2)]
    for number, rewards in enumerate([{"family": "gain"}, *own]):
        store(tmp_path / str(number), [0, number], rewards=rewards)
    found = {sides: row["gain"] for sides, row in verdicts(tmp_path, monkeypatch).items()}
    built_in = "rewards.family=gain rewards.kwargs.price=None"
    assert found == {
        ("rewards.kwargs.price=2", "rewards.kwargs.price=1"): "1.0",
        (built_in, "rewards.family=frugal rewards.kwargs.price=1"): "-1.0",
        (built_in, "rewards.family=frugal rewards.kwargs.price=2"): "-2.0",
    }


@pytest.mark.parametrize(
    ("other", "key"),
    [
        ({"task": {"dataset": "cifar10"}}, "task.dataset"),
        ({"task": {"host": {"channels": [9, 9, 9]}}}, "task.host.channels"),
        ({"rent_weight": 0}, "rent_weight"),
        ({"measure": "loss", "n_envs": 3}, "measure"),
    ],
)
def test_nothing_is_ranked_across_tasks_or_measures(tmp_path, monkeypatch, capsys, other, key):
    store(tmp_path / "usual", [0, 1])
    store(tmp_path / "other", [0, 40], **other)
    assert [row["rank"] for row in sheet(tmp_path, "report", monkeypatch)] == ["1", "1"]
    assert f"change the task or the measure: {key}." in capsys.readouterr().out
    assert not verdicts(tmp_path, monkeypatch)


def test_a_race_that_an_older_run_skipped_is_named(tmp_path, monkeypatch, capsys):
    for rounds, raced in ((5, 0), (6, 3)):
        folder = tmp_path / str(rounds)
        store(folder, [0] * rounds, rounds=rounds, envs=8, ppo={"race_episodes": 72})
        lines = (
            {"event": "round", "round": n + 1, "update": {} if n < raced else {"kl": 0}}
            for n in range(rounds)
        )
        (folder / "events.jsonl").write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    assert list(verdicts(tmp_path, monkeypatch)) == [
        ("rounds=6 race=3_rounds", "rounds=5 race=off")
    ]
    assert "did not have the race" in capsys.readouterr().out


def test_figures_from_the_race_are_marked(train, tmp_path, monkeypatch, capsys):
    for rounds in (1, 2):
        train(rounds=rounds, episode_length=1, ppo={"race_episodes": 2})
    assert list(verdicts(tmp_path, monkeypatch)) == [("rounds=2", "rounds=1")]
    assert "The figures of run-0 include rounds of the race" in capsys.readouterr().out


def test_two_recipes_under_one_path_are_two_experiments(train, tmp_path, monkeypatch):
    for seed, blueprint in enumerate(["norm", "norm", "conv_small"]):
        recipe = write_recipe(tmp_path / "mine.yaml", germinate("mid", blueprint))
        train(rounds=1, episode_length=1, seed=seed, policy={"name": "scripted", "recipe": recipe})
    named = {row["seed"]: row["policy.recipe"] for row in sheet(tmp_path, "report", monkeypatch)}
    assert named["0"] == named["1"] != named["2"] and named["2"].startswith(f"{recipe}@")


@pytest.mark.parametrize(
    ("envs", "unit", "mean"),
    [(2, "round", [[1, 5], [2, 15], [3, 25]]), (4, "episodes", [[4, 10], [6, 17.5]])],
)
def test_curves_count_episodes_when_envs_is_swept(tmp_path, envs, unit, mean):
    store(tmp_path / "first", [0, 10, 20], rounds=3, envs=2)
    store(tmp_path / "second", [10, 20, 30], rounds=3, envs=envs)
    (axes,) = _curves({"both": find_runs(tmp_path)}).axes
    assert axes.get_xlabel() == unit
    assert axes.lines[-1].get_xydata().tolist() == mean


def test_load_gives_the_rounds_and_the_decisions_of_a_run_or_a_sweep(train, tmp_path):
    results = [train(max_epochs=3, slots=slots) for slots in (["mid"], ["mid", "late"])]
    rounds, decisions = esper.load(tmp_path)
    assert list(rounds.gain) == [record.gain for result in results for record in result.history]
    assert rounds["update.kl"].notna().all() and set(rounds.seed) == {42}
    assert decisions.groupby("slots").size().to_dict() == {("mid",): 12, ("mid", "late"): 12}
    assert (decisions.blueprint.notna() == (decisions.op == "GERMINATE")).all()
    assert len(esper.load(results[0].run_dir).decisions) == 12
