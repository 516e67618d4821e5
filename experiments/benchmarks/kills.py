"""This check kills and resumes a run at random moments, and compares it with an unbroken one."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

import esper
from esper.nissa.event_log import read_events
from esper.runs.folder import read_result

TRAIN = [sys.executable, "-m", "esper.cli.train"]
# Rounds this short spend much of their time writing, which is where a kill could do harm.
SMALL = [
    "preset=digits_seeds",
    "envs=2",
    "episode_length=2",
    "task.batches_per_step=1",
    "hardware=cpu",
]
SMALL += ["ppo.race_episodes=4"]  # so that both the race and PPO are interrupted


def kill_once(arguments: list[str], draw: random.Random) -> bool:
    """Kill a run soon after its first new round. Return whether it was still going."""
    with psutil.Popen([*TRAIN, *arguments], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("round"))
        workers = process.children()
        time.sleep(draw.uniform(0, 0.25))
        process.kill()
    assert not psutil.wait_procs(workers, timeout=20)[1], "a worker outlived its parent"
    return process.returncode != 0


def what_happened(run_dir: Path) -> tuple[list[object], list[object]]:
    """Return a run's history and events, without their timings."""
    history = [replace(record, seconds=0) for record in read_result(run_dir)[1]]
    return history, [line | {"seconds": 0} for _, line in read_events(run_dir)]


def survives(kills: int, folder: Path) -> bool:
    """Tell whether a run that is killed that many times ends as an unbroken one does."""
    draw, killed = random.Random(0), folder / "killed"
    start, resume = [*SMALL, "rounds=10000", f"hydra.run.dir={killed}"], [f"resume={killed}"]
    for number in range(kills):
        workers = f"hardware.workers={2 if number % 3 == 2 else 1}"
        assert kill_once([*(resume if number else start), workers], draw)
    rounds = len(read_result(killed)[1]) + 3
    esper.resume(killed, rounds=rounds, hardware={"workers": 1}, quiet=True)
    esper.train(read_result(killed)[0], run_dir=folder / "calm", quiet=True)
    print(f"{kills} kills in a run of {rounds} rounds")
    return what_happened(killed) == what_happened(folder / "calm")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    with tempfile.TemporaryDirectory() as scratch:
        same = survives(parser.parse_args().kills, Path(scratch))
    print("The history and the events are", "identical." if same else "DIFFERENT.")
    sys.exit(not same)
