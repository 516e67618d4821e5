"""This module runs one PPO iteration's episodes on workers, with baselines that add no modules."""

from collections.abc import Callable, Sequence

from esper.config import TrainingConfig
from esper.leyline.traces import EpisodeTrace, PairedEpisode
from esper.seeding import RngSeeds
from esper.simic.forecast import is_worth_forecasting, most_shared, would_repeat
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.policy import PolicyFactory
from esper.tolaria.rollback import check_twin
from esper.tolaria.setup import EpisodeSpec
from esper.workers.pool import Pending, Placed, Pool, submit_episodes

_TracesAndTwins = Callable[[], tuple[list[EpisodeTrace], list[EpisodeTrace]]]


class RoundRunner:
    """The runner collects each round's (PPO iteration's) episodes from a pool of workers."""

    def __init__(self, config: TrainingConfig, pool: Pool) -> None:
        self._config, self._pool = config, pool
        self._twin_jobs: dict[int, Pending] = {}
        self._usual: EpisodeTrace | None = None  # what most of the latest round's episodes shared

    def start(
        self, number: int, policies: Sequence[PolicyFactory]
    ) -> Callable[[], list[PairedEpisode]]:
        """Submit one iteration's episodes, and return a function that waits for their results."""
        config, placement = self._config, self._pool.placement
        envs = [self._environment(number, env, policy) for env, policy in enumerate(policies)]
        ahead = placement.on_cpu and placement.workers > 1
        pending = (self._submit_with_twins_ahead if ahead else self._submit_together)(number, envs)

        def wait() -> list[PairedEpisode]:
            traces, twins = pending()
            self._usual = most_shared(traces)
            for twin in twins:
                check_twin(twin, config.task.lr, config.hosts_are_drawn)
            groups = [env // config.group_size for env in range(config.envs)]
            return [
                PairedEpisode(trace, twins[group], group, config.rent_weight)
                for trace, group in zip(traces, groups, strict=True)
            ]

        return wait

    def _submit_together(self, number: int, envs: list[Placed]) -> _TracesAndTwins:
        """Submit episodes beside their baselines, which add no modules, so they share batches."""
        size, order = self._config.group_size, []
        for group, twin in enumerate(self._twins(number)):
            order += [twin, *envs[group * size : (group + 1) * size]]
        pending = submit_episodes(self._pool, order)

        def apart() -> tuple[list[EpisodeTrace], list[EpisodeTrace]]:
            traces = pending()
            return [t for n, t in enumerate(traces) if n % (size + 1)], traces[:: size + 1]

        return apart

    def _submit_with_twins_ahead(self, number: int, envs: list[Placed]) -> _TracesAndTwins:
        """Submit an iteration's episodes, and this and the next one's ungrown baseline runs.

        A baseline needs no policy, so idle workers can play it while the slowest one finishes.
        """
        traces = submit_episodes(self._pool, envs, self._expected_alike(envs))
        for upcoming in range(number, min(number + 1, self._config.rounds) + 1):
            if upcoming not in self._twin_jobs:
                self._twin_jobs[upcoming] = submit_episodes(self._pool, self._twins(upcoming))
        twins = self._twin_jobs.pop(number)
        return lambda: (traces(), twins())

    def _expected_alike(self, envs: list[Placed]) -> set[int]:
        """Return the environments that will probably all take the latest round's usual actions.

        Spread over the workers, each would train their model again. The forecast only decides who
        plays an episode, so a wrong one costs time and changes no result.
        """
        config, workers, usual = self._config, self._pool.placement.workers, self._usual
        # With fewer workers no group is divided, and with more there are workers to spare.
        pays = config.envs / config.group_size < workers <= config.envs / 2
        # Unlike hosts get unlike actions, and a user's policy may not expect extra calls.
        is_possible = not (config.hosts_differ or config.starts_small or config.policy.is_users)
        if not (usual and pays and is_possible and is_worth_forecasting(usual)):
            return set()
        return {env for env, (spec, _) in enumerate(envs) if would_repeat(spec, usual)}

    def _twins(self, number: int) -> list[Placed]:
        leaders = range(0, self._config.envs, self._config.group_size)
        return [self._environment(number, env, NeverTamiyo) for env in leaders]

    def _environment(self, number: int, env: int, policy: PolicyFactory) -> Placed:
        config, group = self._config, env // self._config.group_size
        streams = RngSeeds.for_training(config.seed, number, group, env, config.share_seed_weights)
        spec = EpisodeSpec(streams, policy, writes_sample=env == 0)
        return spec, self._pool.placement.device_of(env)
