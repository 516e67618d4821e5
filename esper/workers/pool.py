"""Hands batches of training runs (episodes) to free workers, and retries if a worker is lost."""

import math
import queue
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, pairwise
from typing import Protocol

from esper.config import HardwareConfig
from esper.errors import EsperError
from esper.leyline.traces import EpisodeTrace
from esper.tamiyo.policy import PolicyFactory
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec
from esper.workers.base import InlineWorker, Worker, WorkerLostError
from esper.workers.placement import Placement
from esper.workers.process import process_workers

TRIES = 3

Pending = Callable[[], list[EpisodeTrace]]  # waits for a job's traces
_Job = tuple[Sequence[EpisodeSpec], Future[list[EpisodeTrace]]]
Placed = tuple[EpisodeSpec, str]  # an episode and its device


class Pool(Protocol):
    """Defines the interface for submitting model training jobs to workers and awaiting results."""

    placement: Placement

    def submit(self, specs: Sequence[EpisodeSpec], device: str) -> Pending:
        """Queue training runs on a device, and return a function that waits for their records."""


@contextmanager
def open_pool(
    setup: EpisodeSetup, hardware: HardwareConfig, placement: Placement, warn: Callable[[str], None]
) -> Iterator[Pool]:
    """Yield a pool of in-process, subprocess or Ray workers, and stop it after the block."""
    # A GPU's worker gets a subprocess even if it is alone, so that a hang can be caught.
    needs_process = placement.own_process or not placement.on_cpu
    with ExitStack() as stack:
        if hardware.backend == "ray":
            from esper.workers.ray_actors import ray_workers

            new_worker, placement = stack.enter_context(ray_workers(setup, hardware, placement))
        elif len(placement.devices) * placement.workers > 1 or needs_process:
            new_worker = stack.enter_context(process_workers(setup, hardware.hang_seconds))
        else:
            yield InlinePool(setup, placement)
            return
        yield stack.enter_context(closing(WorkerPool(new_worker, placement, warn)))


class InlinePool:
    """Runs model training jobs one at a time in the calling process, with no parallelism."""

    def __init__(self, setup: EpisodeSetup, placement: Placement) -> None:
        self.placement = placement
        self._worker = InlineWorker(setup, placement.devices[0])

    def submit(self, specs: Sequence[EpisodeSpec], device: str) -> Pending:
        """Return a function that, when called, trains the models and gives their records."""
        return partial(self._worker.run, specs)


class WorkerPool:
    """Runs model training jobs in parallel on workers, replacing any worker that dies or hangs."""

    def __init__(
        self, new_worker: Callable[[str], Worker], placement: Placement, warn: Callable[[str], None]
    ) -> None:
        self.placement, self._new_worker, self._warn = placement, new_worker, warn
        self._queues = {device: queue.SimpleQueue[_Job | None]() for device in placement.devices}
        self._devices = placement.devices * placement.workers
        self._workers = [new_worker(device) for device in self._devices]
        self._lock = threading.Lock()
        self._closed = False
        for index in range(len(self._workers)):
            threading.Thread(target=self._feed, args=(index,), daemon=True).start()

    def submit(self, specs: Sequence[EpisodeSpec], device: str) -> Pending:
        """Queue training runs on a device, and return a function that waits for their records."""
        future: Future[list[EpisodeTrace]] = Future()
        self._queues[device].put((specs, future))
        return future.result

    def close(self) -> None:
        """Stop all workers, and drop the jobs that are still queued."""
        with self._lock:
            self._closed = True
        for worker, device in zip(self._workers, self._devices, strict=True):
            self._queues[device].put(None)
            worker.close()

    def _feed(self, index: int) -> None:
        while (job := self._queues[self._devices[index]].get()) and not self._closed:
            specs, future = job
            try:
                future.set_result(self._run(index, specs))
            except Exception as error:
                future.set_exception(error)

    def _run(
        self, index: int, specs: Sequence[EpisodeSpec], tries: int = TRIES
    ) -> list[EpisodeTrace]:
        try:
            return self._workers[index].run(specs)
        except WorkerLostError as cause:
            with self._lock:
                if self._closed or tries == 1:
                    raise EsperError(
                        f"A worker was lost {TRIES} times on the same episodes: {cause}. "
                        "If memory ran out, lower hardware.workers."
                    ) from None
                self._warn(f"A worker was lost ({cause}). Its episodes will run again.")
                self._workers[index].close()
                self._workers[index] = self._new_worker(self._devices[index])
        return self._run(index, specs, tries - 1)


def submit_episodes(pool: Pool, episodes: Sequence[Placed], alike: Collection[int] = ()) -> Pending:
    """Submit training runs in evenly sized jobs, and return a function that awaits the results.

    `alike` holds the indices of runs that are expected to take the same actions. Those of one group
    go in one job, where they train one model, and so count as one.
    """
    jobs: list[tuple[list[int], Pending]] = []
    for device, run in groupby(range(len(episodes)), key=lambda number: episodes[number][1]):
        models: dict[tuple[int, int | None], list[int]] = {}
        for number in run:
            key = episodes[number][0].rng_seeds.group, None if number in alike else number
            models.setdefault(key, []).append(number)
        for share in _in_jobs([*models.values()], pool.placement):
            jobs.append((share, pool.submit([episodes[number][0] for number in share], device)))

    def wait() -> list[EpisodeTrace]:
        traces = {n: trace for share, job in jobs for n, trace in zip(share, job(), strict=True)}
        return [traces[number] for number in range(len(episodes))]

    return wait


def _in_jobs(models: Sequence[list[int]], placement: Placement) -> list[list[int]]:
    """Divide one device's models evenly into jobs, and return the runs of each job."""
    count = placement.workers
    if placement.on_cpu:
        count *= math.ceil(len(models) / (count * placement.cpu_job_size))
    count = min(count, len(models))
    cuts = [len(models) * job // count for job in range(count + 1)]
    return [[*chain(*models[start:stop])] for start, stop in pairwise(cuts)]


def play_on_hosts(
    pool: Pool, hosts: Sequence[EpisodeSpec], policies: Sequence[PolicyFactory]
) -> Iterator[list[EpisodeTrace]]:
    """Train every model under every growth policy, and yield the runs' records model by model."""
    jobs = [
        pool.submit([replace(host, policy=p) for p in policies], pool.placement.device_of(number))
        for number, host in enumerate(hosts)
    ]
    return (job() for job in jobs)
