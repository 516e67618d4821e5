"""This module defines a task: its data, the model that learns it, and how that model is scored."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Generic, Literal, Protocol, Self, TypeVar

import torch
from torch import Tensor, nn

from esper.config import TaskConfig
from esper.kasmina.analysis.record import ModelAnalysis, analyse, analyse_at
from esper.kasmina.calls import Inputs
from esper.kasmina.hosts import SegmentedHost
from esper.kasmina.saving.grown import bare_host
from esper.leyline.slots import Sites, topologies_of, topology_of
from esper.seeding import seeded
from esper.tasks.batches import OneByOne, SharedBatchIterator
from esper.tasks.objective import Objective
from esper.tasks.optimizers import NewOptimizer, new_optimizer

Batch = tuple[Inputs, Tensor]  # inputs, targets
CPU = torch.device("cpu")
GATHERED_AT_ONCE = 32  # batches


def checksum(tensor: Tensor, start: int = 0) -> int:
    """Return the CRC-32 of a tensor's bytes, continuing from the checksum `start`."""
    values = tensor.detach().cpu().flatten().contiguous()
    return zlib.crc32(values.view(torch.uint8).numpy().tobytes(), start)


class TrainingBatches(Protocol):
    """This is an endless stream of training batches, whose position can be saved and restored."""

    @property
    def position(self) -> tuple[int, ...]:
        """Return the stream's current place in the data, which `seek` can restore."""

    def seek(self, position: Sequence[int]) -> None:
        """Advance the stream of batches to a saved `position`, to resume an interrupted run."""

    def __next__(self) -> Batch: ...

    def __iter__(self) -> Iterator[Batch]: ...


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A task supplies what a training run needs: model, batches, loss, metric and optimizers."""

    config: TaskConfig
    objective: Objective
    summary: str = ""  # a description of the data, to print
    device: torch.device = CPU
    fused: bool = False  # run the model's convolutions on the fused CPU kernels

    @abstractmethod
    def build_host(self) -> nn.Module:
        """Return the host: the model to be trained, before any module is added to it."""

    @property
    @abstractmethod
    def analysis(self) -> ModelAnalysis:
        """Return the model's shapes, its FLOPs, and the layers where modules can be added."""

    @property
    def sites(self) -> Sites:
        """Return, by name, the model's layers after which new modules can be added in training."""
        return self.analysis.sites

    @abstractmethod
    def steps(self, rng_seed: int) -> Iterator[Iterable[Batch]]:
        """Yield endless groups of training batches, one per policy step, ordered by `rng_seed`.

        A deep copy goes on from the same place, and shares the data.
        """

    @abstractmethod
    def batches(self, rng_seed: int) -> TrainingBatches:
        """Return an endless, resumable stream of single training batches, ordered by `rng_seed`."""

    @abstractmethod
    def count_epoch(self, most: int | None) -> float | None:
        """Return the number of batches in a training epoch, or None if it cannot be determined."""

    @abstractmethod
    def scoring(self, split: Literal["step", "validation", "test"]) -> Iterable[Batch]:
        """Return the batches to evaluate on: test, validation, or the routine subset ("step")."""

    @property
    @abstractmethod
    def example_inputs(self) -> Inputs:
        """Return the inputs of a small batch, for tracing the model's layers and shapes."""

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """This is the number of examples in a full training batch."""

    @property
    @abstractmethod
    def batches_per_step(self) -> int:
        """Return the number of training batches between policy decisions, or 0 if not yet known."""

    @property
    def examples_per_step(self) -> int:
        """Return the expected number of training examples between two policy decisions."""
        return self.batches_per_step * self.batch_size

    def with_steps_of(self, batches: int) -> Self:
        """Return the same task with `batches` training batches between policy decisions."""
        return self.with_same_model(config=replace(self.config, batches_per_step=batches))

    def with_same_model(self, **changes: Any) -> Self:
        """Return the task with new values for fields that do not affect its model."""
        return replace(self, **changes)

    @property
    def topology(self) -> str:
        """Return the model's family, such as `cnn`, or `cnn+mlp` if it combines two."""
        return topology_of(self.sites)

    @property
    def topologies(self) -> tuple[str, ...]:
        """Return the model families, such as `cnn`, that a run on this task may add modules to."""
        return topologies_of(self.sites)

    def host_optimizer(self) -> NewOptimizer:
        """Return a function that builds the optimizer for the model's original parameters."""
        return self.seed_optimizer()

    def seed_optimizer(self) -> NewOptimizer:
        """Return a function that builds the optimizer for a seed (a module added in training)."""
        config = self.config
        settings = config.optimizer, config.lr, config.momentum
        return partial(new_optimizer, *settings, weight_decay=config.weight_decay)

    @property
    def loss_parts(self) -> nn.Module:
        """Return a module that holds the loss function's own weights; by default an empty one."""
        return nn.Module()

    @property
    def mean_batch_size(self) -> float | None:
        """Return the mean number of examples in a training batch, or None if it is unknown."""
        return self.batch_size

    @property
    def starts_again(self) -> bool:
        """Tell whether the training data can be read for any number of epochs."""
        return True

    @property
    def verdict_split(self) -> str:
        """Return the name, such as "test", that reports use for the final evaluation's data."""
        return "test"

    @property
    @abstractmethod
    def closing_validations(self) -> float:
        """Return the cost of the final evaluation, as a multiple of one routine validation pass."""

    @property
    def samples_validation(self) -> bool:
        """Tell whether each step scores only a part of the validation data."""
        return False

    def sampled_for(self, step_examples: float) -> Self:
        """Return the task with a validation that suits steps of that many training examples."""
        return self

    def fingerprint_of_targets(self) -> str:
        """Return a checksum of the first validation targets, which tells most data sets apart."""
        with seeded(0):
            return f"{checksum(next(iter(self.scoring('step')))[1]):x}"

    def copy(self) -> Self:
        """Return a task sharing no trainable state with this one; by default, the task itself."""
        return self

    def to(self, device: torch.device) -> Self:
        """Return the task with its data on another device."""
        return replace(self, device=device)

    def sample(self, model: nn.Module) -> str | None:
        """Return text generated by the model, or None if it is not a language model."""
        return None


class Split(Protocol):
    """This is the interface of a train, validation or test set, which can be sliced and moved."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice) -> Self: ...

    def to(self, device: torch.device) -> Self:
        """Return the split on another device."""


S = TypeVar("S", bound=Split)


@dataclass(frozen=True, kw_only=True)
class StoredTask(Task, Generic[S]):
    """This is the base of tasks whose training, validation and test data can be indexed."""

    train: S
    validation: S
    test: S
    own_host: Callable[[], nn.Module] | None = None  # builds the user's model, if any
    slot_names: Sequence[str] | None = None  # the submodules that the user chose for slots

    @abstractmethod
    def builtin_host(self) -> nn.Module:
        """Build the network that the task uses if the user names none."""

    @abstractmethod
    def training_batches(self, index: Tensor, stream: torch.Generator) -> Iterator[Batch]:
        """Yield one training batch for each row of example numbers in `index`."""

    @abstractmethod
    def scoring_batches(self, split: S) -> Iterator[Batch]:
        """Yield a split's examples in order, in batches and without augmentation."""

    def host_arguments(self) -> dict[str, int]:
        """Return the sizes, such as `num_classes`, that a user's model may take as arguments."""
        return {}

    def files_for_use(self) -> dict[str, Any]:
        """Return, by file name, the JSON that tells how to feed the model and read its outputs."""
        return {}

    def build_host(self) -> nn.Module:
        """Build a new model to train: the user's own if one is set, or else the built-in one."""
        return (self.own_host or self.config.host.builder(task=self))()

    @cached_property
    def analysis(self) -> ModelAnalysis:
        """Return the model's shapes, FLOPs and layers where modules can be added, traced once."""
        with seeded(0):
            host = bare_host(self.build_host().to(self.device))
        if sites := self.declared_sites(host):
            return analyse_at(sites, host, self.example_inputs, self.batch_size)
        return analyse(host, self.example_inputs, self.slot_names, self.batch_size)

    @cached_property
    def sites(self) -> Sites:
        """Return, by name, the model's layers after which new modules can be added in training."""
        with seeded(0):
            return self.declared_sites(self.build_host()) or self.analysis.sites

    def declared_sites(self, host: nn.Module) -> Sites | None:
        """Return the layers that a built-in model lists as places to add modules, or else None."""
        return host.sites if isinstance(host, SegmentedHost) and not self.slot_names else None

    def with_same_model(self, **changes: Any) -> Self:
        """Return the task with new values for fields that do not affect its model."""
        task = super().with_same_model(**changes)
        if "analysis" in vars(self):  # the model is the same, so it is not analysed again
            vars(task)["analysis"] = self.analysis
        return task

    @property
    def batch_size(self) -> int:
        """Return the configured batch size, capped at the size of the training set."""
        return min(self.config.batch_size, len(self.train))

    @property
    def batches_per_step(self) -> int:
        """Return the number of training batches between policy decisions, by default an epoch's."""
        return self.config.batches_per_step or len(self.train) // self.batch_size

    @property
    def example_inputs(self) -> Inputs:
        """Return the inputs of two training examples, on which the model can be traced."""
        return self.example()[0]

    @property
    def step_validation(self) -> S:
        """Return the subset of validation data that is evaluated between the policy's decisions."""
        return self.validation[: self.config.step_val_size]

    @property
    def closing_validations(self) -> float:
        """Return the cost of the final evaluation, as a multiple of one routine validation pass."""
        return (2 * len(self.validation) + len(self.test)) / len(self.step_validation)

    @property
    def samples_validation(self) -> bool:
        """Tell whether each step scores only a part of the validation data."""
        return len(self.step_validation) < len(self.validation)

    def example(self) -> Batch:
        """Return a batch of the first two training examples."""
        return next(self.scoring_batches(self.train[:2]))

    def steps(self, rng_seed: int) -> Iterator[Iterable[Batch]]:
        """Yield shuffled training batches without end, in groups of `batches_per_step`."""
        shape = self.batches_per_step, self.batch_size
        return SharedBatchIterator(len(self.train), shape, self.training_batches, rng_seed)

    def batches(self, rng_seed: int) -> TrainingBatches:
        """Return an endless, resumable stream of single training batches, ordered by `rng_seed`."""
        return OneByOne(self.with_steps_of(GATHERED_AT_ONCE).steps(rng_seed))

    def count_epoch(self, most: int | None) -> float:
        """Return the number of batches in an epoch, which may be fractional."""
        return len(self.train) / self.batch_size

    def scoring(self, split: Literal["step", "validation", "test"]) -> Iterable[Batch]:
        """Return the batches to evaluate on: test, validation, or the routine subset ("step")."""
        if split == "step":
            return list(self.scoring_batches(self.step_validation))
        return self.scoring_batches(getattr(self, split))

    def to(self, device: torch.device) -> Self:
        """Return the task with its three splits on another device."""
        train, validation, test = (s.to(device) for s in (self.train, self.validation, self.test))
        return replace(self, device=device, train=train, validation=validation, test=test)
