"""This study trains a policy for each random seed, and tests them against the baselines.

What is already in the output folder is kept or resumed, so the command can be run in parts.
With `--out experiments/results` it prints the table of the runs that the repository keeps.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import esper
from esper import TrainingConfig
from esper.config import preset as preset_config
from esper.evaluation.intervals import Estimate, paired_difference
from esper.runs.folder import holds_run, read_result
from esper.runs.provenance import commit, read_provenance
from experiments.tables import print_table

SEEDS = {"cifar10": [42, 1, 2], "digits": [42, 1, 2]}
# Not `never`: its gain is 0, so the lead over it is the gain itself.
BASELINES = ("replay", "recipe", "heuristic", "random", "scratch", "plain", "oracle")


def train_or_resume(config: TrainingConfig, run_dir: Path) -> None:
    """Start a run, or finish it if it has begun."""
    if not holds_run(run_dir):
        esper.train(config, run_dir=run_dir, quiet=True)
    elif len(read_result(run_dir)[1]) < config.rounds:
        esper.resume(run_dir, quiet=True)
    elif (made := read_provenance(run_dir)) and made.launches[-1].commit != commit():
        print(f"{run_dir} is used as it is, though commit {made.launches[-1].commit} trained it.")


def print_tables(folder: Path, seeds: list[int]) -> None:
    """Print the policy's gain and its lead over each baseline, a column for each random seed."""
    results = [json.loads((folder / f"seed={seed}" / "eval.json").read_text()) for seed in seeds]
    learned = (each["policies"]["learned"] for each in results)
    rows = [["gain", *(Estimate(each["gain"], *each["ci"]) for each in learned)]]
    for name in (name for name in BASELINES if name in results[0]["versus"]):
        leads = (each["versus"][name] for each in results)
        rows.append([f"over `{name}`", *(Estimate(each["diff"], *each["ci"]) for each in leads)])
    policies = results[0]["policies"]
    room = paired_difference(policies["oracle"]["gains"], policies["recipe"]["gains"])
    closed = (f"{each['versus']['recipe']['diff'] / room.mean:.0%}" for each in results)
    rows.append([f"share of `oracle`'s lead over `recipe`, which is {room}", *closed])
    print_table(["", *(f"seed {seed}" for seed in seeds)], rows)


def main(preset: str, seeds: list[int] | None, out: Path) -> None:
    """Train, evaluate, and print the results for one preset."""
    config = preset_config(preset)
    if preset != "digits":
        config = replace(config, rounds=50, envs=8)
    folder, seeds = out / preset, seeds or SEEDS.get(preset, [config.seed])
    runs = [folder / f"seed={seed}" for seed in seeds]
    if not all((run_dir / "eval.json").exists() for run_dir in runs):
        for seed, run_dir in zip(seeds, runs, strict=True):
            train_or_resume(replace(config, seed=seed), run_dir)
        esper.evaluate(runs)  # every run meets the same hosts, so the baselines play once
    print_tables(folder, seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("outputs/prove"))
    main(**vars(parser.parse_args()))
