"""Faults in real processes, and the commands that recover from them."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from esper.cli.train import main
from esper.runs.folder import read_result
from experiments.benchmarks.kills import survives
from tests.support import TINY_ARGUMENTS, untimed

TRAIN = [sys.executable, "-m", "esper.cli.train"]


@contextmanager
def running(folder, *arguments):
    """A run with two workers that has finished its first round."""
    with psutil.Popen(
        [*TRAIN, *TINY_ARGUMENTS, "hardware.workers=2", "hydra.run.dir=run", *arguments],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell leaves Ctrl-C ignored in what it starts in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            next(line for line in process.stdout if line.startswith("round"))
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def history(run_dir):
    return untimed(read_result(Path(run_dir))[1])


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_stops_the_run_and_its_workers(command, tmp_path, stop):
    with running(tmp_path, "rounds=100000") as process:
        assert len(process.children()) == 2
        with pytest.raises(SystemExit, match="Another process is running"):
            command(main, "resume=run")
        process.send_signal(stop)
        printed, errors = process.communicate(
            timeout=60
        )  # ends when the workers' stderr closes too
    assert process.returncode != 0 and "Traceback" not in errors
    assert stop == signal.SIGKILL or f"esper-train resume={tmp_path / 'run'}" in printed
    assert not list(tmp_path.glob("esper-*"))


@pytest.mark.slow
def test_a_worker_that_dies_and_one_that_hangs_are_replaced(command, tmp_path):
    with running(tmp_path, "rounds=20", "hardware.hang_seconds=3") as process:
        dying, hanging = process.children()
        dying.send_signal(signal.SIGKILL)
        hanging.send_signal(signal.SIGSTOP)
        printed, _ = process.communicate(timeout=200)
    assert process.returncode == 0 and printed.count("run again") >= 2
    assert "code -9" in printed and "hung" in printed
    command(main, *TINY_ARGUMENTS, "rounds=20", "hydra.run.dir=calm")
    assert history("run") == history("calm")


@pytest.mark.slow
def test_a_run_survives_sigkill_at_random_moments(tmp_path):
    assert survives(3, tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("unshare"), reason="needs Linux mount namespaces")
def test_a_full_disk_is_explained_and_the_run_resumes(command, tmp_path):
    (tmp_path / "disk").mkdir()
    script = (
        'mount -t tmpfs -o size=700k tmpfs disk && "$@"; code=$?; cp -r disk/run run; exit $code'
    )
    small_disk = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"]
    tiny = [*TINY_ARGUMENTS, "ppo.race_episodes=0"]
    arguments = [*tiny, "rounds=500", "hydra.run.dir=disk/run"]
    stopped = subprocess.run([*small_disk, *TRAIN, *arguments], capture_output=True, text=True)
    assert stopped.returncode == 1 and "Traceback" not in stopped.stderr
    assert "No space left on device. Free some space." in stopped.stderr
    rounds = f"rounds={len(history('run')) + 2}"
    assert rounds != "rounds=2"
    command(main, "resume=run", rounds)
    command(main, *tiny, rounds, "hydra.run.dir=calm")
    assert history("run") == history("calm")
    assert not Path("run/failure.txt").exists()


def test_resume_takes_rounds_hardware_and_what_agrees_and_refuses_the_rest(command):
    command(main, *TINY_ARGUMENTS, "hydra.run.dir=my run")
    for conflict, key in [
        ("envs=3", "envs=3"),
        ("rewards=loss", "rewards.family"),
        ("preset=cifar10", "envs"),
    ]:
        with pytest.raises(SystemExit, match=f"{key}.* conflicts with"):
            command(main, "resume=my run", conflict)
    command(main, "resume=my run", *TINY_ARGUMENTS, "rounds=3", "hardware.hang_seconds=5")
    config = json.loads(Path("my run/config.json").read_text())
    assert (len(history("my run")), config["hardware"]["hang_seconds"]) == (3, 5)
    assert not Path("outputs").exists()


@pytest.mark.parametrize("folder", ["absent", "."])
def test_resume_refuses_a_folder_that_is_no_run(command, folder):
    with pytest.raises(SystemExit, match="Name a folder that esper-train wrote"):
        command(main, f"resume={folder}")
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("where", [[], ["hydra.run.dir=outputs/fixed"], ["-m"]])
def test_a_requeued_slurm_job_resumes_by_itself(command, monkeypatch, capsys, where):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    command(main, *TINY_ARGUMENTS, *where)
    (result,) = Path().rglob("result.json")
    (result.parent / "checkpoints/latest.pt").unlink()  # as if stopped in round 2
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    command(main, *TINY_ARGUMENTS, *where)
    assert "from round 2" in capsys.readouterr().out
    assert list(Path().rglob("result.json")) == [result]
    assert len(list(Path("outputs").iterdir())) == 1


def test_a_requeued_sweep_begins_its_other_jobs_in_the_same_folder(command, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    command(main, "-m", *TINY_ARGUMENTS, "seed=1,2")
    results = sorted(Path().rglob("result.json"))
    shutil.rmtree(results[1].parent)  # as if it had never begun
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    command(main, "-m", *TINY_ARGUMENTS, "seed=1,2")
    assert sorted(Path().rglob("result.json")) == results
