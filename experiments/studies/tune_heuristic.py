"""This study tunes the heuristic's blueprints, timing and thresholds, by validation gain."""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from esper.config import PolicyConfig
from esper.config import preset as preset_config
from esper.simic.scenario import Scenario, load_scenario
from esper.tamiyo.policy import PolicyFactory
from experiments.studies.trials import trial_gains
from experiments.tables import print_table

Tried = dict[str, dict[str, Any]]  # settings, by name
Judge = Callable[[Tried], dict[str, list[float]]]  # gives their gains on each host

KEEPS = {
    "all": {"min_contribution": -1000, "ransomware_margin": 1000},
    "the harmless": {"min_contribution": 0, "ransomware_margin": 1000},
    "the useful": {"min_contribution": 1, "ransomware_margin": 0},
}
WAITS = {
    "never": {"stable_threshold": 1, "plateau_threshold": 1000},
    "briefly": {"stable_threshold": 0.3, "plateau_threshold": 10},
    "longer": {"stable_threshold": 0.1, "plateau_threshold": 3},
}
CANDIDATES = {
    f"keeps {keeps}, waits {waits}": KEEPS[keeps] | WAITS[waits]
    for keeps in KEEPS
    for waits in WAITS
    if waits != "longer" or keeps == "all"
} | {"the defaults": {}}


def heuristic_with(scenario: Scenario, changes: dict[str, Any]) -> PolicyFactory:
    """Build the heuristic with some of its settings changed."""
    heuristic = replace(scenario.config.policy.heuristic, **changes)
    return scenario.policy(PolicyConfig("heuristic", heuristic=heuristic))


def tuned_heuristic(scenario: Scenario, hosts: int, folder: Path) -> dict[str, Any]:
    """Tune the heuristic on that many hosts, and return the best settings."""

    def gains_of(tried: Tried) -> dict[str, list[float]]:
        policies = {name: heuristic_with(scenario, each) for name, each in tried.items()}
        gains = trial_gains(folder / "heuristic.json", scenario, policies, hosts)
        print_table(["heuristic", "gain"], [[n, f"{fmean(own):+.2f}"] for n, own in gains.items()])
        return gains

    return best_settings(gains_of, scenario.host.space.blueprints, scenario.config.episode_length)


def best_settings(gains_of: Judge, blueprints: Sequence[str], steps: int) -> dict[str, Any]:
    """Search greedily from two starting points, and return the better result.

    The second grows one seed only, because the defaults hide a blueprint that pays only alone.
    """
    starts = {}, KEEPS["all"] | WAITS["never"] | {"last_germination": 1.5 / steps}
    climbed = [_climb(gains_of, blueprints, start) for start in starts]
    return max(climbed, key=lambda each: each[1])[0]


def _climb(
    gains_of: Judge, blueprints: Sequence[str], best: dict[str, Any]
) -> tuple[dict[str, Any], float]:
    """Choose each group of settings in turn, and return the winners and their gain."""
    choices = [
        [{"blueprints": [name]} for name in blueprints],
        [{"last_germination": share} for share in (0.1, 0.2, 0.3)],
        list(CANDIDATES.values()),
    ]
    for changes in choices:
        tried = {json.dumps(best | each): best | each for each in [{}, *changes]}
        gains = {name: fmean(own) for name, own in gains_of(tried).items()}
        winner = max(gains, key=gains.get)
        best = tried[winner]
    return best, gains[winner]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--hosts", type=int, default=12)
    parser.add_argument("--out", type=Path, default=Path("outputs/prove"))
    given = parser.parse_args()
    scenario = load_scenario(preset_config(given.preset))
    print(tuned_heuristic(scenario, given.hosts, given.out / given.preset))
