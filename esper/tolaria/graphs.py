"""Captures a model's training step in a graph, and replays it without running its Python.

A small host's batch is about a hundred short kernels, and Python and autograd take longer to launch
them than a GPU, or even a CPU, takes to run them. Only Esper's own hosts, blueprints and losses are
captured: a user's may have Python-side state or randomness, which a graph would freeze. The
built-in ones draw no random numbers. The graph is a `CudaGraph` on a GPU, and a `Recording` of the
fused kernels on a CPU.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from esper.kasmina.seeds.registry import BUILT_IN
from esper.leyline.reports import Metrics
from esper.leyline.stages import SeedStage
from esper.tasks.custom import TensorTask
from esper.tasks.fusing import Recording
from esper.tasks.task import Batch, StoredTask
from esper.tolaria.cuda_graphs import CudaGraph
from esper.tolaria.precision import amp_dtype
from esper.tolaria.setup import EpisodeSetup
from esper.tolaria.trainer import HostTrainer
from esper.tolaria.validation import mean_scores, tally, validate

# Graphs hold a second copy of the activations, so a batch that is large for its GPU runs eagerly.
MOST_FLOPS_PER_BYTE = 2.0  # a batch's FLOPs, over the device's memory
MOST_CPU_FLOPS = 2e9  # in a batch. Beyond this, Python takes a negligible share of the time.


def can_capture(setup: EpisodeSetup) -> bool:
    """Tell whether training can be replayed: a small built-in model, on a GPU or fused kernels."""
    task, settings = setup.task, setup.settings
    if not isinstance(task, StoredTask) or isinstance(task, TensorTask) or task.own_host:
        return False  # loaders and custom tasks bring a user's host and loss
    if settings.compile or not (task.fused or task.device.type == "cuda"):
        return False
    flops = setup.costs.reference.training * task.batch_size
    if task.device.type != "cuda":
        return flops <= MOST_CPU_FLOPS
    memory: int = torch.cuda.get_device_properties(task.device).total_memory
    is_small = flops <= MOST_FLOPS_PER_BYTE * memory
    return is_small and amp_dtype(settings.amp, task.device) is not torch.float16


class Graphs:
    """Speeds up a model's training with graphs, which are captured again when it changes.

    On a GPU it captures validation too, and launches its work on the current stream. A copy starts
    with no graphs.
    """

    def __init__(self, trainer: HostTrainer) -> None:
        self._trainer, self._model = trainer, trainer.seed_trainer.model
        self._is_on_gpu = next(self._model.host.parameters()).is_cuda
        self._structure: list[object] = []
        self._alphas: list[float] = []
        self._is_warm = False  # whether this structure has trained on a batch eagerly
        self._training: _TrainingGraph | None = None
        self._validation: dict[tuple[str, ...], CudaGraph[Tensor] | None] = {}  # by ablated slots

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
        trainer, key = self._trainer, tuple(ablate)
        arguments = self._model, trainer.objective, trainer.kernels, batches, ablate
        is_capturable = self._is_on_gpu and self._follow_model() and self._is_warm
        if not is_capturable or trainer.objective.metric or key not in self._validation:
            self._validation[key] = None
            return validate(*arguments)
        graph = self._validation[key] or CudaGraph(lambda: tally(*arguments)[0])
        self._validation[key] = graph
        return mean_scores(graph.replay())

    def _follow_model(self) -> bool:
        """Drop the graphs if the model has changed, and tell whether capture is possible."""
        model, seeds = self._model, self._model.seeds.values()
        structure: list[object] = [
            torch.cuda.current_stream() if self._is_on_gpu else torch.get_num_threads(),
            model.lifecycle.rung,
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
    """Captures a batch's forward pass, backward pass and optimizer steps as one graph."""

    def __init__(self, trainer: HostTrainer, groups: list[dict[str, Any]], like: Batch) -> None:
        self._trainer, self._groups = trainer, groups
        self._inputs, self._targets = map(torch.clone, like)
        self._learning_rates = self._targets.new_empty(len(groups), dtype=torch.float32).unbind()
        self.read_learning_rates()
        with self._learning_rates_on_device():
            train = partial(trainer.train_uncounted, (self._inputs, self._targets))
            self._graph = CudaGraph(train) if self._inputs.is_cuda else Recording(train)

    def read_learning_rates(self) -> None:
        """Copy the optimizers' learning rates into the tensors that the graph reads."""
        for learning_rate, group in zip(self._learning_rates, self._groups, strict=True):
            learning_rate.fill_(group["lr"])

    def fits(self, batch: Batch) -> bool:
        """Tell whether a batch has the tensor shapes that this graph was captured with."""
        return bool(batch[0].shape == self._inputs.shape and batch[1].shape == self._targets.shape)

    def train(self, batch: Batch) -> None:
        """Train on a batch by replaying the graph, and record the loss and gradient norms."""
        self._inputs.copy_(batch[0])
        self._targets.copy_(batch[1])
        self._trainer.count(batch, self._graph.replay())

    @contextmanager
    def _learning_rates_on_device(self) -> Iterator[None]:
        """Temporarily make the learning rates tensors, so that a graph does not fix them."""
        before = [dict(group) for group in self._groups]
        for learning_rate, group in zip(self._learning_rates, self._groups, strict=True):
            group.update(lr=learning_rate, capturable=True)
        try:
            yield
        finally:
            for group, settings in zip(self._groups, before, strict=True):
                group.clear()
                group.update(settings)
