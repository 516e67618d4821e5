"""Runs a growth policy and baseline policies on the same new models, for a paired comparison."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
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
from esper.tamiyo.recipes import Recipe, ScriptedTamiyo, recipe_of
from esper.tolaria.setup import EpisodeSpec
from esper.workers.pool import Pool, play_on_hosts

Traces = dict[str, list[EpisodeTrace]]  # by policy, then by host


def fresh_hosts(count: int, rng_seed: int) -> list[EpisodeSpec]:
    """Return settings for `count` evaluation runs, with random seeds that training never uses."""
    streams = (RngSeeds.for_evaluation(rng_seed, host) for host in range(count))
    return [EpisodeSpec(each, NeverTamiyo, score_test=True) for each in streams]


def play_all(
    policies: Mapping[str, PolicyFactory],
    pool: Pool,
    hosts: Sequence[EpisodeSpec],
    on_host_done: Callable[[], None],
) -> Traces:
    """Train each model under each policy and two extra baselines, and return results by policy.

    `scratch` trains the policy's final architecture from the start. `replay` repeats the policy's
    most common sequence of actions, whatever it observes.
    """
    traces: Traces = {name: [] for name in policies}
    scratch = []
    for number, played in enumerate(play_on_hosts(pool, hosts, [*policies.values()])):
        for name, trace in zip(policies, played, strict=True):
            traces[name].append(trace)
        whole = replace(hosts[number], pregrown=_final_seeds(traces["learned"][-1]))
        if whole.pregrown or "never" not in traces:
            scratch.append(pool.submit([whole], pool.placement.device_of(number)))
        else:  # with no seeds it is the twin
            scratch.append(partial(list, traces["never"][-1:]))
        on_host_done()
    replay = replayed(traces["learned"], pool, hosts)
    return traces | {"scratch": [job()[0] for job in scratch], "replay": replay}


def replayed(
    learned: Sequence[EpisodeTrace], pool: Pool, hosts: Sequence[EpisodeSpec]
) -> list[EpisodeTrace]:
    """Return baseline runs that blindly repeat the learned policy's most common action sequence."""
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


def usual_recipe(traces: Sequence[EpisodeTrace]) -> Recipe:
    """Return the sequence of policy actions, keyed by step, that is most common in these runs."""
    recipes = Counter(tuple(recipe_of(trace).items()) for trace in traces)

    def differences(recipe: tuple[object, ...]) -> int:
        return sum(len({*recipe} ^ {*other}) for other in recipes.elements())

    return dict(min(recipes, key=lambda recipe: (-recipes[recipe], differences(recipe))))
