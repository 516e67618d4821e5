"""Cuts episodes into jobs for a pool."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from esper.leyline.traces import EpisodeTrace
from esper.tamiyo.policy import PolicyFactory
from esper.tolaria.setup import EpisodeSpec
from esper.workers.pool import Pending, Pool

Placed = tuple[EpisodeSpec, str]  # an episode and its device


def submit_episodes(pool: Pool, episodes: Sequence[Placed]) -> Pending:
    """Cut the episodes into jobs of neighbours, which are likely to share their batches."""
    jobs = []
    for device, run in groupby(episodes, key=lambda placed: placed[1]):
        specs = [spec for spec, _ in run]
        count = pool.placement.workers
        if pool.placement.on_cpu:
            count *= math.ceil(len(specs) / (count * pool.placement.cpu_job_size))
        count = min(count, len(specs))
        cuts = [len(specs) * job // count for job in range(count + 1)]
        jobs += [pool.submit(specs[cuts[job] : cuts[job + 1]], device) for job in range(count)]
    return lambda: [trace for job in jobs for trace in job()]


def play_on_hosts(
    pool: Pool, hosts: Sequence[EpisodeSpec], policies: Sequence[PolicyFactory]
) -> Iterator[list[EpisodeTrace]]:
    """For each host in turn, every policy's episode on it. All are submitted at once."""
    jobs = [
        pool.submit([replace(host, policy=p) for p in policies], pool.placement.device_of(number))
        for number, host in enumerate(hosts)
    ]
    return (job() for job in jobs)
