"""This study measures the validation gain of simple recipes, all on the same hosts."""

import argparse
from functools import partial
from pathlib import Path

from esper.config import preset as preset_config
from esper.evaluation.intervals import estimate
from esper.simic.scenario import load_scenario
from esper.tamiyo.plans import PlannedTamiyo, SeedsInTurn
from esper.tamiyo.policy import PolicyFactory
from experiments.kept import read_kept
from experiments.studies.trials import trial_gains
from experiments.tables import print_table


def planned(recipe: str) -> PolicyFactory:
    """Build a policy from words such as `4 conv_light@late norm@early`: a step, then seeds."""
    start, *words = recipe.split()
    seeds = tuple((slot, blueprint) for blueprint, slot in (word.split("@") for word in words))
    return partial(PlannedTamiyo, SeedsInTurn(int(start), seeds).plan())


def main(preset: str, recipes: list[str], hosts: int, times: float, out: Path) -> None:
    """Play the recipes that have not been played yet, and print them all, best first."""
    config, path = preset_config(preset), out / preset / f"recipes_x{times:g}.json"
    config.budget_range = [times, times]
    recipes = recipes or [name for name in read_kept(path) if name != "never"]
    policies = {recipe: planned(recipe) for recipe in recipes}
    gains = trial_gains(path, load_scenario(config), policies, hosts)
    ranked = sorted(gains.items(), key=lambda each: -sum(each[1]))
    print_table(["recipe", "gain"], [[name, estimate(own)] for name, own in ranked])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("recipes", nargs="*", help="by default, those that have been tried")
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--times", type=float, default=1, help="the preset's budget")
    parser.add_argument("--out", type=Path, default=Path("outputs/studies"))
    main(**vars(parser.parse_intermixed_args()))
