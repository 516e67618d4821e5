"""Scores settings of the heuristic by validation gain, all on the same hosts."""

import argparse
from dataclasses import replace

from esper import TrainingConfig
from esper.leyline.traces import PairedEpisode
from esper.nissa.intervals import estimate, paired_difference
from esper.presets import overlay
from esper.simic.hardware import place
from esper.simic.policies import policies_in
from esper.simic.rounds import play_on_hosts
from esper.simic.workers.pool import open_pool
from esper.simic.world import EpisodeSpec, World, load_world
from esper.tamiyo.policy import NeverTamiyo, PolicyFactory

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


def heuristic_with(world: World, changes: dict[str, float]) -> PolicyFactory:
    values = overlay(world.config.to_dict(), {"policy": {"heuristic": changes}})
    changed = replace(world, config=TrainingConfig.from_dict(values))
    return policies_in(changed).baseline("heuristic")


def main(preset: str, hosts: int) -> None:
    world = load_world(getattr(TrainingConfig, f"for_{preset}")())
    config = world.config
    policies = [NeverTamiyo, *(heuristic_with(world, changes) for changes in CANDIDATES.values())]
    specs = [EpisodeSpec(host, host, NeverTamiyo) for host in range(hosts)]
    with open_pool(world, place(config.hardware, hosts), print) as pool:
        twins, *by_candidate = zip(*play_on_hosts(pool, specs, policies), strict=True)
    gains = [
        [
            PairedEpisode(*pair, 0, config.rent_weight).gain
            for pair in zip(traces, twins, strict=True)
        ]
        for traces in by_candidate
    ]
    for name, own in zip(CANDIDATES, gains, strict=True):
        print(f"{name:34} {estimate(own)}   over the first {paired_difference(own, gains[0])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--hosts", type=int, default=12)
    main(**vars(parser.parse_args()))
