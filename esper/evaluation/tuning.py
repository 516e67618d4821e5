"""Tunes the baselines of an evaluation, and finds the best plan for each of its hosts.

Every choice is made by validation score, in rehearsals: the evaluation's hosts, trained with other
random seeds. So no baseline is chosen for the luck that it then has.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from esper.config import HeuristicConfig, PolicyConfig
from esper.leyline.actions import WAKING, FactoredAction
from esper.leyline.reports import rent
from esper.leyline.traces import EpisodeTrace
from esper.tamiyo import heuristic
from esper.tamiyo.plans import PlannedTamiyo, quick_germination
from esper.tamiyo.policy import HostSpec, PolicyFactory, TamiyoPolicy
from esper.tolaria.setup import EpisodeSpec
from esper.workers.pool import Pool

K = TypeVar("K", bound=Hashable)
Changes = dict[str, Any]  # of the heuristic's settings
Judge = Callable[[Sequence[Changes]], list[float]]  # gives the mean score with each

FIRST_SEED, WAKING_SHARE = 0.125, 0.25  # fractions of the episode
FINALISTS = 4  # how many plans with seeds are tried on every host
SIZINGS = [{"data_per_parameter": 2.0**power, "most_slowdown": 1000.0} for power in range(-4, 7)]
KEEPS_ALL = {"min_contribution": -1000, "ransomware_margin": 1000}
NEVER_WAITS = {"stable_threshold": 1, "plateau_threshold": 1000}
THRESHOLDS: list[Changes] = [
    *(
        keeps | waits
        for keeps in (
            KEEPS_ALL,
            {"min_contribution": 0, "ransomware_margin": 1000},
            {"min_contribution": 1, "ransomware_margin": 0},
        )
        for waits in (NEVER_WAITS, {"stable_threshold": 0.3, "plateau_threshold": 10})
    ),
    KEEPS_ALL | {"stable_threshold": 0.1, "plateau_threshold": 3},
]


class FixedPlan(NamedTuple):
    """A fixed plan is a starting rung, and the steps at which to wake a rung or add a seed."""

    start: int = 0
    actions: tuple[tuple[int, FactoredAction], ...] = ()

    @property
    def player(self) -> PolicyFactory:
        """This builds a policy that follows the plan wherever its host allows that."""
        return partial(PlannedTamiyo, dict(self.actions), start=self.start)


class Rehearsal:
    """Scores policies on an evaluation's hosts with other random seeds, playing each only once."""

    def __init__(self, pool: Pool, hosts: Sequence[EpisodeSpec], rent_weight: float) -> None:
        self._pool, self._rent_weight = pool, rent_weight
        self._hosts = [replace(host, rng_seeds=host.rng_seeds.repeated(0)) for host in hosts]
        self._traces: dict[tuple[Hashable, int], EpisodeTrace] = {}  # by name and host

    def scores(self, policies: Mapping[K, PolicyFactory], hosts: int) -> dict[K, list[float]]:
        """Return each policy's validation scores on the first hosts, less the parameter penalty."""
        jobs, numbers = [], range(len(self._hosts))[:hosts]
        for number, host in zip(numbers, self._hosts, strict=False):
            if names := [name for name in policies if (name, number) not in self._traces]:
                specs = [replace(host, policy=policies[name]) for name in names]
                job = self._pool.submit(specs, self._pool.placement.device_of(number))
                jobs.append(([(name, number) for name in names], job))
        for keys, job in jobs:
            self._traces.update(zip(keys, job(), strict=True))
        return {name: [self._score(self._traces[name, n]) for n in numbers] for name in policies}

    def _score(self, trace: EpisodeTrace) -> float:
        whole = trace.states[0].signals.metrics.host_params
        return trace.validation.quality - rent(trace.params, whole, self._rent_weight)


@dataclass(frozen=True)
class Plans:
    """These are the plans that did best in rehearsal: over all the hosts, and on each one."""

    overall: FixedPlan
    by_host: list[FixedPlan]

    def oracle(self, hosts: Sequence[EpisodeSpec]) -> PolicyFactory:
        """Return a factory of policies that follow each host's own best plan."""
        rng_seeds = (host.rng_seeds.policy for host in hosts)
        return partial(_own_plan, dict(zip(rng_seeds, self.by_host, strict=True)))


def _own_plan(plans: Mapping[int, FixedPlan], rng_seed: int) -> TamiyoPolicy:
    return plans[rng_seed].player(rng_seed)


def best_plans(rehearsal: Rehearsal, host: HostSpec, rungs: int, few: int, every: int) -> Plans:
    """Try every size, with and without waking, and the best seeds, on `every` host.

    Those seeds are picked on the first `few` hosts.
    """
    waking = ((int(WAKING_SHARE * host.episode_length), WAKING),)
    plans = [*map(FixedPlan, range(rungs)), *(FixedPlan(rung, waking) for rung in range(1, rungs))]
    plans += _best_with_seeds(rehearsal, host, few)
    scores = rehearsal.scores({plan: plan.player for plan in plans}, every)
    by_host = [max(plans, key=lambda plan: scores[plan][n]) for n in range(every)]
    return Plans(max(plans, key=lambda plan: fmean(scores[plan])), by_host)


def _best_with_seeds(rehearsal: Rehearsal, host: HostSpec, hosts: int) -> list[FixedPlan]:
    """Rank every single seed, and then the best one with each of a few more."""

    def ranked(plans: list[FixedPlan]) -> list[FixedPlan]:
        scores = rehearsal.scores({plan: plan.player for plan in plans}, hosts)
        return sorted(plans, key=lambda plan: -fmean(scores[plan]))

    step, space = int(FIRST_SEED * host.episode_length), host.space
    seeds = (quick_germination(slot, name) for slot in space.slots for name in space.blueprints)
    best, *others = ranked([FixedPlan(0, ((step, seed),)) for seed in seeds])
    ((_, first),) = best.actions
    seconds = [seed for plan in others for _, seed in plan.actions if seed.slot != first.slot]
    pairs = [FixedPlan(0, (*best.actions, (step + 1, seed))) for seed in seconds[:FINALISTS]]
    return ranked([best, *others, *pairs])[:FINALISTS]


def tuned_heuristic(rehearsal: Rehearsal, host: HostSpec, hosts: int) -> HeuristicConfig:
    """Return the heuristic's settings that score best on the first hosts."""

    def judge(tried: Sequence[Changes]) -> list[float]:
        settings = [PolicyConfig("heuristic", heuristic=HeuristicConfig(**each)) for each in tried]
        names = [str(asdict(each.heuristic)) for each in settings]
        policies = dict(zip(names, map(partial(heuristic.build, host), settings), strict=True))
        scores = rehearsal.scores(policies, hosts)
        return [fmean(scores[name]) for name in names]

    changes = best_settings(judge, host.blueprints, host.episode_length, host.starts_small)
    return HeuristicConfig(**changes)


def best_settings(judge: Judge, blueprints: Sequence[str], steps: int, sizes: bool) -> Changes:
    """Search the heuristic's settings greedily, one group after another.

    It starts from the defaults, and again from a single early seed, because the defaults hide a
    blueprint that pays only alone. With `sizes`, the rule for the starting size comes first.
    """

    def best_of(tried: Sequence[Changes]) -> Changes:
        scores = judge(tried)
        return tried[scores.index(max(scores))]

    def climbed(best: Changes) -> Changes:
        groups: list[list[Changes]] = [
            [{"blueprints": [name]} for name in blueprints],
            [{"last_germination": share} for share in (0.0, 0.1, 0.2, 0.3)],
            THRESHOLDS,
        ]
        for group in groups:
            best = best_of([best | each for each in ({}, *group)])
        return best

    seedless = {"last_germination": 0.0}
    sizing = best_of([seedless | each for each in ({}, *SIZINGS)]) if sizes else {}
    sizing = {key: value for key, value in sizing.items() if key not in seedless}
    one_seed = KEEPS_ALL | NEVER_WAITS | {"last_germination": min(1.5 / steps, 1.0)}
    return best_of([climbed(sizing), climbed(sizing | one_seed)])
