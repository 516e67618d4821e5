"""Records a function's GPU kernels as a CUDA graph, and manages the memory that graphs share."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

# By the stream that replays them, a graph that keeps that stream's memory pool alive. Graphs that
# share a stream never overlap, so they can share their temporary memory too.
_POOL_OWNERS: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}


def release_graph_memory() -> None:
    """Drop the references to CUDA graph memory pools, so that `empty_cache` can free them."""
    _POOL_OWNERS.clear()


class CudaGraph(Generic[T]):
    """Records a function's GPU kernels as a CUDA graph, to replay on the current stream."""

    def __init__(self, function: Callable[[], T]) -> None:
        stream, self._graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        pool = _POOL_OWNERS[stream].pool() if stream in _POOL_OWNERS else None
        # `torch.cuda.graph` would wait for the device and empty the allocator's cache every time.
        with torch.cuda.stream(_capture_stream(stream.device)), _self_contained():
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._output = function()
            finally:
                self._graph.capture_end()
        _POOL_OWNERS.setdefault(stream, self._graph)

    def replay(self) -> T:
        """Replay the CUDA graph and return its output, which any later replay may overwrite."""
        self._graph.replay()
        return self._output


@contextmanager
def _self_contained() -> Iterator[None]:
    """Give a CUDA graph capture its own cuBLAS workspace, and pause garbage collection.

    PyTorch keeps one cuBLAS workspace for each stream, which graphs that run at once must not
    share, so it is allocated afresh in the graph's pool. The garbage collector is paused, because
    destroying an old graph during a capture would invalidate it.
    """
    was_collecting = gc.isenabled()
    gc.disable()
    torch._C._cuda_clearCublasWorkspaces()
    try:
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()
        if was_collecting:
            gc.enable()


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
