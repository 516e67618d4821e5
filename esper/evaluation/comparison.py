"""Summarises a policy evaluation: test gains over ungrown models, differences and actions taken."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from esper.evaluation.baselines import Traces
from esper.evaluation.intervals import estimate, paired_difference
from esper.leyline.actions import LifecycleOp
from esper.leyline.reports import rent
from esper.leyline.traces import EpisodeTrace, of_usual_measure
from esper.tamiyo.masks import masks_of
from esper.tamiyo.policy import PolicyFactory
from esper.tolaria.rollback import check_twin
from esper.tolaria.setup import EpisodeSetup


def gains_on_test(
    traces: Sequence[EpisodeTrace], twins: Sequence[EpisodeTrace], rent_weight: float
) -> list[float]:
    """Return each run's test score minus its ungrown baseline's, minus a penalty for parameters."""
    return [
        _test_quality(trace) - _test_quality(twin) - rent(trace.params, twin.params, rent_weight)
        for trace, twin in zip(traces, twins, strict=True)
    ]


def compare(traces: Traces, setup: EpisodeSetup, rent_weight: float) -> dict[str, Any]:
    """Return each policy's mean test gain and its gap to the learned policy, with 95% intervals."""
    for twin in traces["never"]:
        check_twin(twin, setup.task.config.lr, setup.hosts_vary)
    policies: dict[str, dict[str, Any]] = {}
    for name, own in traces.items():
        gains = gains_on_test(own, traces["never"], rent_weight)
        gain = estimate(gains)
        policies[name] = {
            "gain": gain.mean,
            "ci": [gain.low, gain.high],
            "quality": fmean(map(_test_quality, of_usual_measure(own))),
            "params": fmean(trace.params for trace in own),
            "train_flops": fmean(trace.train_flops for trace in own),
            "gains": gains,
            "curve": _curve(of_usual_measure(own)),
        }
    versus = {}
    for name in (name for name in traces if name != "learned"):
        diff = paired_difference(policies["learned"]["gains"], policies[name]["gains"])
        versus[name] = {"diff": diff.mean, "ci": [diff.low, diff.high]}
    return {"policies": policies, "versus": versus}


def _curve(traces: Sequence[EpisodeTrace]) -> list[list[float]]:
    """Return the mean learning curve, as (FLOPs spent, validation score), of several runs."""
    steps = max(len(trace.steps) for trace in traces)
    curve = []
    for step in range(1, steps + 1):
        states = (trace.states[round(step / steps * len(trace.steps))] for trace in traces)
        then = [state.signals.metrics for state in states]
        curve.append([fmean(m.train_flops for m in then), fmean(m.val_quality for m in then)])
    return curve


def _test_quality(trace: EpisodeTrace) -> float:
    assert trace.test is not None
    return trace.test.quality


def describe_behaviour(traces: Sequence[EpisodeTrace], heuristic: PolicyFactory) -> dict[str, Any]:
    """Return counts of a policy's actions, and how often a rule-based policy agrees with them."""
    pairs = []
    for trace in traces:
        adviser = heuristic(0)
        for state, step in zip(trace.states, trace.steps, strict=False):
            advice = adviser.decide(state.signals, state.reports, masks_of(state)).action
            pairs.append((step.decision.action, advice))
    same = [(own.op, own.slot) == (advice.op, advice.slot) for own, advice in pairs]
    acting = [{own.op, advice.op} != {LifecycleOp.WAIT} for own, advice in pairs]
    when_acting = [agreed for agreed, acts in zip(same, acting, strict=True) if acts]
    networks = (" + ".join(f"{r.blueprint}@{r.slot}" for r in trace.grown) for trace in traces)
    return {
        "final_seeds": dict(Counter(network or "nothing" for network in networks).most_common()),
        "starting_rungs": [trace.start for trace in traces],
        "ops_per_episode": {
            op.value: sum(own.op is op for own, _ in pairs) / len(traces) for op in LifecycleOp
        },
        "heuristic_agreement": fmean(same),
        "heuristic_agreement_when_acting": fmean(when_acting or [1.0]),
    }
