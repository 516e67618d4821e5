"""Chooses CPU or GPU, and fused or stock PyTorch kernels, when a run's settings say `auto`."""

import gc
import math
import time
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch

from esper.config import HardwareConfig
from esper.errors import ConfigError
from esper.kasmina.kernels import instruction_set
from esper.leyline.events import RanOn
from esper.seeding import RngSeeds, single_thread
from esper.tamiyo.baselines import NeverTamiyo
from esper.tasks.fusing import choose_kernels, with_kernels
from esper.tolaria.cuda_graphs import release_graph_memory
from esper.tolaria.episode import Episode
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec
from esper.workers.placement import place

TIMED_SECONDS, TIMED_BATCHES, TIMED_HOSTS = 0.5, 20, 4  # upper limits on the timing run


@dataclass(frozen=True)
class Choice:
    """Reports the device and kernels chosen for a run, with the reasons to show the user."""

    hardware: HardwareConfig  # with `auto` resolved
    ran_on: RanOn
    reasons: tuple[str, ...] = ()

    @property
    def fused(self) -> bool:
        """Tell whether the run uses Esper's fused CPU kernels in place of PyTorch's own."""
        return self.ran_on.kernels != "torch"


def check_hardware(hardware: HardwareConfig, envs: int) -> str:
    """Return the device type that the settings select, or raise if this machine cannot run them.

    It needs no task, so it can run before any data is read.
    """
    device = torch.device(place(hardware, envs).devices[0]).type
    if hardware.kernels == "fused":
        if device != "cpu" and (hardware.backend != "auto" or hardware.devices):
            raise ConfigError(f"hardware.kernels=fused is for a CPU, and this run is on {device}.")
        if hardware.amp or hardware.compile:
            raise ConfigError(
                "hardware.kernels=fused cannot be combined with hardware.amp or hardware.compile."
            )
    return device


def choose(
    setup: EpisodeSetup, hardware: HardwareConfig, envs: int, earlier: RanOn | None = None
) -> Choice:
    """Choose the device and the kernels for a run, timing the CPU against the GPU if need be.

    A resumed run keeps its `earlier` choices where it can, so that its rounding does not change.
    """
    reasons = []
    device = check_hardware(hardware, envs)
    device_is_auto = hardware.backend == "auto" and not hardware.devices and device != "cpu"
    kernels = "torch"
    if device == "cpu" or device_is_auto:
        kernels, why = _cpu_kernels(setup, hardware, earlier)
        reasons += why

    if device_is_auto:
        on_cpu = replace(hardware, backend="cpu")
        if hardware.kernels == "fused":
            device = "cpu"
        elif earlier and earlier.device in ("cpu", device):
            device = earlier.device
        else:
            workers = place(on_cpu, envs).workers
            device, reason = _faster_device(setup, kernels != "torch", device, envs, workers)
            reasons.append(reason)
        hardware, kernels = (on_cpu, kernels) if device == "cpu" else (hardware, "torch")

    ran_on = RanOn(device, kernels)
    if earlier and earlier.device and earlier != ran_on:
        reasons.append(
            f"The run began on {earlier}, and continues on {ran_on}, so rounding differs."
        )
    return Choice(hardware, ran_on, tuple(reasons))


def _cpu_kernels(
    setup: EpisodeSetup, hardware: HardwareConfig, earlier: RanOn | None
) -> tuple[str, list[str]]:
    """Return which CPU kernels to use (fused or PyTorch's), and notes on why for the user."""
    demanded = hardware.kernels == "fused"
    began_on_torch = earlier in (RanOn("cpu", "torch"), RanOn(None, "torch"))
    unwanted = hardware.kernels == "torch" or hardware.amp or hardware.compile or began_on_torch
    if unwanted and not demanded:
        return "torch", []
    with single_thread():  # as episodes run
        fused, note = choose_kernels(setup.task, hardware.kernels, "hardware.kernels")
    return instruction_set() if fused else "torch", [note] if note else []


def _faster_device(
    setup: EpisodeSetup, fused: bool, gpu: str, envs: int, workers: int
) -> tuple[str, str]:
    """Time training on the CPU and the GPU, and return the faster device with an explanation."""
    hosts = envs + 1  # one more for the ungrown twin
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
    """Measure one model's seconds per training batch, while `hosts` copies train together.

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
        if episodes[0].graphs:  # a fork must capture its graph again; double up to a whole step
            episodes = [episode.fork() for episode in episodes]
            count = min(2 ** len(times), task.batches_per_step)
        counts.append(count)
        started = time.perf_counter()
        for episode in episodes:
            episode.train_on([batch] * count)
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - started)
        if sum(times[1:]) > TIMED_SECONDS:  # the first batch is a warm-up
            break
    return min(seconds / count for seconds, count in zip(times, counts, strict=True)) / hosts
