"""The one episode loop. It is batch-first: a batch is gathered once, then every host trains."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from esper.leyline.traces import EpisodeTrace
from esper.simic.environment import Environment, EpisodeSpec, World
from esper.simic.seeding import Stream, derive
from esper.tasks.batches import SharedBatchIterator
from esper.tasks.images import Batch


class Lane:
    """An environment with its own global random state and, on a GPU, its own CUDA stream."""

    def __init__(self, environment: Environment, device: torch.device, streams: bool) -> None:
        self.environment = environment
        # For dropout and the like, so that an episode does not depend on those beside it.
        self._random = torch.Generator().manual_seed(environment.spec.own_seed).get_state()
        self._stream = torch.cuda.Stream(device) if streams and device.type == "cuda" else None

    @contextmanager
    def __call__(self, *shared: Tensor) -> Iterator[Environment]:
        """Work in the lane, once `shared` tensors from the default stream are ready."""
        torch.set_rng_state(self._random)
        if self._stream is None:
            yield self.environment
        else:
            self._stream.wait_stream(torch.cuda.default_stream(self._stream.device))
            for tensor in shared:
                tensor.record_stream(self._stream)
            with torch.cuda.stream(self._stream):
                yield self.environment
        self._random = torch.get_rng_state()


@torch.random.fork_rng(devices=[])
def run_episodes(
    world: World,
    specs: Sequence[EpisodeSpec],
    streams: bool = True,
    on_step: Callable[[], None] = lambda: None,
) -> list[EpisodeTrace]:
    task = world.task
    validation = list(task.scoring_batches(task.step_validation))
    lanes = [Lane(Environment(world, spec), task.device, streams) for spec in specs]
    groups: dict[int, list[Lane]] = {}
    for lane, spec in zip(lanes, specs, strict=True):
        groups.setdefault(spec.host_seed, []).append(lane)
    batches = {seed: SharedBatchIterator(task, derive(seed, Stream.BATCHES)) for seed in groups}
    host_time = _Stopwatch()

    def everyone(act: Callable[[Environment], None]) -> None:
        for lane in lanes:
            with lane() as environment:
                act(environment)

    with host_time:
        everyone(partial(Environment.start, validation=validation))
    for _ in range(world.config.max_epochs):
        everyone(Environment.begin_step)
        with host_time:
            for seed, group in groups.items():
                _train(group, batches[seed].next_step())
            everyone(partial(Environment.validate, validation=validation))
        everyone(partial(Environment.end_step, validation=validation))
        on_step()
    return [_finish(lane, world, host_time.seconds / len(lanes)) for lane in lanes]


def _train(group: list[Lane], batches: Iterator[Batch]) -> None:
    for batch in batches:
        for lane in group:
            with lane(*batch) as environment:
                environment.trainer.train_batch(batch)


def _finish(lane: Lane, world: World, host_seconds: float) -> EpisodeTrace:
    task = world.task
    with _Stopwatch() as scoring, lane() as environment:
        validation = environment.score(task.validation)
        test = environment.score(task.test) if environment.spec.score_test else None
    return EpisodeTrace(
        environment.states,
        environment.steps,
        validation,
        test,
        train_samples=environment.trainer.samples,
        device=str(next(environment.model.parameters()).device),
        stable_at=environment.stable_at,
        host_seconds=host_seconds + scoring.seconds,
    )


class _Stopwatch:
    seconds = 0.0

    def __enter__(self) -> "_Stopwatch":
        self._started = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self.seconds += time.perf_counter() - self._started
