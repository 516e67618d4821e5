"""What a policy did, as opposed to what it gained."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from esper.leyline.actions import LifecycleOp
from esper.leyline.traces import EpisodeTrace
from esper.tamiyo.masks import action_masks
from esper.tamiyo.policy import PolicyFactory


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
