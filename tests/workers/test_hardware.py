import os

import pytest
import torch

from esper import ConfigError
from esper.config import HardwareConfig
from esper.workers import placement
from esper.workers.placement import place


@pytest.fixture
def gpus(monkeypatch):
    def pretend(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)

    return pretend


@pytest.mark.parametrize(
    ("backend", "count", "devices"),
    [
        ("auto", 0, ("cpu",)),
        ("auto", 2, ("cuda:0",)),
        ("cpu", 2, ("cpu",)),
        ("cuda", 2, ("cuda:0",)),
        ("multi_gpu", 2, ("cuda:0", "cuda:1")),
    ],
)
def test_each_backend_picks_its_devices(gpus, backend, count, devices):
    gpus(count)
    assert place(HardwareConfig(backend), envs=4).devices == devices


def test_environments_are_spread_over_the_devices(gpus):
    gpus(3)
    assert place(HardwareConfig(devices=["cuda:2", "cuda"]), envs=3).describe().splitlines() == [
        "cuda:2: environments 0-1, 1 worker",
        "cuda:0: environment 2, 1 worker",
    ]


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (0, {"backend": "cuda"}, "finds none. Use hardware=cpu"),
        (1, {"devices": ["cuda:0", "cuda:1"]}, "names cuda:1, but this machine has 1"),
        (3, {"backend": "multi_gpu"}, "one would get no environment"),
        (1, {"devices": ["cuda", "cuda:0"]}, "each device once"),
        (1, {"devices": ["gpu0"]}, "'gpu0' is no device"),
        (1, {"backend": "cpu", "devices": ["cuda:0"]}, "no device for hardware=cpu"),
        (1, {"devices": ["cpu", "cuda:0"]}, "all be of one kind"),
        (0, {"devices": ["xpu"]}, "this machine has 0 xpu devices"),
        (1, {"devices": ["cuda:256"]}, "cuda:256"),
        (0, {"address": "auto"}, "needs hardware=ray"),
    ],
)
def test_bad_hardware_is_refused(gpus, count, settings, message):
    gpus(count)
    with pytest.raises(ConfigError, match=message):
        place(HardwareConfig(**settings), envs=2)


def test_any_device_that_pytorch_offers_is_accepted(monkeypatch):
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    assert place(HardwareConfig(devices=["mps"]), envs=2).devices == ("mps:0",)


def test_without_ray_the_install_command_is_given(monkeypatch):
    monkeypatch.setattr(placement, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[ray\]"'):
        place(HardwareConfig("ray"), envs=2)


def test_the_workers_are_as_many_as_the_cores_that_this_process_may_use(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    assert place(HardwareConfig("cpu"), envs=4).devices == ("cpu",)
