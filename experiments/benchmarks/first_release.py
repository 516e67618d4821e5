"""This module times whole rounds of version 0.1.0, with that commit's own benchmark code."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

COMMIT = "e220da5"
SCRIPT = """
import json, sys
from experiments import measurements

cifar = measurements.cifar

def scripted():
    scenario = cifar()
    scenario.config.policy.name, scenario.config.policy.recipe = "scripted", sys.argv[1]
    return scenario

measurements.cifar = scripted
print(json.dumps(measurements.whole_rounds()))
"""


def unpack(folder: Path) -> None:
    """Extract version 0.1.0 from git into a folder."""
    archive = subprocess.check_output(["git", "archive", COMMIT], cwd=Path(__file__).parents[2])
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")


def whole_rounds(folder: Path, recipe: Path, environment: dict[str, str]) -> dict[str, float]:
    """Measure the unpacked version's throughput on rounds that follow a recipe."""
    command, environment = (
        [sys.executable, "-c", SCRIPT, recipe],
        environment | {"PYTHONPATH": str(folder)},
    )
    return json.loads(subprocess.check_output(command, cwd=folder, env=environment))


def main_job(folder: Path, rounds: int) -> list[float]:
    """Train `preset=cifar10` with the unpacked version, and return each round's seconds."""
    job = "preset=cifar10", f"rounds={rounds}", "envs=8", "hydra.run.dir=run"
    command = [sys.executable, "-m", "esper.cli.train", *job]
    environment = os.environ | {"PYTHONPATH": str(folder)}
    subprocess.run(command, cwd=folder, env=environment, check=True, stdout=sys.stderr)
    history = json.loads((folder / "run/result.json").read_text())["history"]
    return [entry["seconds"] for entry in history]
