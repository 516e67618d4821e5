"""Plays a policy and its rivals on the same fresh hosts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from esper.evaluation.rivals import usual_recipe
from esper.leyline.actions import BlendStyle, FactoredAction, LifecycleOp
from esper.leyline.traces import EpisodeTrace
from esper.seeding import RngSeeds
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.recipes import ScriptedTamiyo, recipe_of
from esper.tolaria.setup import EpisodeSpec
from esper.workers.pool import Pool, play_on_hosts

Traces = dict[str, list[EpisodeTrace]]  # by policy, then by host


def fresh_hosts(count: int, rng_seed: int) -> list[EpisodeSpec]:
    streams = (RngSeeds.for_evaluation(rng_seed, host) for host in range(count))
    return [EpisodeSpec(each, NeverTamiyo, score_test=True) for each in streams]


def play_all(
    policies: Mapping[str, PolicyFactory],
    pool: Pool,
    hosts: Sequence[EpisodeSpec],
    on_host_done: Callable[[], None],
) -> Traces:
    """Each policy on each host; then the two rivals that are made from `learned`.

    `scratch` is what it ended with, trained whole. `replay` is its usual recipe, played blind.
    """
    traces: Traces = {name: [] for name in policies}
    scratch = []
    for number, played in enumerate(play_on_hosts(pool, hosts, [*policies.values()])):
        for name, trace in zip(policies, played, strict=True):
            traces[name].append(trace)
        whole = replace(hosts[number], pregrown=_final_seeds(traces["learned"][-1]))
        scratch.append(pool.submit([whole], pool.placement.device_of(number)))
        on_host_done()
    replay = replayed(traces["learned"], pool, hosts)
    return traces | {"scratch": [job()[0] for job in scratch], "replay": replay}


def replayed(
    learned: Sequence[EpisodeTrace], pool: Pool, hosts: Sequence[EpisodeSpec]
) -> list[EpisodeTrace]:
    """Where she played her usual recipe herself, it would give the same episode again."""
    recipe = usual_recipe(learned)
    unusual = [number for number, trace in enumerate(learned) if recipe_of(trace) != recipe]
    blind = partial(ScriptedTamiyo, recipe, lenient=True)
    played = play_on_hosts(pool, [hosts[number] for number in unusual], [blind])
    replays = {number: trace for number, (trace,) in zip(unusual, played, strict=True)}
    return [replays.get(number, trace) for number, trace in enumerate(learned)]


def _final_seeds(trace: EpisodeTrace) -> tuple[FactoredAction, ...]:
    return tuple(
        FactoredAction(
            LifecycleOp.GERMINATE,
            seed.slot,
            seed.blueprint or "",
            seed.style or BlendStyle.SIGMOID_ADD,
            alpha_target=seed.alpha,
        )
        for seed in trace.grown
    )
