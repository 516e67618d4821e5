"""Wrote `messy/`, with commit d583fe6 first on the path.

Run it as `python -P -m tests.release.v0_2_0.write_messy`.
"""

import os
import shutil
import sys
from pathlib import Path

import torch

from esper.cli import train
from tests.release.v0_2_0.messy_data import TASKS, write_data

SMALL = (
    *("rounds=1", "envs=2", "episode_length=4", "memory_size=2", "ppo.race_episodes=0"),
    *("task.batches_per_step=2", "hardware=cpu", "hardware.workers=1"),
)
KEPT = "sweep.json", "result.json", "provenance.json", "events.jsonl", "policy.pt", "latest.pt"


def run(*arguments):
    sys.argv = ["esper", *SMALL, *arguments]
    train.main()


if __name__ == "__main__":
    (folder := Path(__file__).with_name("messy")).mkdir()
    os.chdir(folder)
    write_data()
    run(*TASKS["images"], "hydra.run.dir=images")
    run(*TASKS["table"], "seed=1,2", "hydra.sweep.dir=table", "hydra.sweep.subdir=${seed}", "-m")
    shutil.rmtree("table/2")  # as if the sweep had been stopped before that job
    for path in [each for each in folder.rglob("*") if each.is_file()]:
        if path.name not in KEPT:
            path.unlink()
        elif path.name == "latest.pt":  # the data's path becomes relative
            task = (state := torch.load(path))["config"]["task"]
            task["path"] = Path(task["path"]).name
            torch.save(state, path)
        elif path.suffix == ".json":
            path.write_text(path.read_text().replace(f"{folder}/", ""))
