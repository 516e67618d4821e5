"""Plays an episode on a recorded host, by looking up what each action led to."""

from copy import copy
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from esper.leyline.actions import FactoredAction, LifecycleOp, TamiyoDecision
from esper.leyline.stages import InvalidStateMachineError
from esper.leyline.traces import EpisodeTrace, HostState, Step
from esper.seeding import seeded
from esper.tamiyo.masks import ActionMasks, masks_of
from esper.tamiyo.policy import TamiyoPolicy, offers_to, starter_of
from esper.tamiyo.tracker import SignalTracker
from esper.tasks.recorded.runs import RecordedHost, Run
from esper.tasks.recorded.task import RecordedTask
from esper.tolaria.setup import EpisodeSpec
from esper.tolaria.small_start import chosen_rung

WAIT = FactoredAction()
Move = tuple[LifecycleOp, str, str]  # a seed's style, tempo and target are always as recorded


def _move(action: FactoredAction) -> Move:
    return action.op, action.slot, action.blueprint


class Node:
    """A node is one state in a host's tree of runs, with the runs that pass through it."""

    state: HostState
    states: list[HostState]  # from the first to this one
    _tracker: SignalTracker

    def __init__(self, host: RecordedHost, runs: list[Run], parent: "Node | None" = None) -> None:
        self.host, self._runs, self._children = host, runs, dict[Move, Node]()
        if parent:
            before, self._tracker = parent.state, copy(parent._tracker)
            metrics, reports = before.signals.metrics, before.reports
        else:
            self._tracker, reports = SignalTracker(), host.reports
            metrics = replace(host.metrics, ladder=host.ladder[: runs[0].start + 1])
        earlier = parent.states if parent else []
        metrics, reports = host.changed(metrics, reports, runs[0].states[len(earlier)])
        actions = (run.actions[metrics.step] for run in runs if metrics.step in run.actions)
        signals = self._tracker.update(metrics, reports)
        self.state = HostState(signals, reports, tuple(dict.fromkeys(actions)))
        self.states = [*earlier, self.state]
        self.done = metrics.step == metrics.episode_length

    @cached_property
    def masks(self) -> ActionMasks:
        """These allow waiting, and the actions that were recorded from this state."""
        return masks_of(self.state)

    def after(self, action: FactoredAction) -> "Node":
        """Return the state that an action led to."""
        if (move := _move(action)) not in self._children:
            step = len(self.states) - 1
            runs = [run for run in self._runs if _move(run.actions.get(step, WAIT)) == move]
            if self.done or not runs:
                raise InvalidStateMachineError(f"{action.op} was not recorded at step {step}.")
            self._children[move] = Node(self.host, runs, self)
        return self._children[move]

    def trace(self, decisions: list[TamiyoDecision] | None = None) -> EpisodeTrace:
        """Return the run so far. Its final scores have a meaning only once it is done."""
        run, steps = self._runs[0], range(len(self.states) - 1)
        decisions = decisions or [TamiyoDecision(run.actions.get(n, WAIT), "") for n in steps]
        return EpisodeTrace(
            self.states,
            [Step(decision, (), False) for decision in decisions],
            run.validation,
            run.test,
            self.host.measure,
            train_samples=0,
            device="cpu",
            stable_at=next((n for n, s in enumerate(self.states) if s.signals.is_stable), None),
            host_seconds=0.0,
        )


_ROOTS: WeakKeyDictionary[RecordedHost, dict[tuple[int, int], Node]] = WeakKeyDictionary()


def first_node(host: RecordedHost, repeat: int, start: int) -> Node:
    """Return the state before training of a host that starts at a given rung."""
    roots = _ROOTS.setdefault(host, {})
    if (repeat, start) not in roots:
        roots[repeat, start] = Node(host, [r for r in host.repeats[repeat] if r.start == start])
    return roots[repeat, start]


def play_recorded(host: RecordedHost, repeat: int, policy: TamiyoPolicy) -> EpisodeTrace:
    """Let a policy choose a size and actions on a recorded host, and return what came of them."""
    starter = starter_of(policy)
    start = chosen_rung(host.ladder, starter) if starter and host.ladder else 0
    node, decisions = first_node(host, repeat, start), []
    while not node.done:
        decisions.append(policy.decide(node.state.signals, node.state.reports, node.masks))
        node = node.after(decisions[-1].action)
    return replace(node.trace(decisions), offers=offers_to(policy))


def replay(task: RecordedTask, spec: EpisodeSpec) -> EpisodeTrace:
    """Play an episode on the recorded host that its random seeds draw."""
    host, repeat = task.draw(spec.rng_seeds, "test" if spec.score_test else "train")
    with seeded(spec.rng_seeds.policy):
        return play_recorded(host, repeat, spec.policy(spec.rng_seeds.policy))
