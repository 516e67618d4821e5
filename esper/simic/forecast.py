"""This module forecasts which episodes of a round will take the same actions, without training.

A trained policy takes much the same actions on every host, and departs from them mostly by the
luck of its sampling. Its random seed fixes that luck, so the states of an earlier host reveal it.
"""

from collections import Counter
from collections.abc import Sequence

from esper.leyline.traces import EpisodeTrace
from esper.seeding import seeded
from esper.tamiyo.masks import masks_of
from esper.tolaria.setup import EpisodeSpec

LEAST_STEP_FLOPS = 2e9  # a cheaper step is trained again in less time than a group's forecast takes


def most_shared(traces: Sequence[EpisodeTrace]) -> EpisodeTrace | None:
    """Return the episode that the most others shared to its end, or None if none was shared."""
    steps = [tuple(trace.shared_steps) for trace in traces]
    commonest, count = Counter(steps).most_common(1)[0]
    return traces[steps.index(commonest)] if commonest and count > 1 else None


def is_worth_forecasting(earlier: EpisodeTrace) -> bool:
    """Tell whether an episode's steps cost enough that sharing them would pay for a forecast."""
    return earlier.train_flops >= LEAST_STEP_FLOPS * len(earlier.steps)


def would_repeat(spec: EpisodeSpec, earlier: EpisodeTrace) -> bool:
    """Tell whether an episode's policy, shown an earlier episode's states, takes its actions."""
    with seeded(spec.rng_seeds.policy):  # it may draw from the global generators
        policy = spec.policy(spec.rng_seeds.policy)
        for state, step in zip(earlier.states, earlier.steps, strict=False):
            masks = masks_of(state)
            if policy.decide(state.signals, state.reports, masks).action != step.decision.action:
                return False
    return True
