"""Trains a policy for each seed, searches for a recipe, and compares them all on the test split.

What is already in the output folder is kept or resumed, so the command can be run in parts.
With `--out results` it prints the tables of the runs that the repository keeps.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import esper
from esper import TrainingConfig
from esper.config import PolicyConfig
from esper.files import write_json
from esper.leyline.events import last_rounds
from esper.nissa.event_log import read_events
from esper.nissa.intervals import Estimate, estimate, paired_difference
from esper.run_folder import RECIPE_FILE, holds_run, read_result
from experiments.heavy import heavy_gains
from experiments.tables import print_table
from experiments.tune_heuristic import CANDIDATES

SEEDS = {"cifar10": [42, 1, 2], "cifar10_blind": [42], "digits": [42, 1, 2, 3, 4]}
HOSTS = 30
# The winners of `tune_heuristic`.
TUNED = {
    "cifar10": "keeps all, waits longer",
    "cifar10_blind": "keeps all, waits never",
    "digits": "keeps all, waits never",
}
# Not `never`: its gain is 0, so the lead over it is the gain itself.
RIVALS = ("heuristic", "random", "scratch", "recipe")
CRITIC = ("explained_variance", "explained_variance_head")
CRITIC_FILE = "critic.json"
HEAVY_FILE = "heavy.json"


def train_or_resume(config: TrainingConfig, run_dir: Path) -> None:
    if not holds_run(run_dir):
        esper.train(config, run_dir=run_dir)
    elif len(read_result(run_dir)[1]) < config.n_episodes:
        esper.resume(run_dir)


def searched_recipe(config: TrainingConfig, run_dir: Path) -> Path:
    # Plans are ranked on the whole validation split and read no step's, so one batch will do.
    task = replace(config.task, step_val_size=config.task.batch_size)
    train_or_resume(replace(config, task=task, policy=PolicyConfig("search")), run_dir)
    return run_dir / RECIPE_FILE


def train_policy(config: TrainingConfig, run_dir: Path) -> None:
    """Train it, and note the critic's figures apart from the bulky log that they come from."""
    train_or_resume(config, run_dir)
    updates = [line["update"] for _, line in read_events(run_dir) if line["event"] == "round"]
    if updates:
        last = updates[-len(last_rounds(read_result(run_dir)[1])) :]
        write_json(run_dir / CRITIC_FILE, {name: fmean(u[name] for u in last) for name in CRITIC})


def critic(run_dir: Path) -> str:
    if not (run_dir / CRITIC_FILE).exists():
        return "not kept"
    whole, head = map(json.loads((run_dir / CRITIC_FILE).read_text()).get, CRITIC)
    return f"{whole:.2f} ({head:+.2f})"


def print_tables(folder: Path, seeds: list[int]) -> None:
    heavy = json.loads((folder / HEAVY_FILE).read_text())["gains"]
    gains: dict[int | str, list[Estimate]] = {}
    habits = []
    for seed in seeds:
        run_dir = folder / f"seed={seed}"
        result = json.loads((run_dir / "eval.json").read_text())
        learned, did = result["policies"]["learned"], result["behaviour"]
        versus = (result["versus"][name] for name in RIVALS)
        leads = (Estimate(each["diff"], *each["ci"]) for each in versus)
        over_heavy = paired_difference(learned["gains"], heavy)
        gains[seed] = [Estimate(learned["gain"], *learned["ci"]), *leads, over_heavy]
        always, acting = did["heuristic_agreement"], did["heuristic_agreement_when_acting"]
        grown = "; ".join(f"{kept} ({hosts})" for kept, hosts in did["final_seeds"].items())
        habits.append([seed, grown, critic(run_dir), f"{always:.0%} ({acting:.0%})"])
    if len(seeds) > 1:  # these intervals are over the training seeds, and the others over hosts
        columns = zip(*gains.values(), strict=True)
        gains["mean"] = [estimate([each.mean for each in column]) for column in columns]
    rows = [[seed, *figures] for seed, figures in gains.items()]
    print_table(["seed", "gain", *(f"over {name}" for name in RIVALS), "over heavy"], rows)
    about = ["final seeds (hosts)", "explained variance (of the head)", "agreement (when acting)"]
    print_table(["seed", *about], habits)


def main(preset: str, seeds: list[int] | None, out: Path) -> None:
    config = getattr(TrainingConfig, f"for_{preset}")()
    if preset != "digits":
        config = replace(config, n_episodes=50, n_envs=8)
    folder, seeds = out / preset, seeds or SEEDS[preset]
    recipe = searched_recipe(config, folder / "search")
    for seed in seeds:
        run_dir = folder / f"seed={seed}"
        train_policy(replace(config, seed=seed), run_dir)
        if not (run_dir / "eval.json").exists():
            heuristic = CANDIDATES[TUNED[preset]]
            esper.evaluate(run_dir, episodes=HOSTS, recipe=recipe, heuristic=heuristic)
    if not (folder / HEAVY_FILE).exists():
        write_json(folder / HEAVY_FILE, {"gains": heavy_gains(config, HOSTS)})
    print_tables(folder, seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=SEEDS)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--out", type=Path, default=Path("outputs/prove"))
    main(**vars(parser.parse_args()))
