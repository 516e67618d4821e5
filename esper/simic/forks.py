"""This module branches a training run, to measure how much each added module beats adding none."""

import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from esper.leyline.actions import LifecycleOp, TamiyoDecision
from esper.leyline.reports import Metrics, Reports, rent
from esper.leyline.signals import TrainingSignals
from esper.leyline.traces import EpisodeTrace, HostState
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.plans import PlannedTamiyo, quick_germination
from esper.tamiyo.policy import PolicyFactory

FIRST_SEEDS, SECOND_SEEDS = 8, 4  # how many of each are tried on a host
MEAN_WAIT, LATEST = 0.15, 0.85  # fractions of the episode


@dataclass(frozen=True)
class Ending:
    """An ending is a model's validation score and parameter count at the end of its training."""

    validation: Metrics
    params: int


@dataclass(frozen=True)
class Fork:
    """A fork records how one training run ends if each of several modules is added, or none is.

    It holds raw measurements, so that any features and any target can be made from it.
    """

    states: list[HostState]  # up to the one at which it forks
    waited: Ending
    grown: list[tuple[str, str, Ending]]  # by slot and blueprint

    def gains(self, rent_weight: float) -> dict[tuple[str, str], float]:
        """Return how much each added module raised the final score, less a size penalty."""
        waited, units = self.waited, self.states[0].signals.metrics.units
        return {
            (slot, name): units.gain(waited.validation, ending.validation)
            - rent(ending.params, waited.params, rent_weight)
            for slot, name, ending in self.grown
        }


class DrawingTamiyo(PlannedTamiyo):
    """This policy adds a random legal module at each of the given times in training.

    `places` maps a fraction of the episode to an index into the legal seeds. `shuffle` is the
    random seed of their order, so that policies which share it try different seeds.
    """

    def __init__(self, places: Mapping[float, int], shuffle: int, rng_seed: int = 0) -> None:
        super().__init__({})
        self._waiting, self._shuffle = sorted(places.items()), shuffle

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return an action that adds a random module if due; else advance an added one, or wait."""
        step, length = signals.metrics.step, signals.metrics.episode_length
        if self._waiting and step >= int(self._waiting[0][0] * length):
            _, place = self._waiting.pop(0)
            seeds = (quick_germination(s, name) for s in reports for name in reports[s].prices)
            if legal := list(filter(masks.allows, seeds)):
                random.Random(self._shuffle + step).shuffle(legal)
                return TamiyoDecision(legal[place % len(legal)], "to see what it gains")
        return super().decide(signals, reports, masks)


def forking_policies(rng_seed: int) -> list[PolicyFactory]:
    """Return policies that add zero, one or two random modules, to compare on the same model.

    The second seeds all follow the same, random, first seed. The best first seed would also be the
    luckiest, and would make every second seed look bad.
    """
    draw = random.Random(rng_seed)
    first = min(draw.expovariate(1 / MEAN_WAIT), LATEST)
    second = first + 1e-9 + min(draw.expovariate(1 / MEAN_WAIT), LATEST - first)
    plans: list[dict[float, int]] = [{}, *({first: place} for place in range(FIRST_SEEDS))]
    plans += [{first: 0, second: place} for place in range(SECOND_SEEDS)]
    return [partial(DrawingTamiyo, places, rng_seed) for places in plans]


def forks_in(traces: Sequence[EpisodeTrace]) -> list[Fork]:
    """Return comparisons (forks) of each training run with the runs that added one more module."""
    by_seeds = {tuple(_germinations(trace)): trace for trace in traces}
    forks: dict[tuple[object, ...], Fork] = {}
    for seeds, trace in by_seeds.items():
        if seeds and (base := by_seeds.get(seeds[:-1])):
            step, slot, name = seeds[-1]
            fork = Fork(base.states[: step + 1], _ending(base), [])
            forks.setdefault((*seeds[:-1], step), fork).grown.append((slot, name, _ending(trace)))
    return list(forks.values())


def _germinations(trace: EpisodeTrace) -> Iterator[tuple[int, str, str]]:
    for number, step in enumerate(trace.steps):
        if (action := step.decision.action).op is LifecycleOp.GERMINATE:
            yield number, action.slot, action.blueprint


def _ending(trace: EpisodeTrace) -> Ending:
    return Ending(trace.validation, trace.params)
