"""Judges a policy of version 0.1, with no further learning, on hosts that it was never trained on.

Its rivals, the best fixed recipe and the best thresholds for the heuristic, are first chosen
by validation gain on hosts that it was trained on.
"""

import argparse
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

from esper.config import preset as preset_config
from esper.evaluation.baselines import fresh_hosts
from esper.evaluation.intervals import estimate, paired_difference
from esper.simic.scenario import load_scenario
from esper.simic.warm_start import hosts_for_plans
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.plans import PlannedTamiyo, simple_plans
from esper.workers.pool import play_on_hosts
from experiments.studies.playing import gains, play, pool_for
from experiments.studies.tune_heuristic import CANDIDATES, heuristic_with
from experiments.tables import print_table


class Misled:
    """Decides within its own host's masks, from what another host showed at the same step."""

    def __init__(self, policy, other_states, rng_seed):
        self._policy, self._states = policy(rng_seed), other_states

    def decide(self, signals, reports, masks):
        seen = self._states[min(signals.metrics.step, len(self._states) - 1)]
        return self._policy.decide(seen.signals, seen.reports, masks)


def best_of(scenario, hosts, candidates):
    traces = play(scenario, hosts, {**candidates, "never": NeverTamiyo})
    scores = {name: fmean(gains(scenario, traces[name], traces["never"])) for name in candidates}
    for name, score in scores.items():
        print(f"{score:+6.2f} on {len(hosts)} training hosts: {name}")
    return candidates[max(scores, key=scores.get)]


def tuned_rivals(scenario):
    hosts, space = hosts_for_plans(scenario.config), scenario.host.choices
    plans = zip(space.blueprints, simple_plans(space), strict=True)
    recipes = {f"{name} in every slot": partial(PlannedTamiyo, plan) for name, plan in plans}
    heuristics = {name: heuristic_with(scenario, changes) for name, changes in CANDIDATES.items()}
    return {
        "fixed recipe": best_of(scenario, hosts, recipes),
        "heuristic": best_of(scenario, hosts[: len(hosts) // 3], heuristics),
    }


def report(scenario, hosts, traces):
    large = [scenario.setup.variant(host).large for host in hosts]
    found = {name: gains(scenario, own, traces["never"]) for name, own in traces.items()}
    rows = [
        [
            name,
            estimate(own),
            paired_difference(found["learned"], own) if name != "learned" else "",
            estimate([gain for gain, is_large in zip(own, large, strict=True) if is_large]),
        ]
        for name, own in found.items()
    ]
    big = f"gain on the {sum(large)} that are big enough"
    print_table(["policy", f"gain on {len(hosts)} hosts", "learned minus it", big], rows)
    for kind in (False, True):
        own = [t for t, is_large in zip(traces["learned"], large, strict=True) if is_large == kind]
        grew = Counter(" + ".join(seed.blueprint for seed in t.grown) or "nothing" for t in own)
        print("Big enough:" if kind else "The others:", dict(grew.most_common()))
    worst = min(gain for gain, is_large in zip(found["learned"], large, strict=True) if is_large)
    print(f"Her worst gain on a host that is big enough: {worst:+.2f}")


def main(topology: str, policy: Path | None, hosts: int, validation: bool):
    preset = "generalist" if topology == "cnn" else "generalist_transformer"
    scenario = load_scenario(replace(preset_config(preset), budget="batches"))  # as they trained
    learned = scenario.policy(policy or "pretrained-0.1")
    fresh = [replace(host, score_test=not validation) for host in fresh_hosts(hosts, rng_seed=0)]
    rivals = tuned_rivals(scenario) | {name: scenario.policy(name) for name in ("random", "never")}
    traces = play(scenario, fresh, {"learned": learned, **rivals})
    with pool_for(scenario, hosts) as pool:
        jobs = [
            play_on_hosts(pool, [host], [partial(Misled, learned, traces["learned"][n - 1].states)])
            for n, host in enumerate(fresh)
        ]
        traces["shuffled observations"] = [trace for job in jobs for (trace,) in job]
    report(scenario, fresh, traces)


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
