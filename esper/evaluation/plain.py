"""Runs the `plain` baseline: the best model trained without growth, among several sizes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean

from esper.config import TrainingConfig
from esper.evaluation.baselines import Traces
from esper.leyline.traces import EpisodeTrace, PairedEpisode
from esper.tasks.resizing import Resize
from esper.tolaria.setup import EpisodeSpec, StandIn
from esper.workers.pool import Pending, Pool

GRID = [Resize(wider, more) for wider in (1, 1.5, 2) for more in ((), (1,), (2,), (1, 1))]
NARROWER = [Resize(share) for share in (1, 1 / 2, 1 / 4, 1 / 8)]  # if hosts may start small
CHOOSING_ONE_IN = 10  # one host in this many is used to choose the size


def play_plain(
    pool: Pool,
    hosts: Sequence[EpisodeSpec],
    traces: Traces,
    config: TrainingConfig,
    tries_flattening: bool,
) -> list[EpisodeTrace]:
    """Train fixed-size baselines of several sizes on equal compute, and return the best runs.

    The score includes the parameter penalty. If the hosts differ, each gets its own size. Otherwise
    the first few choose one size for all. With `tries_flattening`, the best size also tries a
    flattened head.
    """
    twins, hosts_vary = traces["never"], config.hosts_differ
    jobs: dict[tuple[int, Resize], Pending] = {}
    if config.budget == "compute":  # at its own size, a host is its twin
        effort, jobs = 1.0, {(n, Resize()): partial(list, [twin]) for n, twin in enumerate(twins)}
    else:
        effort = _flops(traces["learned"]) / _flops(twins)

    def played(keys: Sequence[tuple[int, Resize]]) -> list[EpisodeTrace]:
        for number, size in (key for key in keys if key not in jobs):
            spec = replace(hosts[number], stand_in=StandIn(size, effort))
            jobs[number, size] = cache(pool.submit([spec], pool.placement.device_of(len(jobs))))
        return [jobs[key]()[0] for key in keys]

    def gain(size: Resize, among: Sequence[int]) -> float:
        own = zip(among, played([(number, size) for number in among]), strict=True)
        return fmean(PairedEpisode(t, twins[n], n, config.rent_weight).gain for n, t in own)

    def best(options: Sequence[Sequence[Resize]]) -> list[Resize]:
        choices = list(zip(choosers, options, strict=True))
        played([(n, size) for among, sizes in choices for n in among for size in sizes])
        return [max(sizes, key=partial(gain, among=among)) for among, sizes in choices]

    numbers = range(len(hosts))
    few = numbers[: max(len(hosts) // CHOOSING_ONE_IN, 1)]
    choosers: list[Sequence[int]] = [[number] for number in numbers] if hosts_vary else [few]
    sizes = best([NARROWER if config.starts_small else GRID] * len(choosers))
    if tries_flattening:
        sizes = best([[size, replace(size, flattens=True)] for size in sizes])
    return played(list(enumerate(sizes if hosts_vary else sizes * len(hosts))))


def _flops(traces: Sequence[EpisodeTrace]) -> float:
    return sum(trace.train_flops for trace in traces)
