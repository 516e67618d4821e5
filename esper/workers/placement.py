"""This module chooses a run's devices and workers, and assigns environments to them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec

import torch
from joblib import cpu_count

from esper.config import HardwareConfig
from esper.errors import ConfigError


@dataclass(frozen=True)
class Placement:
    """Assigns RL environments to devices, and says how many workers each device has."""

    devices: tuple[str, ...]
    workers: int  # on each device
    envs: int
    own_process: bool = False  # even for a single worker, since this process has other work
    cpu_job_size: int = 8  # hosts that a worker trains side by side; more would crowd its cache

    @property
    def on_cpu(self) -> bool:
        """Tell whether every device that the run uses is a CPU."""
        return all(torch.device(device).type == "cpu" for device in self.devices)

    @property
    def most_workers(self) -> int:
        """Return how many workers a device can keep busy: one per environment, plus one."""
        return math.ceil(self.envs / len(self.devices)) + 1

    def device_of(self, env: int) -> str:
        """Return the device that runs RL environment number `env`; neighbours share a device."""
        return self.devices[env % self.envs * len(self.devices) // self.envs]

    def describe(self) -> str:
        """Return text that lists each device's environments and worker count, for the console."""
        each = f"{self.workers} worker{'s' if self.workers > 1 else ''}"
        lines = []
        for device in self.devices:
            first, *rest = (env for env in range(self.envs) if self.device_of(env) == device)
            envs = f"environments {first}-{rest[-1]}" if rest else f"environment {first}"
            lines.append(f"{device}: {envs}, {each}")
        return "\n".join(lines)


def place(hardware: HardwareConfig, envs: int) -> Placement:
    """Check the hardware settings, and return the devices to use and the workers on each."""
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
    total = hardware.workers or (cpu_count() if one_each.on_cpu else len(devices))
    return replace(one_each, workers=max(1, min(total // len(devices), one_each.most_workers)))


def default_devices(backend: str) -> list[str]:
    """Return the devices that a backend uses when the settings name none."""
    if backend in ("cpu", "ray") or (backend == "auto" and not torch.cuda.is_available()):
        return ["cpu"]
    if not torch.cuda.is_available():
        raise ConfigError(f"hardware={backend} needs a CUDA GPU and finds none. Use hardware=cpu.")
    return [f"cuda:{n}" for n in range(torch.cuda.device_count() if backend == "multi_gpu" else 1)]


def _checked(names: Sequence[str], backend: str) -> tuple[str, ...]:
    devices = tuple(_device(name, backend) for name in names)
    if len(set(devices)) < len(devices):
        raise ConfigError(f"hardware.devices must name each device once; got {list(names)}.")
    if len({device.partition(":")[0] for device in devices}) > 1:
        raise ConfigError("hardware.devices must all be of one kind, so that hosts compare.")
    return devices


def _device(name: str, backend: str) -> str:
    """Check that a device exists and suits the backend, and return its full name."""
    needed = {"auto": None, "cpu": "cpu", "ray": "cpu"}.get(backend, "cuda")
    try:
        device = torch.device(name)
        module = torch.get_device_module(device)
    except RuntimeError:
        raise ConfigError(
            f"hardware.devices: {name!r} is no device. Write one of PyTorch's names, "
            "such as cpu, cuda:0 or mps."
        ) from None
    if needed not in (None, device.type):
        raise ConfigError(
            f"hardware.devices: {name!r} is no device for hardware={backend}. Use hardware=auto."
        )
    if device.type == "cpu":
        return name
    index, count = device.index or 0, module.device_count() if module.is_available() else 0
    if not 0 <= index < count or name not in (device.type, f"{device.type}:{index}"):
        raise ConfigError(
            f"hardware.devices names {name}, but this machine has {count} {device.type} devices. "
            "Name only those, or use hardware=cpu."
        )
    return f"{device.type}:{index}"
