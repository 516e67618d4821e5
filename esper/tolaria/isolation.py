"""Isolates a training run's random state and CUDA stream, so that its results are repeatable."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from esper.kasmina.calls import tensors_in

STREAMS = 8  # PyTorch has 32 for each GPU, and each one holds on to memory of its own


class Isolation:
    """Gives a training run its own global random state and, optionally, its own CUDA stream."""

    def __init__(self, device: torch.device, rng_seed: int, deterministic: bool) -> None:
        self.stream_number: int | None = None
        self._device, self._deterministic = device, deterministic
        self._has_generator = device.type not in ("cpu", "meta")
        devices = ["cpu", str(device)] if self._has_generator else ["cpu"]
        self._random = [torch.Generator(each).manual_seed(rng_seed).get_state() for each in devices]

    @contextmanager
    def __call__(self, shared: Any = ()) -> Iterator[None]:
        """Run a `with` block using this training run's own RNG state and CUDA stream."""
        callers = self._swap_random(self._random)
        try:
            if self._device.type != "cpu":
                with self._on_accelerator(shared):
                    yield
            else:
                yield
        finally:
            self._random = self._swap_random(callers)

    @property
    def random_states(self) -> list[Tensor]:
        """Return the states of the CPU's random generator and of the accelerator's, if any."""
        return self._random

    def wait(self) -> None:
        """Wait until the device is idle, so that its tensors can be read on another stream."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def _swap_random(self, states: list[Tensor]) -> list[Tensor]:
        before = [torch.get_rng_state()]
        torch.set_rng_state(states[0])
        if self._has_generator:
            module = torch.get_device_module(self._device)
            before.append(module.get_rng_state(self._device))
            module.set_rng_state(states[1], self._device)
        return before

    def _on_accelerator(self, shared: Any) -> ExitStack:
        stack = ExitStack()
        if self._deterministic:
            stack.enter_context(deterministic_kernels())
        if self._device.type == "cuda" and self.stream_number is not None:
            stream = _stream(self._device, self.stream_number % STREAMS)
            stream.wait_stream(torch.cuda.current_stream(self._device))
            for tensor in tensors_in(shared):
                tensor.record_stream(stream)
            stack.enter_context(torch.cuda.stream(stream))
        return stack


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Use only GPU kernels that give the same result each time, and warn where there is none.

    Otherwise a model and its twin differ by rounding, which grows to half a point of accuracy.
    """
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    mode, benchmark = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
    torch.set_deterministic_debug_mode(mode or "warn")
    torch.backends.cudnn.benchmark = False
    # Filling each new tensor with NaN only exposes bugs, and launches a kernel every time.
    filling: Any = torch.utils.deterministic
    fills, filling.fill_uninitialized_memory = filling.fill_uninitialized_memory, False
    try:
        with sdpa_kernel(SDPBackend.MATH):  # the fused attention kernels would only warn
            yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        torch.backends.cudnn.benchmark = benchmark
        filling.fill_uninitialized_memory = fills


@cache
def _stream(device: torch.device, _number: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
