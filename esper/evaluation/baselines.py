"""Runs a growth policy and baseline policies on the same new models, for a paired comparison."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from esper.leyline.actions import TEMPOS, BlendStyle, FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.leyline.traces import EpisodeTrace
from esper.seeding import RngSeeds
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.plans import PlannedTamiyo
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.recipes import SizedRecipe
from esper.tasks.recorded.task import RecordedTask
from esper.tasks.task import Task
from esper.tolaria.setup import EpisodeSpec
from esper.workers.pool import Pool, play_on_hosts

Traces = dict[str, list[EpisodeTrace]]  # by policy, then by host


def fresh_hosts(count: int, rng_seed: int, task: Task | None = None) -> list[EpisodeSpec]:
    """Return settings for `count` evaluation runs, with random seeds that training never uses.

    If `task` has recorded hosts, no two runs get the same one.
    """
    streams: Iterable[RngSeeds] = map(partial(RngSeeds.for_evaluation, rng_seed), itertools.count())
    if isinstance(task, RecordedTask):
        streams = task.each_host_once(streams, "test", count)
    return [
        EpisodeSpec(each, NeverTamiyo, score_test=True) for each in itertools.islice(streams, count)
    ]


def play_all(
    policies: Mapping[str, PolicyFactory],
    pool: Pool,
    hosts: Sequence[EpisodeSpec],
    on_host_done: Callable[[], None],
    can_pregrow: bool = True,
) -> Traces:
    """Train each model under each policy and two extra baselines, and return results by policy.

    `scratch` trains the policy's final architecture from the start. `replay` repeats the policy's
    most common sequence of actions, whatever it observes. A recorded host has no `scratch`, which
    `can_pregrow=False` leaves out.
    """
    traces: Traces = {name: [] for name in policies}
    scratch = []
    for number, played in enumerate(play_on_hosts(pool, hosts, [*policies.values()])):
        for name, trace in zip(policies, played, strict=True):
            traces[name].append(trace)
        own = traces["learned"][-1]
        policy = SizedRecipe({}, own.end).player(lenient=True)
        final = replace(hosts[number], policy=policy, pregrown=_final_seeds(own))
        if can_pregrow and SizedRecipe.of(own).actions:
            scratch.append(pool.submit([final], pool.placement.device_of(number)))
        else:  # it had its final form from the start
            scratch.append(partial(list, [own]))
        on_host_done()
    replay = replayed(traces["learned"], pool, hosts)
    traces |= {"scratch": [job()[0] for job in scratch]} if can_pregrow else {}
    return traces | {"replay": replay}


def replayed(
    learned: Sequence[EpisodeTrace], pool: Pool, hosts: Sequence[EpisodeSpec]
) -> list[EpisodeTrace]:
    """Return baseline runs that blindly repeat the learned policy's most common action sequence."""
    recipe = usual_recipe(learned)
    unusual = [number for number, trace in enumerate(learned) if SizedRecipe.of(trace) != recipe]
    blind = recipe.player(lenient=True)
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


class HeavyTamiyo(PlannedTamiyo):
    """Serves as a baseline policy that quickly adds the costliest module wherever one can go."""

    def __init__(self, rng_seed: int = 0) -> None:
        super().__init__({})

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        """Return an action that adds the costliest module, or else phases in one already added."""
        for slot in reversed(masks.slots_for[LifecycleOp.GERMINATE]):
            prices = reports[slot].prices
            largest = max(prices, key=prices.__getitem__)
            action = FactoredAction(LifecycleOp.GERMINATE, slot, largest, tempo=min(TEMPOS))
            return TamiyoDecision(action, "the largest seed")
        return super().decide(signals, reports, masks)


def usual_recipe(traces: Sequence[EpisodeTrace]) -> SizedRecipe:
    """Return the starting size and the sequence of actions that are most common in these runs."""
    keys = [(start, *own.items()) for own, start in map(SizedRecipe.of, traces)]
    counts = Counter(keys)

    def differences(recipe: tuple[object, ...]) -> int:
        return sum(len({*recipe} ^ {*other}) for other in keys)

    return SizedRecipe.of(
        traces[keys.index(min(counts, key=lambda k: (-counts[k], differences(k))))]
    )
