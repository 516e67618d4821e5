"""Lays a round out as groups with their twins, and shares them among the workers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, groupby

from esper.config import TrainingConfig
from esper.errors import ConfigError
from esper.leyline.traces import EpisodeTrace, PairedEpisode
from esper.simic.seeding import Stream, derive
from esper.simic.workers.pool import Pending, Pool
from esper.simic.world import EpisodeSpec
from esper.tamiyo.policy import NeverTamiyo, PolicyFactory

Placed = tuple[EpisodeSpec, str]  # an episode and its device
_TracesAndTwins = Callable[[], tuple[list[EpisodeTrace], list[EpisodeTrace]]]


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
    devices = cycle(pool.placement.devices)
    jobs = [pool.submit([replace(h, policy=p) for p in policies], next(devices)) for h in hosts]
    return (job() for job in jobs)


class RoundRunner:
    def __init__(self, config: TrainingConfig, pool: Pool) -> None:
        self._config, self._pool = config, pool
        self._twin_jobs: dict[int, Pending] = {}

    def start(
        self, number: int, policies: Sequence[PolicyFactory]
    ) -> Callable[[], list[PairedEpisode]]:
        """Submit round `number`, counted from 1, and return a function that waits for it."""
        config, placement = self._config, self._pool.placement
        envs = [self._environment(number, env, policy) for env, policy in enumerate(policies)]
        ahead = placement.on_cpu and placement.workers > 1
        pending = (self._submit_with_twins_ahead if ahead else self._submit_together)(number, envs)

        def wait() -> list[PairedEpisode]:
            traces, twins = pending()
            for twin in twins:
                check_twin(twin, config)
            groups = [env // config.group_size for env in range(config.n_envs)]
            return [
                PairedEpisode(trace, twins[group], group, config.rent_weight)
                for trace, group in zip(traces, groups, strict=True)
            ]

        return wait

    def _submit_together(self, number: int, envs: list[Placed]) -> _TracesAndTwins:
        """Each twin goes just before its group, on the same batches."""
        size, order = self._config.group_size, []
        for group, twin in enumerate(self._twins(number)):
            order += [twin, *envs[group * size : (group + 1) * size]]
        pending = submit_episodes(self._pool, order)

        def apart() -> tuple[list[EpisodeTrace], list[EpisodeTrace]]:
            traces = pending()
            return [t for n, t in enumerate(traces) if n % (size + 1)], traces[:: size + 1]

        return apart

    def _submit_with_twins_ahead(self, number: int, envs: list[Placed]) -> _TracesAndTwins:
        """A twin needs no policy, so the next round's fill the wait for the slowest worker."""
        traces = submit_episodes(self._pool, envs)
        for upcoming in range(number, min(number + 1, self._config.n_episodes) + 1):
            if upcoming not in self._twin_jobs:
                self._twin_jobs[upcoming] = submit_episodes(self._pool, self._twins(upcoming))
        twins = self._twin_jobs.pop(number)
        return lambda: (traces(), twins())

    def _twins(self, number: int) -> list[Placed]:
        leaders = range(0, self._config.n_envs, self._config.group_size)
        return [self._environment(number, env, NeverTamiyo) for env in leaders]

    def _environment(self, number: int, env: int, policy: PolicyFactory) -> Placed:
        seed, group = self._config.seed, env // self._config.group_size
        host_seed = derive(seed, Stream.HOSTS, number, group)
        own_seed = derive(seed, Stream.ENVIRONMENTS, number, env)
        shares = self._config.share_seed_weights
        spec = EpisodeSpec(
            host_seed, own_seed, policy, writes_sample=env == 0, shares_seed_weights=shares
        )
        return spec, self._pool.placement.device_of(env)


def check_twin(twin: EpisodeTrace, config: TrainingConfig) -> None:
    if any(step.rolled_back for step in twin.steps):
        raise ConfigError(
            f"The host diverges even without seeds. Lower task.lr, which is {config.task.lr:g}."
        )
