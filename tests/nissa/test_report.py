import csv

import pytest

import esper
from esper import ConfigError
from esper.cli.report import main
from esper.leyline.events import RoundRecord
from esper.run_folder import record_failure, write_result
from tests.support import tiny_config

NASTY = "=1+1 <img src=x onerror=alert(1)> [red]$\\frac$"


def store(folder, gains, **changes):
    folder.mkdir(parents=True)
    history = [RoundRecord(n, gain, 50, 400, 10, 1) for n, gain in enumerate(gains, start=1)]
    write_result(folder, tiny_config(**changes), history)


@pytest.fixture
def sweep(tmp_path):
    for seed, gain in enumerate([1, 2, 3]):
        store(tmp_path / f"sweep/small-{seed}", [0, gain], seed=seed)
    store(tmp_path / "other/large", [0, 9], n_envs=8)
    store(tmp_path / "sweep/cut-short", [99], seed=7)
    store(tmp_path / NASTY, [0, -4], policy={"name": "scripted", "recipe": NASTY})
    (tmp_path / "sweep/refused").mkdir()
    record_failure(tmp_path / "sweep/refused", ConfigError(NASTY))
    (tmp_path / "garbled").mkdir()
    (tmp_path / "garbled/result.json").write_text("{")
    return tmp_path


def test_runs_are_grouped_by_seed_and_ranked_and_none_is_dropped(sweep, command, capsys):
    command(main, sweep)
    with (sweep / "report.csv").open(encoding="utf-8-sig") as file:
        rows = {row["run"]: row for row in csv.DictReader(file)}
    assert len(rows) == 8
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
