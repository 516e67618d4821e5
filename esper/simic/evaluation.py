"""Runs a saved policy and its rivals on the same fresh hosts, and scores them on the test split."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle
from statistics import fmean
from typing import Any

from esper.leyline.actions import BlendStyle, FactoredAction, LifecycleOp
from esper.leyline.reports import rent
from esper.leyline.traces import EpisodeTrace
from esper.nissa.intervals import estimate, paired_difference
from esper.simic.flops import FlopCounter
from esper.simic.rounds import check_twin, play_on_hosts
from esper.simic.seeding import Stream, derive
from esper.simic.workers.pool import Pool
from esper.simic.world import EpisodeSpec, World
from esper.tamiyo.masks import action_masks
from esper.tamiyo.policy import NeverTamiyo, PolicyFactory

Traces = dict[str, list[EpisodeTrace]]  # by policy, then by host


def fresh_hosts(count: int, seed: int) -> list[EpisodeSpec]:
    return [
        EpisodeSpec(
            derive(seed, Stream.EVALUATION, Stream.HOSTS, host),
            derive(seed, Stream.EVALUATION, Stream.ENVIRONMENTS, host),
            NeverTamiyo,
            score_test=True,
        )
        for host in range(count)
    ]


def play_all(
    policies: Mapping[str, PolicyFactory],
    pool: Pool,
    hosts: Sequence[EpisodeSpec],
    on_host_done: Callable[[], None],
) -> Traces:
    """Each policy on each host; then, as `scratch`, what `learned` ended with, trained whole."""
    traces: Traces = {name: [] for name in policies}
    scratch, devices = [], cycle(pool.placement.devices)
    for host, played in zip(hosts, play_on_hosts(pool, hosts, [*policies.values()]), strict=True):
        for name, trace in zip(policies, played, strict=True):
            traces[name].append(trace)
        whole = replace(host, pregrown=_final_seeds(traces["learned"][-1]))
        scratch.append(pool.submit([whole], next(devices)))
        on_host_done()
    return traces | {"scratch": [job()[0] for job in scratch]}


def gains_on_test(
    traces: Sequence[EpisodeTrace], twins: Sequence[EpisodeTrace], rent_weight: float
) -> list[float]:
    return [
        _test_quality(trace) - _test_quality(twin) - rent(trace.params, twin.params, rent_weight)
        for trace, twin in zip(traces, twins, strict=True)
    ]


def compare(traces: Traces, world: World, hosts: Sequence[EpisodeSpec]) -> dict[str, Any]:
    """The `policies` and `versus` of eval.json."""
    for twin in traces["never"]:
        check_twin(twin, world.config)
    if world.mix:
        flops = [FlopCounter(world.for_host(host)) for host in hosts]
    else:
        flops = [FlopCounter(world)] * len(hosts)
    policies: dict[str, dict[str, Any]] = {}
    for name, own in traces.items():
        gains = gains_on_test(own, traces["never"], world.config.rent_weight)
        gain = estimate(gains)
        policies[name] = {
            "gain": gain.mean,
            "ci": [gain.low, gain.high],
            "quality": fmean(map(_test_quality, own)),
            "params": fmean(trace.params for trace in own),
            "train_flops": fmean(map(FlopCounter.training, flops, own)),
            "gains": gains,
        }
    versus = {}
    for name in list(traces)[1:]:
        diff = paired_difference(policies["learned"]["gains"], policies[name]["gains"])
        versus[name] = {"diff": diff.mean, "ci": [diff.low, diff.high]}
    return {"policies": policies, "versus": versus}


def describe_behaviour(traces: Sequence[EpisodeTrace], heuristic: PolicyFactory) -> dict[str, Any]:
    """What a policy did, and how often the heuristic would have done the same in its place."""
    pairs = []
    for trace in traces:
        adviser = heuristic(0)
        for state, step in zip(trace.states, trace.steps, strict=False):
            masks = action_masks(state.reports, state.signals.metrics.max_seeds)
            advice = adviser.decide(state.signals, state.reports, masks).action
            pairs.append((step.decision.action, advice))
    same = [(own.op, own.slot) == (advice.op, advice.slot) for own, advice in pairs]
    acting = [{own.op, advice.op} != {LifecycleOp.WAIT} for own, advice in pairs]
    when_acting = [agreed for agreed, acts in zip(same, acting, strict=True) if acts]
    networks = (" + ".join(f"{r.blueprint}@{r.slot}" for r in trace.grown) for trace in traces)
    return {
        "final_seeds": dict(Counter(network or "nothing" for network in networks).most_common()),
        "ops_per_episode": {
            op.value: sum(own.op is op for own, _ in pairs) / len(traces) for op in LifecycleOp
        },
        "heuristic_agreement": fmean(same),
        "heuristic_agreement_when_acting": fmean(when_acting or [1.0]),
    }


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


def _test_quality(trace: EpisodeTrace) -> float:
    assert trace.test is not None
    return trace.test.quality
