"""Runs many training runs (episodes) to their end, doing any identical training only once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from esper.leyline.actions import FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.traces import EpisodeTrace
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.policy import offers_to
from esper.tasks.recorded.task import RecordedTask
from esper.tasks.task import CPU
from esper.tolaria.episode import Episode, step_group
from esper.tolaria.isolation import Isolation
from esper.tolaria.replaying import replay
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec

# An action and the random seed for any weights that it creates, or None for WAIT.
Move = tuple[FactoredAction, int] | None


def run_episodes(
    setup: EpisodeSetup,
    specs: Sequence[EpisodeSpec],
    on_step: Callable[[], None] = lambda: None,
) -> list[EpisodeTrace]:
    """Run each specified model training to its end, sharing identical work, and return records."""
    if isinstance(setup.task, RecordedTask):
        return [replay(setup.task, spec) for spec in specs]
    members: dict[object, dict[int, EpisodeSpec]] = {}
    for number, spec in enumerate(specs):
        members.setdefault((spec.rng_seeds.group, spec.stand_in), {})[number] = spec
    groups = [group for each in members.values() for group in _groups_by_size(setup, each)]
    while running := [group for group in groups if not group.done]:
        for group in running:
            group.step()
        on_step()
    traces = {number: trace for group in groups for number, trace in group.traces().items()}
    return [traces[number] for number in range(len(specs))]


class _Player:
    """Runs one policy and records its decisions, on a model that other policies may share."""

    def __init__(self, spec: EpisodeSpec) -> None:
        self.spec, self.policy = spec, spec.policy(spec.rng_seeds.policy)
        self.asks_for = spec.score_test, spec.writes_sample
        self.decisions: list[TamiyoDecision] = []
        self._isolated = Isolation(CPU, spec.rng_seeds.policy, deterministic=False)

    def start(self, setup: EpisodeSetup) -> int:
        """Return the rung at which the policy starts the model."""
        with self._isolated():
            return setup.start_for(self.policy)

    def move(self, episode: Episode) -> Move:
        """Record the policy's next decision, and return its action and RNG seed (None to wait)."""
        state = episode.state
        with self._isolated():
            self.decisions.append(self.policy.decide(state.signals, state.reports, episode.masks))
        action = self.decisions[-1].action
        return None if action.op is LifecycleOp.WAIT else (action, self._luck_of(action))

    def _luck_of(self, action: FactoredAction) -> int:
        return 0 if action.wakes else self.spec.rng_seeds.seeds


@dataclass
class _Branch:
    """Lets policies that have taken the same actions so far share one model in training."""

    episode: Episode
    players: dict[int, _Player]
    moves: tuple[Move, ...] = ()
    samples: tuple[int, ...] = ()  # trained on in each step

    @property
    def action(self) -> FactoredAction:
        """Return the latest action chosen by the policies sharing this model, which may be WAIT."""
        return move[0] if (move := self.moves[-1]) else FactoredAction()

    def split(self) -> Iterator["_Branch"]:
        """Ask each policy for an action, and yield one model copy per group that chose alike."""
        agreed: dict[Move, dict[int, _Player]] = {}
        for number, player in self.players.items():
            agreed.setdefault(player.move(self.episode), {})[number] = player
        for (move, players), episode in zip(agreed.items(), self._copies(len(agreed)), strict=True):
            if _is_on_a_seed(move) and not any(map(_is_on_a_seed, self.moves)):
                episode.model.draw_seeds_from(players[min(players)].spec.rng_seeds)
            episode.isolated.stream_number = min(players)
            yield _Branch(episode, players, (*self.moves, move), self.samples)

    def count_samples(self) -> None:
        """Record how many examples the latest step trained on."""
        self.samples += (self.episode.trainer.samples - sum(self.samples),)

    def traces(self) -> Iterator[tuple[int, EpisodeTrace]]:
        """Score the finished model, and yield the index and run record of each policy using it."""
        specs = {player.asks_for: player.spec for player in self.players.values()}
        start = self.episode.controller.states[0].signals.metrics.rung
        model, finished = (self.episode.spec.rng_seeds.group, start), {}
        for (asked, spec), episode in zip(specs.items(), self._copies(len(specs)), strict=True):
            episode.spec = spec
            finished[asked] = _finish(episode)
        shared: dict[tuple[object, ...], int]
        shared = {(model, *self.moves[:n]): count for n, count in enumerate(self.samples, 1)}
        for number, player in self.players.items():
            trace = finished[player.asks_for]
            decided = zip(trace.steps, player.decisions, strict=True)
            steps = [replace(step, decision=decision) for step, decision in decided]
            offers = offers_to(player.policy)
            yield number, replace(trace, steps=steps, shared_steps=shared, offers=offers)

    def _copies(self, count: int) -> list[Episode]:
        return [self.episode, *(self.episode.fork() for _ in range(count - 1))]


def _groups_by_size(setup: EpisodeSetup, specs: dict[int, EpisodeSpec]) -> Iterator["_Group"]:
    """Draw the host that some runs share, and yield a group for each size that they start at."""
    setup = setup.for_group(next(iter(specs.values())))
    by_start: dict[int, dict[int, _Player]] = {}
    for number, spec in specs.items():
        player = _Player(spec)
        by_start.setdefault(player.start(setup), {})[number] = player
    return (_Group(setup.starting_at(start), players) for start, players in by_start.items())


class _Group:
    """Steps training runs with the same initial weights and data together, to share work.

    Under a compute budget they share one model until their actions differ.
    """

    def __init__(self, setup: EpisodeSetup, everyone: dict[int, _Player]) -> None:
        shares = setup.settings.budget == "compute"
        players = {n: each for n, each in everyone.items() if shares and not each.spec.pregrown}
        self._unshared = {
            n: Episode(setup, p.spec) for n, p in everyone.items() if n not in players
        }
        for number, episode in self._unshared.items():
            episode.isolated.stream_number = number
        ungrown = replace(everyone[min(everyone)].spec, policy=NeverTamiyo, pregrown=())
        self._branches = [_Branch(Episode(setup, ungrown), players)] if players else []

    @property
    def done(self) -> bool:
        """Tell whether the group's training runs have all finished."""
        return self._episodes[0].done

    def step(self) -> None:
        """Advance each training run by one step, copying a shared model where actions differ."""
        self._branches = [each for branch in self._branches for each in branch.split()]
        actions = [branch.action for branch in self._branches]
        step_group(self._episodes, [*actions, *(None for _ in self._unshared)])
        for branch in self._branches:
            branch.count_samples()

    def traces(self) -> dict[int, EpisodeTrace]:
        """Return each finished training run's history and scores, keyed by the run's index."""
        shared = dict(each for branch in self._branches for each in branch.traces())
        return shared | {number: _finish(episode) for number, episode in self._unshared.items()}

    @property
    def _episodes(self) -> list[Episode]:
        return [*(branch.episode for branch in self._branches), *self._unshared.values()]


def _is_on_a_seed(move: Move) -> bool:
    return move is not None and not move[0].wakes


def _finish(episode: Episode) -> EpisodeTrace:
    episode.model.stop_growing()  # or its memory would wait for the garbage collector
    return episode.trace()
