"""`esper-train resume=SWEEP_DIR`."""

import json
import signal
import sys
from multiprocessing import get_context
from pathlib import Path

import pytest

import esper
from esper.cli.train import main
from esper.runs.folder import locked, read_result
from esper.runs.state import state_of
from esper.runs.sweep_plan import job_folders, read_plan
from tests.support import TINY_ARGUMENTS, untimed

QUICK = [*TINY_ARGUMENTS, "task.batches_per_step=1", "episode_length=2", "task.val_size=40"]
QUICK += ["task.host.channels=[4,8,8]", "ppo_epochs=1"]
# A trainer that meets the fault named in `fault.txt`, in the second round of seed 2.
TRIPWIRE = """
import os, pathlib, time, esper

class Trainer(esper.Trainer):
    def finish_round(self, episodes):
        fault = pathlib.Path("fault.txt")
        if fault.exists() and self.history:
            exec(fault.read_text(), globals() | {"seed": self.config.seed, "folder": self.folder})
        super().finish_round(episodes)
"""
TRIPPED = ["trainer._target_=tripwire.Trainer"]
TRUST = "trust=tripwire.Trainer"


@pytest.fixture
def fault(command, monkeypatch):
    Path("tripwire.py").write_text(TRIPWIRE)
    yield Path("fault.txt")
    sys.modules.pop("tripwire", None)


def histories(sweep):
    return {job.name: untimed(state_of(job).history) for job in job_folders(Path(sweep))}


def undisturbed(sweep):
    """The history that each job has when it is run alone, from its settings in the plan."""
    planned = read_plan(Path(sweep)).jobs
    configs = {name: esper.TrainingConfig.from_dict(job.config) for name, job in planned.items()}
    return {name: untimed(esper.train(each, quiet=True).history) for name, each in configs.items()}


def statuses(sweep):
    return [state_of(job).status for job in job_folders(Path(sweep))]


def files_of(job):
    return {path: path.read_bytes() for path in Path(job).rglob("*") if path.is_file()}


@pytest.mark.slow
def test_done_jobs_are_left_alone_and_failed_cut_off_and_unstarted_ones_finish(
    command, fault, capsys, monkeypatch, tmp_path
):
    sweep = ["-m", *QUICK, *TRIPPED, "seed=1,2,3,4"]
    fault.write_text("assert seed != 2, 'a bug'\nif seed == 3: raise KeyboardInterrupt")
    with pytest.raises(SystemExit):
        command(main, *sweep, "hydra.sweep.dir=a=1,b")
    assert f"esper-train resume={tmp_path / 'a=1,b'}\n" in capsys.readouterr().err
    assert statuses("a=1,b") == ["finished", "failed", "unfinished", "not started"]

    fault.unlink()
    done = files_of("a=1,b/0_seed=1")
    for extra, refusal in [([], "add trust="), ([TRUST, "envs=3"], "envs=3 conflicts")]:
        with pytest.raises(SystemExit, match=refusal):
            command(main, "resume=a=1,b", *extra)
    assert statuses("a=1,b") == ["finished", "failed", "unfinished", "not started"]
    command(main, "resume=a=1,b", TRUST, "hydra/launcher=basic")
    assert histories("a=1,b") == undisturbed("a=1,b") and set(statuses("a=1,b")) == {"finished"}
    assert files_of("a=1,b/0_seed=1") == done
    assert "seed=4" in Path("a=1,b/3_seed=4/.hydra/overrides.yaml").read_text()
    command(main, "resume=a=1,b")
    assert "4 of the sweep's 4 jobs have finished" in capsys.readouterr().err


def test_a_resume_extends_every_job_and_names_those_that_it_cannot_finish(command):
    with pytest.raises(SystemExit, match="1 of the sweep's jobs failed"):
        sweep = "policy=never,random,scripted", "rounds=1", "hydra.sweep.dir=sweep"
        command(main, "-m", *QUICK, *sweep)
    result = Path("sweep/0_policy=never/result.json")
    result.write_text(result.read_text().replace('"n_episodes": 1', '"n_episodes": 2'))
    with locked(result.parent), pytest.raises(SystemExit) as stopped:
        command(main, "resume=sweep", "rounds=2")
    assert "0_policy=never: it is still running" in stopped.value.code
    assert "2_policy=scripted: policy=scripted needs" in stopped.value.code
    assert statuses("sweep") == ["unfinished", "finished", "failed"]
    assert len(read_result(Path("sweep/1_policy=random"))[1]) == 2


def test_a_sweep_without_a_plan_finishes_the_jobs_that_began(command, capsys):
    command(main, "-m", *QUICK, "rounds=1", "dual_ab=gain-vs-loss", "hydra.sweep.dir=old")
    Path("old/sweep.json").unlink()
    command(main, "resume=old", "rounds=2")
    assert "Only those that have begun are known" in capsys.readouterr().err
    assert statuses("old") == ["finished"] and len(read_result(Path("old/0/loss"))[1]) == 2
    with pytest.raises(esper.ConfigError, match="is a sweep"):
        esper.resume("old")


@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ({"jobs": {"../out": {"overrides": [], "config": None}}}, "outside the sweep's folder"),
        ({"jobs": 3}, "sweep.json is damaged"),
        ({"format": 99}, "upgrade Esper"),
    ],
)
def test_a_plan_that_is_not_sound_is_refused(command, change, refusal):
    Path("sweep.json").write_text(json.dumps({"format": 1, "jobs": {}, "search": None} | change))
    with pytest.raises(SystemExit, match=refusal):
        command(main, "resume=.")


@pytest.mark.slow
def test_a_sweep_finishes_after_sigterm_and_after_sigkill(command, fault):
    def exit_code(stop, seed, *arguments):
        fault.write_text(f"if seed == {seed}: os.kill(os.getpid(), {stop.value}); time.sleep(60)")
        # A fork has PyTorch loaded already.
        process = get_context("fork").Process(target=command, args=(main, *arguments))
        process.start()
        process.join()
        fault.unlink()
        return process.exitcode

    sweep = "-m", *QUICK, *TRIPPED, "seed=1,2,3", "hydra.sweep.dir=cut"
    assert exit_code(signal.SIGTERM, 1, *sweep) == 130
    assert statuses("cut") == ["unfinished", "not started", "not started"]
    assert exit_code(signal.SIGKILL, 2, "resume=cut", TRUST) == -signal.SIGKILL
    assert statuses("cut") == ["finished", "unfinished", "not started"]
    command(main, "resume=cut", TRUST, "launcher=joblib", "hydra.launcher.n_jobs=1")
    assert histories("cut") == undisturbed("cut") and set(statuses("cut")) == {"finished"}


@pytest.mark.slow
def test_with_submitit_a_killed_job_does_not_speak_for_one_that_still_runs(
    command, fault, monkeypatch, capsys
):
    from submitit import Job

    # The first job is killed. The second goes on only once something waits for it, after that.
    fault.write_text(
        "if seed == 1: os.kill(os.getpid(), 9)\n"
        "while len(list(pathlib.Path().glob('awaited-*'))) < 2: time.sleep(0.1)"
    )
    wait = Job.wait
    monkeypatch.setattr(Job, "wait", lambda job: Path(f"awaited-{job.job_id}").touch() or wait(job))
    monkeypatch.setattr(Job, "_results_timeout_s", 0)
    sweep = "launcher=slurm_local", "seed=1,2", "hydra.sweep.dir=sweep"
    with pytest.raises(SystemExit, match="1 of the sweep's jobs did not finish") as stopped:
        command(main, *QUICK, *TRIPPED, *sweep)
    assert "0_seed=1: cut off after 1 of 2 rounds" in stopped.value.code
    assert stopped.value.code.endswith("sweep launcher=slurm_local")
    assert statuses("sweep") == ["unfinished", "finished"]
    fault.unlink()
    command(main, "resume=sweep", TRUST)
    assert "It began with LocalLauncher" in capsys.readouterr().err
    assert statuses("sweep") == ["finished", "finished"]


@pytest.mark.slow
def test_a_search_draws_the_trials_that_it_would_have(command, fault):
    options = "hydra.sweeper.n_trials=4", "hydra.sweeper.sampler.n_startup_trials=2"
    search = [*QUICK, *TRIPPED, "sweeper=optuna", *options, "rewards=gain,loss"]
    command(main, *search, "hydra.sweep.dir=calm")
    fault.write_text("if folder.name.startswith('2_'): raise KeyboardInterrupt")
    with pytest.raises(SystemExit):
        command(main, *search, "hydra.sweep.dir=cut")
    fault.unlink()
    command(main, "resume=cut", TRUST)
    assert histories("cut") == histories("calm") and len(histories("cut")) == 4
    calm, cut = (Path(each, "optimization_results.yaml").read_text() for each in ("calm", "cut"))
    assert calm == cut

    plan = json.loads(Path("cut/sweep.json").read_text())
    plan["search"]["space"].append("hydra.job.name=other")
    Path("cut/sweep.json").write_text(json.dumps(plan))
    with pytest.raises(SystemExit, match="a search that Esper did not write"):
        command(main, "resume=cut", TRUST, "rounds=3")
