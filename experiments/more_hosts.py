"""Settles a close call against the heuristic, on hosts that `prove` never used.

Only these two policies play, so a host costs a third of what it does in `esper-eval`.
"""

import argparse
from pathlib import Path

from esper.config import EvalConfig
from esper.nissa.intervals import estimate
from esper.run_folder import read_result
from esper.simic.evaluation import fresh_hosts, gains_on_test
from esper.simic.hardware import place
from esper.simic.policies import policies_in
from esper.simic.policy_file import read_policy
from esper.simic.rounds import play_on_hosts
from esper.simic.workers.pool import open_pool
from esper.simic.world import load_world
from experiments.prove import TUNED
from experiments.tables import print_table
from experiments.tune_heuristic import CANDIDATES, heuristic_with


def leads_over_heuristic(
    run: Path, thresholds: dict[str, float], count: int, seed: int
) -> list[float]:
    world = load_world(read_result(run)[0])
    config = world.config
    learned = policies_in(world).frozen(read_policy(run))
    heuristic = heuristic_with(world, thresholds)
    with open_pool(world, place(config.hardware, count), print) as pool:
        played = play_on_hosts(pool, fresh_hosts(count, seed), [learned, heuristic])
        own, rivals = zip(*played, strict=True)
    # The twin cancels out of a difference in gain, so the rival can stand in its place.
    return gains_on_test(own, rivals, config.rent_weight)


def main(run: Path, hosts: int) -> None:
    preset = run.resolve().parent.name
    leads = leads_over_heuristic(run, CANDIDATES[TUNED[preset]], hosts, EvalConfig.seed + 1)
    ahead = sum(lead > 0 for lead in leads)
    print_table(["hosts", "over heuristic", "ahead on"], [[hosts, estimate(leads), ahead]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a folder of `prove`'s, as in PRESET/seed=42")
    parser.add_argument("--hosts", type=int, default=100)
    main(**vars(parser.parse_args()))
