"""How much of the difference between two like episodes is the luck of their seeds' weights."""

import argparse
from functools import partial
from statistics import stdev

from esper import TrainingConfig
from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.traces import PairedEpisode
from esper.nissa.intervals import estimate
from esper.simic.hardware import place
from esper.simic.rewards import episode_rewards
from esper.simic.rounds import submit_episodes
from esper.simic.workers.pool import open_pool
from esper.simic.world import EpisodeSpec, load_world
from esper.tamiyo.plans import PlannedTamiyo
from experiments.tables import print_table

SEED = partial(FactoredAction, LifecycleOp.GERMINATE, "late", "conv_heavy", tempo=3)
POLICIES = [partial(PlannedTamiyo, {0: SEED(alpha_target=alpha)}) for alpha in (1.0, 0.7)]


def main(preset: str, hosts: int) -> None:
    world = load_world(getattr(TrainingConfig, f"for_{preset}")())
    config = world.config
    rows: list[list[object]] = []
    with open_pool(world, place(config.hardware, hosts), print) as pool:
        for shared in (False, True):
            specs = (
                EpisodeSpec(host, 2 * host + n, policy, shares_seed_weights=shared)
                for host in range(hosts)
                for n, policy in enumerate(POLICIES)
            )
            placed = [(spec, pool.placement.device_of(spec.host_seed)) for spec in specs]
            traces = submit_episodes(pool, placed)()
            # Both have the same size, so one can stand as the other's twin, with no rent to pay.
            pairs = zip(traces[::2], traces[1::2], strict=True)
            leads = [
                sum(episode_rewards(PairedEpisode(*pair, 0, 0.0), config.rewards)) for pair in pairs
            ]
            rows.append(["shared" if shared else "own", estimate(leads), f"{stdev(leads):.2f}"])
    print_table(["seeds' weights", "alpha 1 over alpha 0.7", "standard deviation"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset")
    parser.add_argument("--hosts", type=int, default=12)
    main(**vars(parser.parse_args()))
