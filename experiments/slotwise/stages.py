"""What the fit to forks gains, and what PPO adds to it: on hosts of held-out shapes."""

import argparse
from pathlib import Path

from esper.evaluation.baselines import fresh_hosts
from esper.evaluation.intervals import estimate, paired_difference
from esper.tamiyo.heads import PolicyNetwork
from esper.tamiyo.policy_file import SavedPolicy, read_policy
from experiments.slotwise.runs import scenario_of
from experiments.studies.playing import gains, play
from experiments.tables import print_table


def before_ppo(saved: SavedPolicy) -> PolicyNetwork:
    """Undo PPO, which trains only the heads: new heads just follow the expected gains."""
    network = saved.fit.new_network()
    body = {key: own for key, own in saved.network.state_dict().items() if "_head" not in key}
    network.load_state_dict(body, strict=False)
    return network


def main(run: Path, hosts: int) -> None:
    scenario, saved = scenario_of(run), read_policy(run)
    networks = {"the fit": before_ppo(saved), "then PPO": saved.network}
    policies = {name: saved.fit.player(own, deterministic=True) for name, own in networks.items()}
    fresh = fresh_hosts(hosts, rng_seed=0)
    traces = play(scenario, fresh, {"never": scenario.policy("never"), **policies})
    first, second = (gains(scenario, traces[name], traces["never"]) for name in networks)
    row = [estimate(first), estimate(second), paired_difference(second, first)]
    print_table(["", *networks, "what PPO adds"], [[f"gain on {hosts} hosts", *row]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a run with policy.warm_start=forks")
    parser.add_argument("--hosts", type=int, default=120)
    main(**vars(parser.parse_args()))
