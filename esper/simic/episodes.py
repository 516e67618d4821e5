"""The one episode loop. It is batch-first: a batch is gathered once, then every host trains."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from esper.leyline.traces import EpisodeTrace
from esper.simic.environment import Environment
from esper.simic.seeding import Stream, derive
from esper.simic.world import EpisodeSpec, World
from esper.tasks.task import Batch


class Lane:
    """An environment with its own global random state and, on a GPU, its own CUDA stream."""

    def __init__(self, environment: Environment, streams: bool) -> None:
        self.environment, device = environment, environment.task.device
        # For dropout and the like, so that an episode does not depend on those beside it.
        self._random = torch.Generator().manual_seed(environment.spec.own_seed).get_state()
        self._stream = torch.cuda.Stream(device) if streams and device.type == "cuda" else None

    @contextmanager
    def __call__(self, shared: Batch | None = None) -> Iterator[Environment]:
        """Work in the lane, once a `shared` batch from the default stream is ready."""
        torch.set_rng_state(self._random)
        if self._stream is None:
            yield self.environment
        else:
            self._stream.wait_stream(torch.cuda.default_stream(self._stream.device))
            for tensor in shared or ():
                tensor.record_stream(self._stream)
            with torch.cuda.stream(self._stream):
                yield self.environment
        self._random = torch.get_rng_state()


@dataclass(frozen=True)
class _Group:
    """Hosts that share their task, their batches and the length of their episodes."""

    lanes: list[Lane]
    steps: Iterator[Iterable[Batch]]
    validation: Iterable[Batch]

    def train(self) -> None:
        for batch in next(self.steps):
            for lane in self.lanes:
                with lane(batch) as environment:
                    environment.trainer.train_batch(batch)


def run_episodes(
    world: World,
    specs: Sequence[EpisodeSpec],
    streams: bool = True,
    on_step: Callable[[], None] = lambda: None,
) -> list[EpisodeTrace]:
    leaders = {spec.host_seed: spec for spec in specs}
    worlds = {seed: world.for_host(spec) for seed, spec in leaders.items()}
    environments = [Environment(worlds[spec.host_seed], spec) for spec in specs]
    return run_environments(environments, streams, on_step)


@torch.random.fork_rng(devices=[])
def run_environments(
    environments: Sequence[Environment], streams: bool, on_step: Callable[[], None]
) -> list[EpisodeTrace]:
    lanes, host_time = [Lane(each, streams) for each in environments], _Stopwatch()
    groups = _grouped(lanes)

    def everyone(act: Callable[[Environment, Iterable[Batch]], None]) -> None:
        for group in groups:
            for lane in group.lanes:
                with lane() as environment:
                    act(environment, group.validation)

    with host_time:
        everyone(Environment.start)
    while groups := [group for group in groups if not group.lanes[0].environment.gardener.done]:
        everyone(lambda environment, _: environment.begin_step())
        with host_time:
            for group in groups:
                group.train()
            everyone(Environment.validate)
        everyone(Environment.end_step)
        on_step()
    return [_finish(lane, host_time.seconds / len(lanes)) for lane in lanes]


def _grouped(lanes: Sequence[Lane]) -> list[_Group]:
    groups: dict[int, _Group] = {}
    validations: dict[int, Iterable[Batch]] = {}  # once for all the groups on one task
    for lane in lanes:
        task, seed = lane.environment.task, lane.environment.spec.host_seed
        if id(task) not in validations:
            validations[id(task)] = task.scoring("step")
        if seed not in groups:
            steps = task.steps(derive(seed, Stream.BATCHES))
            groups[seed] = _Group([], steps, validations[id(task)])
        groups[seed].lanes.append(lane)
    return list(groups.values())


def _finish(lane: Lane, host_seconds: float) -> EpisodeTrace:
    with _Stopwatch() as scoring, lane() as environment:
        task, spec, gardener = environment.task, environment.spec, environment.gardener
        validation = environment.score(task.scoring("validation"))
        test = environment.score(task.scoring("test")) if spec.score_test else None
        sample = task.sample(environment.model) if spec.writes_sample else None
    return EpisodeTrace(
        gardener.states,
        gardener.steps,
        validation,
        test,
        measure=task.objective.measure,
        train_samples=environment.trainer.samples,
        device=str(next(environment.model.parameters()).device),
        stable_at=gardener.stable_at,
        host_seconds=host_seconds + scoring.seconds,
        sample=sample,
    )


class _Stopwatch:
    seconds = 0.0

    def __enter__(self) -> "_Stopwatch":
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._started
