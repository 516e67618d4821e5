"""One damaged small file costs nothing but itself."""

import json
import shutil

import pytest

import esper
from esper import ConfigError
from esper.runs.folder import read_result, read_whole_result
from esper.tamiyo.policy_file import read_policy
from experiments.benchmarks.kills import what_happened
from tests.support import events_of, same_state, tiny_config, untimed

SHORT = {"max_epochs": 2, "n_envs": 1}
HARMS = {
    "cut": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "binary": lambda content: b"\xff\x00\xfe" + content[3:],
    "other JSON": lambda content: b"[1]",
    "a key": lambda content: content.replace(b'"n_envs"', b'"n_envz"'),
    "a value": lambda content: content.replace(b'"gain": ', b'"gain": null, "seconds": '),
}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A run of two rounds, and the same run with a third."""
    folder = tmp_path_factory.mktemp("whole")
    esper.train(tiny_config(**SHORT), run_dir=folder / "two", quiet=True)
    esper.resume(shutil.copytree(folder / "two", folder / "three"), rounds=3, quiet=True)
    return folder / "two", folder / "three"


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole[0], tmp_path / "run")


def harm(path, how="cut"):
    path.write_bytes(HARMS[how](path.read_bytes()))


@pytest.mark.parametrize("how", [*HARMS, "gone"])
def test_the_checkpoint_stands_in_for_the_result(whole, run, how, capsys):
    (run / "result.json").unlink() if how == "gone" else harm(run / "result.json", how)
    assert read_whole_result(run) == read_whole_result(whole[0])
    assert "latest.pt stands in" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["result.json", "config.json", "policy.pt", "recipe.yaml"])
def test_a_resume_goes_on_as_if_unharmed_and_mends_the_file(whole, run, name):
    harm(run / name)
    esper.resume(run, rounds=3, quiet=True)
    assert what_happened(run) == what_happened(whole[1])
    assert name == "result.json" or (run / name).read_bytes() == (whole[1] / name).read_bytes()
    assert len(json.loads((run / "result.json").read_bytes())["history"]) == 3


@pytest.mark.parametrize("line", [b'{"event": "deci', b"\xff\x00", b"[1]", b'{"round": "1"}'])
def test_a_damaged_event_costs_only_itself(whole, run, line, capsys):
    lines = (run / "events.jsonl").read_bytes().splitlines()
    (run / "events.jsonl").write_bytes(b"\n".join([*lines[:2], line, *lines[3:], b""]))
    esper.resume(run, rounds=3, quiet=True)
    expected = what_happened(whole[1])[1]
    assert what_happened(run)[1] == expected[:2] + expected[3:]
    assert "skipped line 3 of" in capsys.readouterr().err


def test_a_report_counts_a_run_with_damaged_files(run):
    harm(run / "result.json")
    broken = events_of(run, "timeline")[-1] | {"slots": 1}
    with (run / "events.jsonl").open("a") as events:
        events.write(f"[]\n{json.dumps(broken)}\n")
    assert "1 finished" in esper.report(run, quiet=True).read_text("utf-8")


def test_the_checkpoint_stands_in_for_the_policy(whole, run, capsys):
    harm(run / "policy.pt")
    assert same_state(read_policy(run).network, read_policy(whole[0]).network)
    assert "latest.pt stands in" in capsys.readouterr().err


def test_a_duel_resumes_without_its_own_result(train):
    first = train(dual_ab="gain-vs-loss", n_episodes=1, **SHORT)
    harm(first.run_dir / "result.json")
    assert untimed(esper.resume(first.run_dir, quiet=True).history) == untimed(first.history)


def test_rounds_that_were_played_never_pass_for_none(run):
    shutil.rmtree(run / "checkpoints")
    harm(run / "result.json")
    with pytest.raises(ConfigError, match=r"result\.json is damaged"):
        read_result(run)


def test_a_later_releases_result_is_not_taken_for_damaged(run):
    (run / "result.json").write_text('{"format": 99}')
    with pytest.raises(ConfigError, match="upgrade Esper"):
        read_result(run)
