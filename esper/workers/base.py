"""The small interface that every kind of worker has."""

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
    """The worker is gone, through no fault in the episodes' own code."""


class Worker(Protocol):
    def run(self, specs: Sequence[EpisodeSpec]) -> list[EpisodeTrace]: ...

    def close(self) -> None: ...


class InlineWorker:
    """Runs episodes in the calling process. Every other kind of worker holds one of these."""

    def __init__(self, setup: EpisodeSetup, device: str) -> None:
        self._setup = setup.to(torch.device(device))

    def run(
        self, specs: Sequence[EpisodeSpec], on_step: Callable[[], None] = lambda: None
    ) -> list[EpisodeTrace]:
        device = self._setup.task.device
        with single_thread(), torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            return run_episodes(self._setup, specs, on_step=on_step)

    def close(self) -> None:
        pass
