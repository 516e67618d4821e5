"""Wrote `retired/`, a run of a preset that 0.2.0 was the last to have.

Run it as `python -P -m tests.release.v0_2_0.write_retired`, with commit d583fe6 first on the path.
"""

import os
import sys
from pathlib import Path

from esper.cli import train

ARGUMENTS = (
    *("preset=generalist", "task=digits", "rounds=1", "envs=2", "episode_length=4"),
    *("memory_size=4", "policy.warm_start_rounds=1", "hardware=cpu", "hardware.workers=1"),
    *("-m", "seed=1", "hydra.sweep.dir=retired", "hydra.sweep.subdir=${seed}"),
)
LEFT_OUT = ".lock", "events.out.*", "best.pt", "hydra.yaml", "multirun.yaml", "report.*"

if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    sys.argv = ["esper", *ARGUMENTS]
    train.main()
    for path in [path for pattern in LEFT_OUT for path in Path("retired").rglob(pattern)]:
        path.unlink()
