"""This study trains a policy for each random seed, and tests them against the baselines.

What is already in the output folder is kept or resumed, so the command can be run in parts.
With `--out experiments/results` it prints the tables of the runs that the repository keeps.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import esper
from esper import TrainingConfig
from esper.api.evaluate import evaluate_run
from esper.config import EvalConfig, PolicyConfig
from esper.config import preset as preset_config
from esper.evaluation.intervals import Estimate
from esper.runs.folder import RECIPE_FILE, holds_run, read_result
from esper.simic.scenario import load_scenario
from experiments.studies.tune_heuristic import tuned_heuristic
from experiments.tables import print_table

SEEDS = {"cifar10": [42, 1, 2], "digits": [42, 1, 2], "cifar10_blind": [42], "tinystories": [42]}
HOSTS = 30
TUNING_HOSTS = {"digits": 16}  # the other presets cost more, and get 4
# Not `never`: its gain is 0, so the lead over it is the gain itself.
BASELINES = ("heuristic", "random", "heavy", "plain", "scratch", "recipe", "replay")


def train_or_resume(config: TrainingConfig, run_dir: Path) -> None:
    """Start a run, or finish it if it has begun."""
    if not holds_run(run_dir):
        esper.train(config, run_dir=run_dir)
    elif len(read_result(run_dir)[1]) < config.rounds:
        esper.resume(run_dir)


def searched_recipe(config: TrainingConfig, run_dir: Path) -> Path:
    """Search for a recipe with the run's number of episodes, and return its file."""
    # Plans are ranked on the whole validation split and read no step's, so one batch will do.
    task = replace(config.task, step_val_size=config.task.batch_size)
    train_or_resume(replace(config, task=task, policy=PolicyConfig("search")), run_dir)
    return run_dir / RECIPE_FILE


def print_tables(folder: Path, seeds: list[int]) -> None:
    """Print the policy's gain and its lead over each baseline, a column for each random seed."""
    results = [json.loads((folder / f"seed={seed}" / "eval.json").read_text()) for seed in seeds]
    learned = (each["policies"]["learned"] for each in results)
    rows = [["gain", *(Estimate(each["gain"], *each["ci"]) for each in learned)]]
    for name in (name for name in BASELINES if name in results[0]["versus"]):
        leads = (each["versus"][name] for each in results)
        rows.append([f"over `{name}`", *(Estimate(each["diff"], *each["ci"]) for each in leads)])
    grown = (each["behaviour"]["final_seeds"].items() for each in results)
    rows.append(["grown (hosts)", *("; ".join(f"{k} ({n})" for k, n in each) for each in grown)])
    print_table(["", *(f"seed {seed}" for seed in seeds)], rows)


def main(preset: str, seeds: list[int] | None, search: bool, out: Path) -> None:
    """Train, search, tune the heuristic, evaluate, and print the results for one preset."""
    config = preset_config(preset)
    if preset != "digits":
        config = replace(config, rounds=50, envs=8)
    folder, seeds = out / preset, seeds or SEEDS[preset]
    runs = {seed: folder / f"seed={seed}" for seed in seeds}
    for seed, run_dir in runs.items():
        train_or_resume(replace(config, seed=seed), run_dir)
    recipe = str(searched_recipe(config, folder / "search")) if search else None
    best = tuned_heuristic(load_scenario(config), TUNING_HOSTS.get(preset, 4), folder)
    tuned = replace(config.policy.heuristic, **best)
    judged = replace(config, policy=replace(config.policy, heuristic=tuned))
    options = EvalConfig(episodes=HOSTS, recipe=recipe)
    baselines = {}  # every run meets the same hosts, so these play once
    for run_dir in runs.values():
        if not (run_dir / "eval.json").exists():
            evaluate_run(run_dir, load_scenario(judged), options, baselines)
    print_tables(folder, seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=SEEDS)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument(
        "--no-search", dest="search", action="store_false", help="omit that baseline"
    )
    parser.add_argument("--out", type=Path, default=Path("outputs/prove"))
    main(**vars(parser.parse_args()))
