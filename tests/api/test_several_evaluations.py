import json
from collections import Counter

import pytest

import esper
from esper.cli.eval import main
from esper.evaluation import plain
from esper.tasks.resizing import Resize
from esper.tolaria.groups import _Group
from tests.support import tiny_config

HERE = {"hardware": {"backend": "cpu", "workers": 1}, "episodes": 2}
SHORT = {"n_episodes": 1, "max_epochs": 3, "task": {"batches_per_step": 1, "val_size": 40}}


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(plain, "GRID", [Resize(1.5, ())])
    monkeypatch.setattr("esper.api.evaluate.draw_comparison", lambda each: b"%d" % each["seed"])
    monkeypatch.setattr("esper.nissa.report.page._pictures", lambda ranking: {})


@pytest.mark.slow
def test_a_sweep_is_compared_on_the_same_hosts_and_each_baseline_runs_once(
    train, tmp_path, monkeypatch, capsys
):
    runs = [train(**SHORT, budget="compute", seed=seed).run_dir for seed in (1, 2)]
    runs += [train(**SHORT, budget="compute", seed=1, max_seeds=1).run_dir]
    train(**SHORT, policy={"name": "never"})
    alone = [esper.evaluate(each, quiet=True, **HERE) for each in runs[1:]]

    played, begin = Counter(), _Group.__init__

    def counted(self, setup, players):
        for spec in (each.spec for each in players.values()):
            played["plain" if spec.stand_in else type(spec.policy(0)).__name__] += not spec.pregrown
        begin(self, setup, players)

    monkeypatch.setattr(_Group, "__init__", counted)
    together = esper.evaluate(tmp_path, **HERE)
    assert [together["run-1"], together["run-2"]] == alone and len(together) == 3
    # Two hosts each, and a flattened head. With max_seeds=1 the growing baselines play again.
    assert (played["plain"], played["RandomTamiyo"], played["LearnedTamiyo"]) == (3, 4, 6)
    printed = capsys.readouterr().out
    assert "run-3, which has policy=never" in printed and printed.count("the same 2 fresh") == 1

    esper.report(tmp_path)
    printed = capsys.readouterr().out
    mean = sum(together[name]["policies"]["learned"]["gain"] for name in ("run-0", "run-1")) / 2
    tested = printed.partition("Results on test, 2 hosts of seed 0, deterministic actions\n")[2]
    assert f"{mean:+.2f} [" in tested and "2 seeds" in tested and "too few seeds" in tested


def test_the_command_takes_several_runs_and_parts_those_on_other_hosts(command, capsys):
    for name, steps in (("a=1,b", 3), ("c", 2)):
        esper.train(tiny_config(**SHORT | {"max_epochs": steps}), run_dir=name, quiet=True)
    command(main, "run=a=1,b", "run=c", "episodes=2", "hardware.workers=1")
    assert capsys.readouterr().out.count("the same 2 fresh") == 2
    with pytest.raises(SystemExit, match="absent is no folder"):
        command(main, "run=[c,absent]")


def test_an_evaluation_with_other_settings_keeps_the_one_before(train, capsys):
    run_dir = train(**SHORT).run_dir
    first = esper.evaluate(run_dir, quiet=True, **HERE)
    esper.evaluate(run_dir, quiet=True, **HERE)
    assert not (run_dir / "earlier_evals").exists()
    second = esper.evaluate(run_dir, seed=1, quiet=True, **HERE)
    kept, picture = sorted((run_dir / "earlier_evals").iterdir())
    assert json.loads(kept.read_text()) == first and picture.read_bytes() == b"0"
    assert json.loads((run_dir / "eval.json").read_text()) == second

    esper.resume(run_dir, rounds=2, quiet=True)
    esper.report(run_dir)
    printed = capsys.readouterr().out
    assert all(f"seed {n}, deterministic actions, the policy of round 1" in printed for n in (0, 1))
