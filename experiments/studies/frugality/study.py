"""This study measures what a policy gives up if it is charged for its seeds. See README.md.

The sweep is killed on purpose, and then resumed, evaluated and reported.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import esper
from experiments.studies.frugality import parts

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
TRAIN = [Path(sys.executable).with_name("esper-train"), f"plugins={parts.__name__}"]


def start_and_cut_off(out: Path, overrides: list[str]) -> None:
    """Start the sweep, and kill it during its second job, as a cluster's time limit would."""
    if out.exists():
        sys.exit(f"{out} exists. Name another folder with --out.")
    command = [*TRAIN, f"experiment={HERE / 'sweep.yaml'}", f"hydra.sweep.dir={out}", *overrides]
    with subprocess.Popen(command, cwd=ROOT) as sweep:
        while len(list(out.glob("*/policy.pt"))) < 2:
            if sweep.poll() is not None:
                sys.exit("The sweep ended before it could be cut off.")
            time.sleep(0.05)
        sweep.kill()


def finish(out: Path, hosts: int) -> None:
    """Resume, evaluate and report the sweep, and print the hosts' final sizes."""
    subprocess.run([*TRAIN, f"resume={out}"], cwd=ROOT, check=True)
    esper.evaluate(out, episodes=hosts, hardware={"workers": 1})
    esper.report(out)

    rounds = esper.load(out).rounds
    last = rounds[rounds["round"] == rounds["round"].max()]
    sizes = last.pivot(index="rewards.kwargs.price", columns="seed", values="params")
    print(f"\nParameters in the last round:\n{sizes.round().astype(int)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/frugality"))
    parser.add_argument("--hosts", type=int, default=10, help="fresh hosts to evaluate on")
    parser.add_argument("overrides", nargs="*", help="for esper-train, such as rounds=50")
    arguments = parser.parse_args()
    start_and_cut_off(arguments.out.resolve(), arguments.overrides)
    finish(arguments.out.resolve(), arguments.hosts)
