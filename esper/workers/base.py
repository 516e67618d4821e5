"""Defines the interface of workers, which execute training runs, and the in-process worker."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Protocol

import torch

from esper.leyline.traces import EpisodeTrace
from esper.seeding import single_thread
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
# Every batch allocates and frees the same few megabytes. This has glibc keep them, in huge pages.
MALLOC = {
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"
    ":glibc.malloc.mmap_threshold=33554432:glibc.malloc.trim_threshold=134217728"
}


class WorkerLostError(Exception):
    """Signals that a worker process died or hung, so that its training runs can be retried."""


class Worker(Protocol):
    """Defines the interface of a worker, which executes training runs (episodes) on one device."""

    def run(self, specs: Sequence[EpisodeSpec]) -> list[EpisodeTrace]:
        """Execute the specified training runs, and return their records in order."""

    def close(self) -> None:
        """Shut the worker down, ending its process and freeing its memory."""


class InlineWorker:
    """Executes training runs in the calling process; every other kind of worker wraps one."""

    def __init__(self, setup: EpisodeSetup, device: str) -> None:
        self._setup = setup.to(torch.device(device))

    def run(
        self, specs: Sequence[EpisodeSpec], on_step: Callable[[], None] = lambda: None
    ) -> list[EpisodeTrace]:
        """Train the specified models on one thread in this process, and return their histories."""
        device = self._setup.task.device
        with single_thread(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            return run_episodes(self._setup, specs, on_step=on_step)

    def close(self) -> None:
        """Do nothing, since this worker has no process of its own."""
