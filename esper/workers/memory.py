"""Estimates a run's memory use, so that a run that would not fit fails before it starts.

`python -m experiments.benchmarks.memory` holds the estimate against real peaks.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from esper.config import HardwareConfig, TrainingConfig
from esper.errors import ConfigError
from esper.leyline.slots import SLOT_ORDER
from esper.machine import free_memory, gigabytes
from esper.tasks.custom import TensorTask
from esper.tasks.footprints import TaskFootprint, task_footprint
from esper.tasks.task import StoredTask
from esper.workers.placement import Placement, place

WORKER_BYTES = 350e6  # Python and PyTorch, apart from the libraries that processes share
COMPARED = 5  # policies that an evaluation plays side by side on a host
# Values for each unit of the policy's memory: for each transition, and for each other unit.
POLICY_ACTIVATIONS, POLICY_WEIGHTS = 30, 115


@dataclass(frozen=True)
class Workload:
    """Describes how many models train at once and the policy update's size, to estimate memory."""

    envs: int  # environments, which decide the placement
    episodes: int  # twins and baselines included
    slots: tuple[str, ...] = SLOT_ORDER
    max_seeds: int | None = None
    policy_bytes: float = 0.0  # for learning from a round


@dataclass(frozen=True)
class Need:
    """Describes one item of a run's estimated memory use, and the settings that would lower it."""

    size: float  # bytes
    what: str
    remedy: str  # the keys to lower


def workload_of(config: TrainingConfig, hosts: int | None = None) -> Workload:
    """Return how many models train at once and the policy update's size, to estimate memory."""
    slots = tuple(config.slots)
    if hosts:
        return Workload(hosts, hosts * COMPARED, slots, config.max_seeds)
    arms, twins = 2 if config.dual_ab else 1, math.ceil(config.envs / config.group_size)
    transitions, size = config.envs * config.episode_length, config.memory_size
    values = size * (transitions * POLICY_ACTIVATIONS + size * POLICY_WEIGHTS)
    policy = 4 * arms * values * config.policy.kind.rewarded
    return Workload(
        arms * config.envs, arms * (config.envs + twins), slots, config.max_seeds, policy
    )


def check_memory(task: StoredTask[Any], hardware: HardwareConfig, workload: Workload) -> None:
    """Raise a `ConfigError` if the workload would not fit in memory on any allowed device."""
    placements = [place(hardware, workload.envs)]
    if hardware.backend == "auto" and not hardware.devices and not placements[0].on_cpu:
        placements.append(place(replace(hardware, backend="cpu"), workload.envs))
    if hardware.address:
        return  # the cluster's memory is not known here
    size = task_footprint(task, workload.slots, workload.max_seeds)
    refusals = [_refusal(_needs(task, size, each, workload), each) for each in placements]
    if all(refusals):
        raise ConfigError(refusals[0])


def estimate(task: StoredTask[Any], placement: Placement, workload: Workload) -> list[Need]:
    """Return an itemised estimate of the memory that training will need on each device."""
    size = task_footprint(task, workload.slots, workload.max_seeds)
    return _needs(task, size, placement, workload)


def _refusal(needs: list[Need], placement: Placement) -> str | None:
    device, total = torch.device(placement.devices[0]), sum(need.size for need in needs)
    if device.type == "cuda":
        room = torch.cuda.get_device_properties(device).total_memory
        there = f"{device} has {gigabytes(room)}"
    elif placement.on_cpu:
        room = free_memory()
        there = f"{gigabytes(room)} are free"
    else:
        return None
    if total <= room:
        return None
    needs = sorted(needs, key=lambda need: -need.size)
    lines = (f"  {gigabytes(need.size)} for {need.what}" for need in needs if need.size >= 5e7)
    head = f"This would need about {gigabytes(total)} of memory, and {there}."
    return "\n".join([f"{head} Lower {needs[0].remedy}.", *lines])


def _needs(
    task: StoredTask[Any], size: TaskFootprint, placement: Placement, workload: Workload
) -> list[Need]:
    hosts, workers = math.ceil(workload.episodes / len(placement.devices)), placement.workers
    if placement.on_cpu:
        hosts = min(hosts, workers * placement.cpu_job_size)
    busy, processes = min(hosts, workers), workers if placement.on_cpu and workers > 1 else 0
    # A weight, its optimizer's state, and a copy of both to roll back to. In each worker, one
    # host at a time also has its gradients, or else a second such copy.
    copies = (3 if task.config.optimizer == "adamw" else 2) * (2 * hosts + busy)
    weights = copies * size.weights + 2 * hosts * size.fixed
    data = size.data if processes or not placement.on_cpu else 0

    shape, example = _keys_of_size(task)
    smaller = shape + ", or else envs" * (hosts > 1)
    return [
        Need(weights, f"{hosts} host{'s at once, twins included' * (hosts > 1)}", smaller),
        Need(copies * size.seed_weights, "the largest seeds", smaller),
        Need(busy * size.training, "training on a batch", f"task.batch_size{example}, or {shape}"),
        Need(busy * size.validation, "validating each step", f"task.step_val_size{example}"),
        Need(data, "the workers' copy of the data", f"the number of examples{example}"),
        Need(processes * WORKER_BYTES, f"{workers} worker processes", "hardware.workers"),
        Need(workload.policy_bytes, "the policy's update", "memory_size, envs or episode_length"),
    ]


def _keys_of_size(task: StoredTask[Any]) -> tuple[str, str]:
    """Return the config keys that set the model's size and an example's size, for error advice."""
    host, known = task.config.host, task.host_arguments()
    shape = "task.host.channels" if host.channels else "task.host.width or task.host.depth"
    if task.own_host or isinstance(task, TensorTask):
        shape = "the size of your host"
    return shape, "".join(f" or task.{key}" for key in ("context", "image_size") if key in known)
