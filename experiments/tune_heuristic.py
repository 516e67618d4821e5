"""Scores settings of the heuristic by validation gain, all on the same hosts."""

import argparse
from dataclasses import replace
from functools import partial

from esper import TrainingConfig
from esper.leyline.traces import PairedEpisode
from esper.nissa.intervals import estimate, paired_difference
from esper.simic.environment import EpisodeSpec, load_world
from esper.simic.hardware import place
from esper.simic.workers.pool import open_pool
from esper.tamiyo.heuristic import HeuristicTamiyo
from esper.tamiyo.policy import NeverTamiyo

# Each is a change to the defaults, which are the first.
CANDIDATES = {
    "defaults": {},
    "waits for a real plateau": {"stable_threshold": 0.03, "plateau_threshold": 0.5},
    "waits a little": {"stable_threshold": 0.1, "plateau_threshold": 3},
    "never waits": {"stable_threshold": 1, "plateau_threshold": 1000},
    "stops growing early": {"last_germination": 0.15},
    "keeps more": {"min_contribution": 0, "ransomware_margin": 1000},
    "keeps less": {"min_contribution": 5, "trend_decay": 0.7},
    "blends slowly": {"tempo": 5},
}


def main(preset: str, hosts: int) -> None:
    world = load_world(getattr(TrainingConfig, f"for_{preset}")())
    config = world.config
    settings = (replace(config.policy.heuristic, **changes) for changes in CANDIDATES.values())
    policies = [
        NeverTamiyo,
        *(partial(HeuristicTamiyo, s, tuple(world.blueprints)) for s in settings),
    ]
    with open_pool(world, place(config.hardware, hosts), print) as pool:
        jobs = [
            pool.submit(
                [EpisodeSpec(host, host, p) for p in policies], pool.placement.device_of(host)
            )
            for host in range(hosts)
        ]
        twins, *by_candidate = zip(*(job() for job in jobs), strict=True)
    gains = [
        [
            PairedEpisode(*pair, 0, config.rent_weight).gain
            for pair in zip(traces, twins, strict=True)
        ]
        for traces in by_candidate
    ]
    for name, own in zip(CANDIDATES, gains, strict=True):
        print(f"{name:26} {estimate(own)}   over the defaults {paired_difference(own, gains[0])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--hosts", type=int, default=12)
    main(**vars(parser.parse_args()))
