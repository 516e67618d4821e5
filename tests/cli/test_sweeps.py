import json
import os
from pathlib import Path

import pytest

from esper.cli import launchers
from esper.cli.config_files import ready_experiments
from esper.cli.train import main
from esper.runs.folder import read_result
from tests.support import TINY_ARGUMENTS, run_python, untimed

SHORT = ["preset=digits", "rounds=2", "envs=2", "episode_length=3", "hardware=cpu"]


def results(folder="outputs"):
    paths = sorted(Path(folder).rglob("result.json"))
    return {path.parent.name: read_result(path.parent) for path in paths}


def launch(folder, *arguments):
    return run_python("-m", "esper.cli.train", *arguments, cwd=folder)


@pytest.mark.slow
def test_a_jobs_history_equals_that_of_the_same_run_alone_and_its_name_says_what_differs(command):
    command(main, "-m", *TINY_ARGUMENTS, "envs=1,3", "rewards=gain,loss")
    command(main, *TINY_ARGUMENTS, "envs=3", "rewards=loss", "hydra.run.dir=alone")
    jobs = results()
    assert len(jobs) == 4 == int(os.environ["ESPER_SWEEP_JOBS"])
    assert next(Path("outputs").iterdir()).name.startswith("preset=digits_seeds,rounds=2,")
    assert untimed(jobs["3_envs=3,rewards=loss"][1]) == untimed(results("alone")["alone"][1])


def test_when_jobs_fail_the_others_finish_and_each_failure_is_named(command):
    with pytest.raises(SystemExit) as stopped:
        command(main, "-m", *TINY_ARGUMENTS, "task.lr=1e5,0.05", "task.val_size=9999,100")
    lines = stopped.value.code.splitlines()
    assert lines[0] == "error: 3 of the sweep's jobs failed:"
    assert "0_task.lr=" in lines[1] and "task.val_size must be at most" in lines[1]
    assert "1_task.lr=" in lines[2] and "Lower task.lr" in lines[2]
    assert len(results()["3_task.lr=0.05,task.val_size=100"][1]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ready_experiments())
def test_every_ready_experiment_composes_and_has_three_seeds(jobs, name):
    configs = jobs(f"experiment={name}")
    assert {(c.seed, c.task.dataset) for c in configs} == {(n, "digits") for n in (1, 2, 3)}
    assert len(configs) >= 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice", [["experiment=my ideas/experiment/wide.yaml"], ["experiment=wide", "-cd", "my ideas"]]
)
def test_users_add_experiments_from_any_folder(command, choice):
    path = Path("my ideas/experiment/wide.yaml")
    path.parent.mkdir(parents=True)
    path.write_text(
        "# @package _global_\nseed: 9\n"
        "hydra: {mode: MULTIRUN, sweeper: {params: {max_seeds: '1,2'}}}\n"
    )
    command(main, *TINY_ARGUMENTS, *choice)
    assert [(c.seed, c.max_seeds) for c, _ in results().values()] == [(9, 1), (9, 2)]


@pytest.mark.parametrize(
    ("argument", "extra"),
    [
        ("launcher=joblib", "joblib"),
        ("hydra/launcher=submitit_slurm", "slurm"),
        ("sweeper=optuna", "optuna"),
    ],
)
def test_a_missing_extra_gets_its_install_command(command, monkeypatch, argument, extra):
    monkeypatch.setattr("esper.cli.arguments.find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=rf'pip install "\.\[{extra}\]"'):
        command(main, argument)


@pytest.mark.parametrize(("jobs", "workers"), [(1, 8), (2, 4), (16, 2), (-1, 2)])
def test_joblib_jobs_divide_the_cores(monkeypatch, jobs, workers):
    monkeypatch.setattr(launchers, "cpu_count", lambda: 8)
    launcher = type("Launcher", (), {"_target_": "JoblibLauncher", "n_jobs": jobs})
    monkeypatch.setenv("ESPER_SWEEP_JOBS", "4")
    assert launchers.workers_for_a_job(launcher, "cpu") == workers


@pytest.mark.slow
def test_joblib_runs_jobs_side_by_side_with_workers_inside_them(command, tmp_path):
    arguments = ["launcher=joblib", "hydra.launcher.n_jobs=2", "hardware.workers=2"]
    finished = launch(tmp_path, *SHORT, *arguments, "task.lr=0.05,1e5")
    assert finished.returncode == 1 and "1 of the sweep's jobs failed" in finished.stderr
    assert finished.stdout.count("2 workers") == 2
    command(main, *SHORT, "task.lr=0.05", "hardware.workers=1", "hydra.run.dir=alone")
    assert untimed(results()["0_task.lr=0.05"][1]) == untimed(results("alone")["alone"][1])


@pytest.mark.slow
def test_the_slurm_config_composes(command, capsys):
    command(main, "launcher=slurm", "--cfg", "hydra")
    assert "SlurmLauncher" in capsys.readouterr().out


@pytest.mark.slow
def test_optuna_maximises_the_validation_gain_and_outlasts_a_failed_trial(command, tmp_path):
    from esper.files import read_yaml
    from esper.leyline.events import final_gain

    search = ["sweeper=optuna", "hydra.sweeper.n_trials=6", "task.lr=choice(0.05,1e5)"]
    with pytest.raises(SystemExit, match="of the sweep's jobs failed"):
        command(main, *TINY_ARGUMENTS, *search)
    trials = results(tmp_path).values()
    assert len({config.ppo.lr for config, _ in trials}) == 6
    (summary,) = tmp_path.rglob("optimization_results.yaml")
    best = max(final_gain(history) for _, history in trials if history)
    assert read_yaml(summary)["best_value"] == pytest.approx(best)


@pytest.mark.parametrize(
    ("dual", "alone", "hardware"),
    [
        ("gain-vs-loss", "rewards=loss", []),
        ("shaped-vs-sparse", "rewards.mode=sparse", []),
        pytest.param(
            "gain-vs-loss",
            "rewards=loss",
            ["hardware.devices=[cpu:0,cpu:1]"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_dual_ab_trains_two_policies_round_by_round_on_the_same_hosts(
    command, capsys, dual, alone, hardware
):
    first, second = dual.split("-vs-")
    command(main, *TINY_ARGUMENTS, *hardware, f"dual_ab={dual}", "hydra.run.dir=duel")
    printed = capsys.readouterr().out
    assert printed.index(f"{second}:") < printed.index("round 2/2")
    assert "too few for an interval" in printed
    assert not hardware or all(f"cpu:{n}: environments 0-1" in printed for n in (0, 1))
    command(main, "resume=duel", "rounds=4")
    command(main, *TINY_ARGUMENTS, alone, "rounds=4", "hydra.run.dir=alone")
    arms, duel = results("duel"), json.loads(Path("duel/dual_ab.json").read_text())
    assert untimed(arms[second][1]) == untimed(results("alone")["alone"][1])
    differences = [a.gain - b.gain for a, b in zip(arms[first][1], arms[second][1], strict=True)]
    assert differences[0] == 0 and duel["diff"] == pytest.approx(sum(differences[2:]) / 2)
    assert duel["verdict"] in capsys.readouterr().out
