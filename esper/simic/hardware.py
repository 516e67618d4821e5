"""Which devices and how many workers a run gets, and which environment goes where."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import torch

from esper.config import HardwareConfig
from esper.errors import ConfigError


@dataclass(frozen=True)
class Placement:
    devices: tuple[str, ...]
    workers: int  # on each device
    envs: int
    own_process: bool = False  # even for a single worker, since this process has other work
    cpu_job_size: int = 8  # hosts that a worker trains side by side; more would crowd its cache

    @property
    def on_cpu(self) -> bool:
        return all(torch.device(device).type == "cpu" for device in self.devices)

    @property
    def most_workers(self) -> int:
        """More than one for each of a device's environments, and one for twins, would idle."""
        return math.ceil(self.envs / len(self.devices)) + 1

    def device_of(self, env: int) -> str:
        """Neighbours share a device, so that a group is split as little as can be."""
        return self.devices[env * len(self.devices) // self.envs]

    def describe(self) -> str:
        each = f"{self.workers} worker{'s' if self.workers > 1 else ''}"
        lines = []
        for device in self.devices:
            first, *rest = (env for env in range(self.envs) if self.device_of(env) == device)
            envs = f"environments {first}-{rest[-1]}" if rest else f"environment {first}"
            lines.append(f"{device}: {envs}, {each}")
        return "\n".join(lines)


def place(hardware: HardwareConfig, envs: int) -> Placement:
    """Check the hardware settings against this machine, before any work."""
    devices = _checked(hardware.devices or default_devices(hardware.backend), hardware.backend)
    if len(devices) > envs:
        raise ConfigError(
            f"hardware.devices has {len(devices)} devices for envs={envs}, so one would get no "
            "environment. Raise envs, or name fewer devices."
        )
    if hardware.address and hardware.backend != "ray":
        raise ConfigError("hardware.address names a Ray cluster, so it needs hardware=ray.")
    if hardware.backend == "ray" and find_spec("ray") is None:
        raise ConfigError('hardware=ray needs Ray. In Esper\'s clone, run: pip install ".[ray]"')
    one_each = Placement(devices, 1, envs)
    total = hardware.workers or (usable_cores() if one_each.on_cpu else len(devices))
    return replace(one_each, workers=max(1, min(total // len(devices), one_each.most_workers)))


def usable_cores(
    cgroups: Path = Path("/sys/fs/cgroup"), own: Path = Path("/proc/self/cgroup")
) -> int:
    """The cores that this process may run on, within any container's quota."""
    affinity = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, int(min([affinity or 1, *_cpu_quotas(cgroups, own)])))


def _cpu_quotas(cgroups: Path, own: Path) -> list[float]:
    """The quota, in cores, of this process's control group and of each above it."""
    paths = {Path(line.rpartition(":")[2].lstrip("/")) for line in _read(own).splitlines()}
    quotas = []
    for group in {Path(), *paths, *(parent for path in paths for parent in path.parents)}:
        old = cgroups / "cpu" / group
        version_1 = f"{_read(old / 'cpu.cfs_quota_us')} {_read(old / 'cpu.cfs_period_us')}"
        for text in (_read(cgroups / group / "cpu.max"), version_1):
            if limit := re.fullmatch(r"(\d+)\s+(\d+)\s*", text):  # "max" or -1 is no limit
                quotas.append(int(limit[1]) / int(limit[2]))
    return quotas


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def default_devices(backend: str) -> list[str]:
    if backend in ("cpu", "ray") or (backend == "auto" and not torch.cuda.is_available()):
        return ["cpu"]
    if not torch.cuda.is_available():
        raise ConfigError(f"hardware={backend} needs a CUDA GPU and finds none. Use hardware=cpu.")
    return [f"cuda:{n}" for n in range(torch.cuda.device_count() if backend == "multi_gpu" else 1)]


def _checked(names: Sequence[str], backend: str) -> tuple[str, ...]:
    kinds = {"auto": "cpu|cuda", "cpu": "cpu", "ray": "cpu"}.get(backend, "cuda")
    devices = []
    for name in names:
        match = re.fullmatch(rf"({kinds})(?::(0|[1-9]\d?))?", name)
        if not match:
            example = "cuda:0" if "cuda" in kinds else "cpu"
            raise ConfigError(
                f"hardware.devices: {name!r} is no device for hardware={backend}. "
                f"Write a name such as {example}."
            )
        index, gpus = int(match[2] or 0), torch.cuda.device_count()
        if match[1] == "cuda" and index >= gpus:
            raise ConfigError(
                f"hardware.devices names {name}, but this machine has {gpus} CUDA GPUs. "
                "Name only those, or use hardware=cpu."
            )
        devices.append(f"cuda:{index}" if match[1] == "cuda" else name)
    if len(set(devices)) < len(devices):
        raise ConfigError(f"hardware.devices must name each device once; got {list(names)}.")
    if len({device.partition(":")[0] for device in devices}) > 1:
        raise ConfigError("hardware.devices must be all CPU or all CUDA, so that hosts compare.")
    return tuple(devices)
