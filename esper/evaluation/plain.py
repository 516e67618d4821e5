"""Runs the `plain` baseline: the best model trained without growth, among several sizes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean

from esper.config import TrainingConfig
from esper.evaluation.baselines import Traces
from esper.leyline.traces import EpisodeTrace, PairedEpisode
from esper.tasks.resizing import Resize
from esper.tolaria.setup import EpisodeSpec, StandIn
from esper.workers.pool import Pending, Pool

GRID = [Resize(wider, more) for wider in (1, 1.5, 2) for more in ((), (1,), (2,), (1, 1))]
CHOOSING_ONE_IN = 10  # one host in this many is used to choose the size


def play_plain(
    pool: Pool, hosts: Sequence[EpisodeSpec], traces: Traces, config: TrainingConfig
) -> list[EpisodeTrace]:
    """Train fixed-size baselines of several sizes on equal compute, and return the best runs.

    The score includes the parameter penalty. If the hosts differ, each gets its own size. Otherwise
    the first few choose one size for all.
    """
    twins, hosts_vary = traces["never"], config.vary_hosts or config.budget_range
    jobs: dict[tuple[int, Resize], Pending] = {}
    if config.budget == "compute":  # at its own size, a host is its twin
        effort, jobs = 1.0, {(n, Resize()): partial(list, [twin]) for n, twin in enumerate(twins)}
    else:
        effort = _flops(traces["learned"]) / _flops(twins)

    def submit(number: int, size: Resize) -> None:
        if (number, size) not in jobs:
            spec = replace(hosts[number], stand_in=StandIn(size, effort))
            jobs[number, size] = pool.submit([spec], pool.placement.device_of(len(jobs)))

    numbers = range(len(hosts))
    choosers = numbers if hosts_vary else numbers[: max(len(hosts) // CHOOSING_ONE_IN, 1)]
    for number in choosers:
        for size in GRID:
            submit(number, size)
    tried = {key: job()[0] for key, job in jobs.items()}

    def best(among: Sequence[int]) -> Resize:
        def gain(size: Resize) -> float:
            pairs = (PairedEpisode(tried[n, size], twins[n], n, config.rent_weight) for n in among)
            return fmean(each.gain for each in pairs)

        return max(GRID, key=gain)

    sizes = [best([number] if hosts_vary else choosers) for number in numbers]
    for key in enumerate(sizes):
        submit(*key)
    return [tried.get(key) or jobs[key]()[0] for key in enumerate(sizes)]


def _flops(traces: Sequence[EpisodeTrace]) -> float:
    return sum(trace.train_flops for trace in traces)
