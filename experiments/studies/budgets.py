"""This study trains one policy on budgets from 0.1 to 1 TFLOP, and compares it with recipes.

What is already in the output folder is kept or resumed.
"""

import argparse
import json
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from esper.config import preset
from esper.evaluation.baselines import fresh_hosts, replayed
from esper.evaluation.intervals import estimate, paired_difference
from esper.files import write_json
from esper.simic.scenario import Scenario, load_scenario
from esper.tamiyo.baselines import NeverTamiyo
from experiments.studies.fork_recipes import planned
from experiments.studies.playing import gains, play, pool_for
from experiments.studies.prove import HOSTS, train_or_resume
from experiments.tables import print_table

# These two recipes lead on validation, over both ends of the range.
RECIPES = "2 grid_dense@late", "2 grid_dense@late attention@mid attention@early"
BASELINES = *RECIPES, "replay"
RANGES = {"under 0.22": (0, 0.22), "to 0.48": (0.22, 0.48), "over 0.48": (0.48, 2), "all": (0, 2)}


def compare(scenario: Scenario, run_dir: Path, hosts: int) -> list[dict]:
    """Return, for each fresh host, its budget, what the policy grew, and the test gains."""
    policies = {"learned": scenario.policy(run_dir), **{each: planned(each) for each in RECIPES}}
    fresh = fresh_hosts(hosts, 0)
    traces = play(scenario, fresh, {"never": NeverTamiyo, **policies})
    with pool_for(scenario, hosts) as pool:
        traces["replay"] = replayed(traces["learned"], pool, fresh)
    found = {
        name: gains(scenario, traces[name], traces["never"]) for name in ("learned", *BASELINES)
    }
    return [
        {
            "tflop": trace.train_flops / 1e12,
            "grown": [f"{seed.blueprint}@{seed.slot}" for seed in trace.grown],
            "gains": {name: own[host] for name, own in found.items()},
        }
        for host, trace in enumerate(traces["learned"])
    ]


def print_comparison(path: Path) -> None:
    """Print the policy's gain and its lead over each baseline, by range of budget."""

    def column(low: float, high: float) -> list[object]:
        hosts = [each for each in json.loads(path.read_text()) if low <= each["tflop"] < high]
        own, *baselines = (
            [each["gains"][name] for each in hosts] for name in ("learned", *BASELINES)
        )
        seeds = fmean(len(each["grown"]) for each in hosts)
        leads = (paired_difference(own, baseline) for baseline in baselines)
        return [len(hosts), f"{seeds:.1f}", estimate(own), *leads]

    names = (
        "hosts",
        "seeds that the policy grows",
        "gain",
        *(f"over `{each}`" for each in BASELINES),
    )
    columns = (column(*each) for each in RANGES.values())
    print_table(["TFLOP", *RANGES], [list(row) for row in zip(names, *columns, strict=True)])


def main(out: Path) -> None:
    """Train and compare, unless the results exist, and print them."""
    config = replace(preset("cifar10"), rounds=50, envs=8, budget_range=[0.2, 2])
    run_dir, path = out / "budgets" / "run", out / "budgets" / "comparison.json"
    if not path.exists():
        train_or_resume(config, run_dir)
        write_json(path, compare(load_scenario(config), run_dir, HOSTS))
    print_comparison(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/prove"))
    main(**vars(parser.parse_args()))
