"""Trains a policy for each seed, searches for a recipe, and compares them all on the test split.

What is already in the output folder is kept or resumed, so the command can be run in parts.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import esper
from esper import TrainingConfig
from esper.config import PolicyConfig
from esper.leyline.events import last_rounds
from esper.nissa.event_log import read_events
from esper.nissa.intervals import Estimate
from esper.run_folder import holds_run, read_result
from experiments.tables import print_table
from experiments.tune_heuristic import CANDIDATES

SEEDS = {"cifar10": [42, 1, 2], "cifar10_blind": [42], "digits": [42, 1, 2, 3, 4]}
# The winner of `tune_heuristic`, where it has been run.
TUNED = {"digits": "keeps more"}
# Not `never`: its gain is 0, so the lead over it is the gain itself.
RIVALS = ("heuristic", "random", "scratch", "recipe")


def trained(config: TrainingConfig, run_dir: Path) -> Path:
    if not holds_run(run_dir):
        esper.train(config, run_dir=run_dir)
    elif len(read_result(run_dir)[1]) < config.n_episodes:
        esper.resume(run_dir)
    return run_dir


def critic(run_dir: Path) -> str:
    updates = [line["update"] for _, line in read_events(run_dir) if line["event"] == "round"]
    last = updates[-len(last_rounds(read_result(run_dir)[1])) :]
    whole, head = (
        fmean(u[name] for u in last) for name in ("explained_variance", "explained_variance_head")
    )
    return f"{whole:.2f} ({head:+.2f})"


def print_tables(runs: dict[int, Path]) -> None:
    gains, habits = [], []
    for seed, run_dir in runs.items():
        result = json.loads((run_dir / "eval.json").read_text())
        learned, did = result["policies"]["learned"], result["behaviour"]
        versus = (result["versus"][name] for name in RIVALS)
        leads = (Estimate(each["diff"], *each["ci"]) for each in versus)
        gains.append([seed, Estimate(learned["gain"], *learned["ci"]), *leads])
        seeds, count = next(iter(did["final_seeds"].items()))
        always, acting = did["heuristic_agreement"], did["heuristic_agreement_when_acting"]
        usual = f"{seeds} ({count} of {result['episodes']})"
        habits.append([seed, usual, critic(run_dir), f"{always:.0%} ({acting:.0%})"])
    print_table(["seed", "gain", *(f"over {name}" for name in RIVALS)], gains)
    about = ["usual final seeds", "explained variance (of the head)", "agreement (when acting)"]
    print_table(["seed", *about], habits)


def main(preset: str, seeds: list[int] | None, recipe: Path | None, out: Path) -> None:
    if preset not in TUNED:
        raise SystemExit(f"Run tune_heuristic on {preset} first, and name its winner in TUNED.")
    config = getattr(TrainingConfig, f"for_{preset}")()
    if preset != "digits":
        config = replace(config, n_episodes=50, n_envs=8)
    search = replace(config, policy=PolicyConfig("search"))
    recipe = recipe or trained(search, out / preset / "search") / "recipe.yaml"
    runs = {}
    for seed in seeds or SEEDS[preset]:
        runs[seed] = trained(replace(config, seed=seed), out / preset / f"seed={seed}")
        if not (runs[seed] / "eval.json").exists():
            heuristic = CANDIDATES[TUNED[preset]]
            esper.evaluate(runs[seed], episodes=30, recipe=recipe, heuristic=heuristic)
    print_tables(runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=SEEDS)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--recipe", type=Path, help="a search's winner, to skip the search")
    parser.add_argument("--out", type=Path, default=Path("outputs/prove"))
    main(**vars(parser.parse_args()))
