"""Captures a model's training step and validation in CUDA graphs, and replays them.

A small host's batch is about a hundred short kernels, and Python takes far longer to launch them
than the GPU takes to run them. A graph launches them all in one call. A replay runs no Python, so
only Esper's own hosts, blueprints and losses are captured: a user's may have Python-side state or
randomness, which a graph would freeze. The built-in ones draw no random numbers.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from esper.kasmina.seeds.registry import BUILT_IN
from esper.leyline.reports import Metrics
from esper.leyline.stages import SeedStage
from esper.tasks.custom import TensorTask
from esper.tasks.task import Batch, StoredTask
from esper.tolaria.precision import amp_dtype
from esper.tolaria.setup import EpisodeSetup
from esper.tolaria.trainer import HostTrainer
from esper.tolaria.validation import mean_scores, tally, validate

T = TypeVar("T")
# Graphs hold a second copy of the activations, so a batch that is large for its GPU runs eagerly.
MOST_FLOPS_PER_BYTE = 2.0  # a batch's FLOPs, over the device's memory

# By the stream that replays them, a graph that keeps that stream's memory pool alive. Graphs that
# share a stream never overlap, so they can share their temporary memory too.
_POOL_OWNERS: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}


def can_capture(setup: EpisodeSetup) -> bool:
    """Tell whether training can use CUDA graphs, which need a small built-in model on a GPU."""
    task, settings = setup.task, setup.settings
    if not isinstance(task, StoredTask) or isinstance(task, TensorTask) or task.own_host:
        return False  # loaders and custom tasks bring a user's host and loss
    if task.device.type != "cuda" or settings.compile:
        return False
    memory: int = torch.cuda.get_device_properties(task.device).total_memory
    is_small = setup.costs.reference.training * task.batch_size <= MOST_FLOPS_PER_BYTE * memory
    return is_small and amp_dtype(settings.amp, task.device) is not torch.float16


def release_graph_memory() -> None:
    """Drop the references to CUDA graph memory pools, so that `empty_cache` can free them."""
    _POOL_OWNERS.clear()


class CudaGraphs:
    """Speeds up a model's training and validation with CUDA graphs, recaptured as it changes.

    Its methods launch their work on the current stream. A copy starts with no graphs.
    """

    def __init__(self, trainer: HostTrainer) -> None:
        self._trainer, self._model = trainer, trainer.seed_trainer.model
        self._structure: list[object] = []
        self._alphas: list[float] = []
        self._is_warm = False  # whether this structure has trained on a batch eagerly
        self._training: _TrainingGraph | None = None
        self._validation: dict[tuple[str, ...], _Graph[Tensor] | None] = {}  # by ablated slots

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._trainer,)

    def train(self, batches: Sequence[Batch]) -> None:
        """Train on each batch in turn, at the learning rates that the optimizers have now."""
        groups, is_capturable = self._param_groups(), self._follow_model()
        for group in groups:  # a graph reads it as float32, and eager batches must match
            group["lr"] = float(np.float32(group["lr"]))
        if self._training:
            self._training.read_learning_rates()
        for batch in batches:
            if is_capturable and self._is_warm and not self._training:
                self._training = _TrainingGraph(self._trainer, groups, batch)
            if self._training and self._training.fits(batch):
                self._training.train(batch)
            else:
                self._trainer.train_batch(batch)  # the first also creates the optimizers' state
                self._is_warm = True

    def validate(self, batches: Iterable[Batch], ablate: Sequence[str]) -> list[Metrics]:
        """Return validation scores for the full model, then with each named module disabled.

        A graph pays only if it is replayed, so one is captured when a validation first repeats.
        A model that was trained elsewhere than in `train` is never captured.
        """
        arguments, key = (self._model, self._trainer.objective, batches, ablate), tuple(ablate)
        is_capturable = self._follow_model() and self._is_warm
        if not is_capturable or self._trainer.objective.metric or key not in self._validation:
            self._validation[key] = None
            return validate(*arguments)
        graph = self._validation[key] or _Graph(lambda: tally(*arguments)[0])
        self._validation[key] = graph
        return mean_scores(graph.replay())

    def _follow_model(self) -> bool:
        """Drop the CUDA graphs if the model has changed, and tell whether capture is possible."""
        model, seeds = self._model, self._model.seeds.values()
        structure = [
            torch.cuda.current_stream(),
            *(each.data_ptr() for each in model.host.parameters()),
            *((s, s.gate, s.style, s.alpha > 0, s.stage is SeedStage.TRAINING) for s in seeds),
        ]
        alphas = [seed.alpha for seed in seeds]
        if (structure, alphas) != (self._structure, self._alphas):
            self._is_warm &= structure == self._structure
            self._structure, self._alphas = structure, alphas
            self._training, self._validation = None, {}
        return all(group.get("fused") for group in self._param_groups()) and all(
            model.blueprints[seed.blueprint] is BUILT_IN[seed.site.topology].get(seed.blueprint)
            for seed in seeds
        )

    def _param_groups(self) -> list[dict[str, Any]]:
        owners = self._trainer.optimizers, self._trainer.seed_trainer.optimizers
        return [g for each in owners for one in each.by_part.values() for g in one.param_groups]


class _TrainingGraph:
    """Captures a batch's forward pass, backward pass and optimizer steps as one CUDA graph."""

    def __init__(self, trainer: HostTrainer, groups: list[dict[str, Any]], like: Batch) -> None:
        self._trainer, self._groups = trainer, groups
        self._inputs, self._targets = map(torch.empty_like, like)
        self._learning_rates = self._targets.new_empty(len(groups), dtype=torch.float32).unbind()
        self.read_learning_rates()
        with self._learning_rates_on_device():
            self._graph = _Graph(partial(trainer.train_uncounted, (self._inputs, self._targets)))

    def read_learning_rates(self) -> None:
        """Copy the optimizers' learning rates into the GPU tensors that the CUDA graph reads."""
        for learning_rate, group in zip(self._learning_rates, self._groups, strict=True):
            learning_rate.fill_(group["lr"])

    def fits(self, batch: Batch) -> bool:
        """Tell whether a batch has the tensor shapes that this CUDA graph was captured with."""
        return bool(batch[0].shape == self._inputs.shape and batch[1].shape == self._targets.shape)

    def train(self, batch: Batch) -> None:
        """Train on a batch by replaying the CUDA graph, and record the loss and gradient norms."""
        self._inputs.copy_(batch[0])
        self._targets.copy_(batch[1])
        self._trainer.count(batch, self._graph.replay())

    @contextmanager
    def _learning_rates_on_device(self) -> Iterator[None]:
        """Temporarily make the learning rates GPU tensors, so a CUDA graph does not fix them."""
        before = [dict(group) for group in self._groups]
        for learning_rate, group in zip(self._learning_rates, self._groups, strict=True):
            group.update(lr=learning_rate, capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(self._groups, before, strict=True):
                group.clear()
                group.update(settings)


class _Graph(Generic[T]):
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
