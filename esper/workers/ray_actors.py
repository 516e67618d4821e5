"""This module runs workers as Ray actors, on a local instance or on a cluster."""

import logging
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain, repeat
from typing import Any
from unittest import mock

import ray

from esper.config import HardwareConfig
from esper.errors import EsperError
from esper.leyline.traces import EpisodeTrace
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec
from esper.workers.base import MALLOC, ONE_THREAD, InlineWorker, Worker, WorkerLostError
from esper.workers.placement import Placement
from esper.workers.shipping import Shipment, ship


@contextmanager
def ray_workers(
    setup: EpisodeSetup, hardware: HardwareConfig, placement: Placement
) -> Iterator[tuple[Callable[[str], Worker], Placement]]:
    """Connect to Ray, and yield a worker factory and a device layout sized to the cluster."""
    connected = ray.is_initialized()
    if not connected:
        on_sigterm = signal.getsignal(signal.SIGTERM)
        _connect(hardware.address, placement.workers)
        if signal.getsignal(signal.SIGTERM) != on_sigterm:  # Ray's handler exits silently
            signal.signal(signal.SIGTERM, on_sigterm)
    try:
        workers = hardware.workers or int(ray.cluster_resources().get("CPU", 1))
        placement = replace(placement, workers=min(workers, placement.most_workers))
        timeout = hardware.hang_seconds * setup.settings.length  # Ray carries no heartbeats
        # An actor that reserves no core lands on a random node, whatever its strategy. So the
        # first reserve one each, and a replacement none, since the cluster may have shrunk.
        free = min(placement.workers, int(ray.available_resources().get("CPU", 0)))
        cores, shared = chain(repeat(1, free), repeat(0)), ray.put(ship(setup))
        yield lambda device: RayWorker(shared, timeout, next(cores), device), placement
    finally:
        if not connected:
            ray.shutdown()


@contextmanager
def local_only() -> Iterator[None]:
    """Make any Ray instance started in this `with` block use only localhost networking.

    With usage statistics off, Ray's API server still asks three clouds' metadata services which
    of them it is on, and no setting stops that. Esper has no use for that server.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        mock.patch.dict(os.environ, settings),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


def _connect(address: str | None, workers: int) -> None:
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if address is None:
        with local_only():
            ray.init("local", num_cpus=workers, include_dashboard=False, **quiet)
        return
    try:
        ray.init(address, **quiet)
    except (ConnectionError, ValueError) as error:
        raise EsperError(f"Cannot reach Ray at hardware.address={address}: {error}") from None


class _Actor:
    """Executes training runs inside Ray, loading its setup lazily so that load errors surface."""

    def __init__(self, setup: Shipment, device: str) -> None:
        self._worker = cache(lambda: InlineWorker(setup.open(), device))

    def run(self, specs: Shipment) -> list[EpisodeTrace]:
        """Unpickle the specs of training runs, execute them, and return their records."""
        return self._worker().run(specs.open())


class RayWorker:
    """Executes training runs (episodes) remotely, by sending them to a Ray actor."""

    def __init__(
        self, setup: "ray.ObjectRef[Shipment]", timeout: float, cores: int, device: str
    ) -> None:
        self._timeout = timeout
        actor: Any = ray.remote(_Actor)
        self._actor = actor.options(
            num_cpus=cores,
            scheduling_strategy="SPREAD",
            runtime_env={"env_vars": ONE_THREAD | MALLOC},
        ).remote(setup, device)

    def run(self, specs: Sequence[EpisodeSpec]) -> list[EpisodeTrace]:
        """Send training runs to the Ray actor, wait for them, and return their records."""
        try:
            traces: list[EpisodeTrace] = ray.get(
                self._actor.run.remote(ship(specs)), timeout=self._timeout
            )
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise WorkerLostError(f"Ray reports {type(error).__name__}") from None
        return traces

    def close(self) -> None:
        """Kill this worker's Ray actor process."""
        ray.kill(self._actor)
