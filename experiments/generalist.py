"""Judges a shipped policy, with no further learning, on hosts that it was never trained on.

Its rivals, the best fixed recipe and the best thresholds for the heuristic, are first chosen
by validation gain on hosts that it was trained on.
"""

import argparse
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from esper import TrainingConfig
from esper.leyline.traces import PairedEpisode
from esper.nissa.intervals import estimate, paired_difference
from esper.simic.evaluation import fresh_hosts, gains_on_test
from esper.simic.hardware import place
from esper.simic.policies import policies_in
from esper.simic.policy_file import PRETRAINED, read_policy
from esper.simic.rounds import play_on_hosts
from esper.simic.warm_start import hosts_for_plans
from esper.simic.workers.pool import open_pool
from esper.simic.world import load_world
from esper.tamiyo.plans import PlannedTamiyo, simple_plans
from esper.tamiyo.policy import NeverTamiyo
from experiments.tables import print_table
from experiments.tune_heuristic import CANDIDATES, heuristic_with


class Misled:
    """Decides within its own host's masks, from what another host showed at the same step."""

    def __init__(self, policy, other_states, seed):
        self._policy, self._states = policy(seed), other_states

    def decide(self, signals, reports, masks):
        seen = self._states[min(signals.metrics.step, len(self._states) - 1)]
        return self._policy.decide(seen.signals, seen.reports, masks)


def play(pool, hosts, policies):
    """By policy, its trace on each host."""
    played = zip(*play_on_hosts(pool, hosts, list(policies.values())), strict=True)
    return dict(zip(policies, played, strict=True))


def gains(traces, twins, config):
    if twins[0].test:
        return gains_on_test(traces, twins, config.rent_weight)
    pairs = zip(traces, twins, strict=True)
    return [PairedEpisode(*pair, 0, config.rent_weight).gain for pair in pairs]


def best_of(pool, hosts, candidates, config):
    traces = play(pool, hosts, {**candidates, "never": NeverTamiyo})
    scores = {name: fmean(gains(traces[name], traces["never"], config)) for name in candidates}
    for name, score in scores.items():
        print(f"{score:+6.2f} on {len(hosts)} training hosts: {name}")
    return candidates[max(scores, key=scores.get)]


def tuned_rivals(world, pool):
    hosts, space = hosts_for_plans(world.config), world.space
    plans = zip(space.blueprints, simple_plans(space), strict=True)
    recipes = {f"{name} in every slot": partial(PlannedTamiyo, plan) for name, plan in plans}
    heuristics = {name: heuristic_with(world, changes) for name, changes in CANDIDATES.items()}
    return {
        "fixed recipe": best_of(pool, hosts, recipes, world.config),
        "heuristic": best_of(pool, hosts[: len(hosts) // 3], heuristics, world.config),
    }


def report(world, hosts, traces):
    roomy = [world.variant(host).roomy for host in hosts]
    found = {name: gains(own, traces["never"], world.config) for name, own in traces.items()}
    rows = [
        [
            name,
            estimate(own),
            paired_difference(found["learned"], own) if name != "learned" else "",
            estimate([gain for gain, is_roomy in zip(own, roomy, strict=True) if is_roomy]),
        ]
        for name, own in found.items()
    ]
    big = f"gain on the {sum(roomy)} that are big enough"
    print_table(["policy", f"gain on {len(hosts)} hosts", "learned minus it", big], rows)
    for kind in (False, True):
        own = [t for t, is_roomy in zip(traces["learned"], roomy, strict=True) if is_roomy == kind]
        grew = Counter(" + ".join(seed.blueprint for seed in t.grown) or "nothing" for t in own)
        print("Big enough:" if kind else "The others:", dict(grew.most_common()))
    worst = min(gain for gain, is_roomy in zip(found["learned"], roomy, strict=True) if is_roomy)
    print(f"Her worst gain on a host that is big enough: {worst:+.2f}")


def main(topology: str, policy: Path | None, hosts: int, validation: bool):
    preset = "for_generalist" if topology == "cnn" else "for_generalist_transformer"
    world = load_world(getattr(TrainingConfig, preset)())
    learned = policies_in(world).frozen(read_policy(policy or PRETRAINED / f"{topology}.pt"))
    fresh = [replace(host, score_test=not validation) for host in fresh_hosts(hosts, seed=0)]
    with open_pool(world, place(world.config.hardware, hosts), print) as pool:
        rivals = tuned_rivals(world, pool)
        rivals |= {name: policies_in(world).baseline(name) for name in ("random", "never")}
        traces = play(pool, fresh, {"learned": learned, **rivals})
        jobs = [
            play_on_hosts(pool, [host], [partial(Misled, learned, traces["learned"][n - 1].states)])
            for n, host in enumerate(fresh)
        ]
        traces["shuffled observations"] = [trace for job in jobs for (trace,) in job]
    report(world, fresh, traces)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topology", choices=("cnn", "transformer"))
    parser.add_argument("--policy", type=Path, help="a run's folder, instead of the shipped policy")
    parser.add_argument("--hosts", type=int, default=80)
    parser.add_argument(
        "--validation",
        action="store_true",
        help="for tuning: leave the held-out hosts and the test split unseen",
    )
    main(**vars(parser.parse_args()))
