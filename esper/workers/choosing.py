"""Settles `hardware=auto` and `hardware.kernels=auto`, and says why."""

import gc
import math
import time
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch

from esper.config import HardwareConfig
from esper.errors import ConfigError
from esper.kasmina.kernels import instruction_set, why_unavailable
from esper.leyline.events import RanOn
from esper.seeding import RngSeeds, single_thread
from esper.tamiyo.baselines import NeverTamiyo
from esper.tasks.fusing import can_fuse, with_kernels
from esper.tolaria.cuda_graphs import release_graph_memory
from esper.tolaria.episode import Episode
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec
from esper.workers.placement import place

TIMED_SECONDS, TIMED_BATCHES, TIMED_HOSTS = 0.5, 20, 4  # at most


@dataclass(frozen=True)
class Choice:
    hardware: HardwareConfig  # with `auto` settled
    ran_on: RanOn
    reasons: tuple[str, ...] = ()

    @property
    def fused(self) -> bool:
        return self.ran_on.kernels != "torch"


def check_hardware(hardware: HardwareConfig, envs: int) -> str:
    """Refuse hardware settings that this machine cannot honour, and return the kind of device.

    It needs no task, so it can run before any data is read.
    """
    device = torch.device(place(hardware, envs).devices[0]).type
    if hardware.kernels == "fused":
        if device != "cpu" and (hardware.backend != "auto" or hardware.devices):
            raise ConfigError(f"hardware.kernels=fused is for a CPU, and this run is on {device}.")
        if hardware.amp or hardware.compile:
            raise ConfigError(
                "hardware.kernels=fused goes with neither hardware.amp nor hardware.compile."
            )
    return device


def choose(
    setup: EpisodeSetup, hardware: HardwareConfig, envs: int, earlier: RanOn | None = None
) -> Choice:
    """A run that is resumed keeps its `earlier` choices where it can, and so its rounding."""
    reasons = []
    device = check_hardware(hardware, envs)
    is_open = hardware.backend == "auto" and not hardware.devices and device != "cpu"
    kernels = "torch"
    if device == "cpu" or is_open:
        kernels, why = _cpu_kernels(setup, hardware, earlier)
        reasons += why

    if is_open:
        on_cpu = replace(hardware, backend="cpu")
        if hardware.kernels == "fused":
            device = "cpu"
        elif earlier and earlier.device in ("cpu", device):
            device = earlier.device
        else:
            workers = place(on_cpu, envs).workers
            device, reason = _faster(setup, kernels != "torch", device, envs, workers)
            reasons.append(reason)
        hardware, kernels = (on_cpu, kernels) if device == "cpu" else (hardware, "torch")

    ran_on = RanOn(device, kernels)
    if earlier and earlier.device and earlier != ran_on:
        reasons.append(f"The run began on {earlier}, and goes on with other rounding, on {ran_on}.")
    return Choice(hardware, ran_on, tuple(reasons))


def _cpu_kernels(
    setup: EpisodeSetup, hardware: HardwareConfig, earlier: RanOn | None
) -> tuple[str, list[str]]:
    demanded = hardware.kernels == "fused"
    began_on_torch = earlier in (RanOn("cpu", "torch"), RanOn(None, "torch"))
    unwanted = hardware.kernels == "torch" or hardware.amp or hardware.compile or began_on_torch
    if unwanted and not demanded:
        return "torch", []
    if not can_fuse(setup.task):
        unserved = "The fused kernels do not serve this host, so it runs on PyTorch."
        return "torch", [unserved] if demanded else []
    if not (reason := why_unavailable()):
        return instruction_set(), []
    if demanded:
        raise ConfigError(
            f"hardware.kernels=fused cannot be had: {reason}. Use hardware.kernels=torch."
        )
    return "torch", [f"Running on PyTorch, without the faster fused kernels: {reason}."]


def _faster(setup: EpisodeSetup, fused: bool, gpu: str, envs: int, workers: int) -> tuple[str, str]:
    """By the time for one batch of every host in a round, which the CPU's workers share."""
    hosts = envs + 1  # and a twin
    for_cpu = replace(setup, task=with_kernels(setup.task, fused))
    on_cpu = seconds_per_batch(for_cpu, "cpu", 1) * math.ceil(hosts / workers)
    try:
        on_gpu = seconds_per_batch(setup, gpu, min(hosts, TIMED_HOSTS)) * hosts
    except RuntimeError as error:  # it may be full, or too old for this PyTorch
        return "cpu", f"hardware=auto chose cpu, since {gpu} failed: {str(error).splitlines()[0]}"
    finally:
        release_graph_memory()
        gc.collect()
        torch.cuda.empty_cache()  # episodes run in another process
    device = "cpu" if on_cpu <= on_gpu else gpu
    return device, (
        f"hardware=auto chose {device}: a batch of {hosts} hosts takes {1000 * on_cpu:.1f} ms on "
        f"{workers} CPU workers, and {1000 * on_gpu:.1f} ms on {gpu}."
    )


@single_thread()
def seconds_per_batch(setup: EpisodeSetup, device: str, hosts: int) -> float:
    """Time a batch of each of that many ungrown hosts, which train side by side as in a run.

    Hosts that replay CUDA graphs pay for one capture in each step, as they do while seeds grow.
    """
    spec = EpisodeSpec(RngSeeds(0, 0), NeverTamiyo)
    setup = setup.for_group(spec)
    task = replace(setup.task, config=replace(setup.task.config, step_val_size=1))
    setup = replace(setup, task=task, settings=replace(setup.settings, compile=False))
    setup = setup.to(torch.device(device))
    episodes = [Episode(setup, spec) for _ in range(hosts)]
    for number, episode in enumerate(episodes):
        episode.isolated.stream_number = number
        episode.trainer.begin_step(1.0)

    times: list[float] = []
    counts: list[int] = []
    for batch in islice(cycle(next(episodes[0].batches)), TIMED_BATCHES):
        count = 1
        if episodes[0].graphs:  # a fork has none yet; the count doubles up to a whole step
            episodes = [episode.fork() for episode in episodes]
            count = min(2 ** len(times), task.batches_per_step)
        counts.append(count)
        started = time.perf_counter()
        for episode in episodes:
            episode.train_on([batch] * count)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
        if sum(times[1:]) > TIMED_SECONDS:  # the first loads the kernels
            break
    return min(seconds / count for seconds, count in zip(times, counts, strict=True)) / hosts
