"""Gains on the test split, and the differences between policies, paired by host."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from esper.evaluation.baselines import Traces
from esper.evaluation.intervals import estimate, paired_difference
from esper.leyline.reports import rent
from esper.leyline.traces import EpisodeTrace, of_usual_measure
from esper.tolaria.rollback import check_twin
from esper.tolaria.setup import EpisodeSetup


def gains_on_test(
    traces: Sequence[EpisodeTrace], twins: Sequence[EpisodeTrace], rent_weight: float
) -> list[float]:
    return [
        _test_quality(trace) - _test_quality(twin) - rent(trace.params, twin.params, rent_weight)
        for trace, twin in zip(traces, twins, strict=True)
    ]


def compare(traces: Traces, setup: EpisodeSetup, rent_weight: float) -> dict[str, Any]:
    """The `policies` and `versus` of eval.json."""
    for twin in traces["never"]:
        check_twin(twin, setup.task.config.lr, setup.mix is not None)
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
    """The mean compute spent and the mean validation score, at even shares of each episode."""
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
