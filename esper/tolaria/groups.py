"""Runs many episodes to their end, side by side."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from esper.leyline.actions import LifecycleOp, TamiyoDecision
from esper.leyline.traces import EpisodeTrace
from esper.tamiyo.baselines import NeverTamiyo
from esper.tasks.task import CPU
from esper.tolaria.episode import Episode, step_group
from esper.tolaria.isolation import Isolation
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec


def run_episodes(
    setup: EpisodeSetup,
    specs: Sequence[EpisodeSpec],
    on_step: Callable[[], None] = lambda: None,
) -> list[EpisodeTrace]:
    """On a GPU they are spread over CUDA streams."""
    members: dict[object, dict[int, EpisodeSpec]] = {}
    for number, spec in enumerate(specs):
        members.setdefault((spec.rng_seeds.group, spec.stand_in), {})[number] = spec
    groups = [_Group(setup, each) for each in members.values()]
    while running := [group for group in groups if not group.done]:
        for group in running:
            group.step()
        on_step()
    traces = {number: trace for group in groups for number, trace in group.traces().items()}
    return [traces[number] for number in range(len(specs))]


class _Follower:
    """A policy that has only waited so far, so that its host is still the ungrown one."""

    def __init__(self, spec: EpisodeSpec) -> None:
        self.spec, self.policy = spec, spec.policy(spec.rng_seeds.policy)
        self.decisions: list[TamiyoDecision] = []
        self._isolated = Isolation(CPU, spec.rng_seeds.policy, deterministic=False)

    def acts_on(self, ungrown: Episode) -> bool:
        state = ungrown.state
        with self._isolated():
            self.decisions.append(self.policy.decide(state.signals, state.reports, ungrown.masks))
        return self.decisions[-1].action.op is not LifecycleOp.WAIT


class _Group:
    """Episodes with the same weights and batches. Under a compute budget they begin as one."""

    def __init__(self, setup: EpisodeSetup, specs: dict[int, EpisodeSpec]) -> None:
        first = next(iter(specs.values()))
        setup = setup.for_group(first)
        shares = setup.settings.budget == "compute"
        self._followers = {n: _Follower(s) for n, s in specs.items() if shares and not s.pregrown}
        self._own = {n: Episode(setup, s) for n, s in specs.items() if n not in self._followers}
        ungrown = replace(first, policy=NeverTamiyo, pregrown=())
        self._ungrown = [Episode(setup, ungrown)] if self._followers else []

    @property
    def done(self) -> bool:
        return [*self._ungrown, *self._own.values()][0].done

    def step(self) -> None:
        for number, follower in list(self._followers.items()):
            if follower.acts_on(self._ungrown[0]):
                self._branch(number)
        for number, episode in self._own.items():
            episode.isolated.stream_number = number
        step_group([*self._ungrown, *self._own.values()])

    def traces(self) -> dict[int, EpisodeTrace]:
        for number in list(self._followers):
            self._branch(number)
        for episode in self._own.values():
            episode.model.stop_growing()  # or its memory would wait for the garbage collector
        return {number: episode.trace() for number, episode in self._own.items()}

    def _branch(self, number: int) -> None:
        follower = self._followers.pop(number)
        episode = self._ungrown[0].fork() if self._followers else self._ungrown.pop()
        episode.hand_over(follower.spec, follower.policy, follower.decisions)
        self._own[number] = episode
