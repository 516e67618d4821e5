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
    """Return the CRC of a tensor's values, going on from an earlier one."""
    values = tensor.detach().cpu().flatten().contiguous()
    return zlib.crc32(values.view(torch.uint8).numpy().tobytes(), start)


class TrainingBatches(Protocol):
    """This is an endless stream of training batches, whose position can be saved and restored."""

    @property
    def position(self) -> tuple[int, ...]:
        """This identifies the next batch."""

    def seek(self, position: Sequence[int]) -> None:
        """Go to a position that was saved earlier."""

    def __next__(self) -> Batch: ...

    def __iter__(self) -> Iterator[Batch]: ...


@dataclass(frozen=True, kw_only=True)
class Task(ABC):
    """A task gives an episode its model, its batches, its objective and its optimizers."""

    config: TaskConfig
    objective: Objective
    summary: str = ""  # a description of the data, to print
    device: torch.device = CPU

    @abstractmethod
    def build_host(self) -> nn.Module:
        """Return the model that an episode trains."""

    @property
    @abstractmethod
    def analysis(self) -> ModelAnalysis:
        """This is the record of the task's ungrown model: its slots, shapes and FLOPs."""

    @property
    def sites(self) -> Sites:
        """These are the places in the task's model where seeds can grow, by slot."""
        return self.analysis.sites

    @abstractmethod
    def steps(self, rng_seed: int) -> Iterator[Iterable[Batch]]:
        """Yield each step's training batches without end. The random seed fixes them.

        A deep copy goes on from the same place, and shares the data.
        """

    @abstractmethod
    def batches(self, rng_seed: int) -> TrainingBatches:
        """Return training batches one by one, for a run that draws as many as it can pay for."""

    @abstractmethod
    def count_epoch(self, most: int | None) -> float | None:
        """Return the batches in an epoch, or None if it takes counting more than `most`."""

    @abstractmethod
    def scoring(self, split: Literal["step", "validation", "test"]) -> Iterable[Batch]:
        """Return a split's batches. "step" is the validation data scored after each step."""

    @property
    @abstractmethod
    def example_inputs(self) -> Inputs:
        """These are the inputs of a small batch, on which the model can be traced."""

    @property
    @abstractmethod
    def batch_size(self) -> int:
        """This is the number of examples in a full training batch."""

    @property
    @abstractmethod
    def batches_per_step(self) -> int:
        """This is the number of training batches in a step, or 0 if it is not known ahead."""

    @property
    def examples_per_step(self) -> int:
        """This is the expected number of training examples in a step."""
        return self.batches_per_step * self.batch_size

    def with_steps_of(self, batches: int) -> Self:
        """Return the same task with that many training batches in a step."""
        return replace(self, config=replace(self.config, batches_per_step=batches))

    @property
    def topology(self) -> str:
        """This names the kind of model, such as `cnn`, or `cnn+mlp` if its slots mix two."""
        return topology_of(self.sites)

    @property
    def topologies(self) -> tuple[str, ...]:
        """These are the topologies that a run on this task needs blueprints for."""
        return topologies_of(self.sites)

    def host_optimizer(self) -> NewOptimizer:
        """Return the builder of the host's optimizer."""
        return self.seed_optimizer()

    def seed_optimizer(self) -> NewOptimizer:
        """Return the builder of a seed's optimizer."""
        config = self.config
        settings = config.optimizer, config.lr, config.momentum
        return partial(new_optimizer, *settings, weight_decay=config.weight_decay)

    @property
    def loss_parts(self) -> nn.Module:
        """This module holds the loss's own weights. Most losses have none."""
        return nn.Module()

    @property
    def mean_batch_size(self) -> float | None:
        """This is the mean size of an epoch's batches, if that is known without loading them."""
        return self.batch_size

    @property
    def verdict_split(self) -> str:
        """This is the name that a verdict gives to the data of `scoring("test")`."""
        return "test"

    @property
    @abstractmethod
    def closing_validations(self) -> float:
        """This is the time of the final scoring, as a multiple of one step's validation."""

    def fingerprint_of_targets(self) -> str:
        """Return a checksum of the first validation targets, which tells most data sets apart."""
        with seeded(0):
            return f"{checksum(next(iter(self.scoring('step')))[1]):x}"

    def copy(self) -> Self:
        """Return the task for one more episode. Most tasks build a new host for each anyway."""
        return self

    def to(self, device: torch.device) -> Self:
        """Return the task with its data on another device."""
        return replace(self, device=device)

    def sample(self, model: nn.Module) -> str | None:
        """Return a sample of the model's writing, or None if it is no language model."""
        return None


class Split(Protocol):
    """This is a part of a data set that can be sliced, and moved to a device."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice) -> Self: ...

    def to(self, device: torch.device) -> Self:
        """Return the split on another device."""


S = TypeVar("S", bound=Split)


@dataclass(frozen=True, kw_only=True)
class StoredTask(Task, Generic[S]):
    """This task keeps its three splits in memory, so its examples can be picked by index."""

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
        """Yield one batch for each row of example numbers in `index`, (batches, B)."""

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
        return (self.own_host or self.config.host.builder(task=self))()

    @cached_property
    def analysis(self) -> ModelAnalysis:
        with seeded(0):
            host = bare_host(self.build_host().to(self.device))
        if sites := self.declared_sites(host):
            return analyse_at(sites, host, self.example_inputs, self.batch_size)
        return analyse(host, self.example_inputs, self.slot_names, self.batch_size)

    @cached_property
    def sites(self) -> Sites:
        with seeded(0):
            return self.declared_sites(self.build_host()) or self.analysis.sites

    def declared_sites(self, host: nn.Module) -> Sites | None:
        """Return a built-in network's slots, which are known without running it."""
        return host.sites if isinstance(host, SegmentedHost) and not self.slot_names else None

    def with_steps_of(self, batches: int) -> Self:
        task = super().with_steps_of(batches)
        if "analysis" in vars(self):  # the model is the same, so it is not analysed again
            vars(task)["analysis"] = self.analysis
        return task

    @property
    def batch_size(self) -> int:
        return min(self.config.batch_size, len(self.train))

    @property
    def batches_per_step(self) -> int:
        return self.config.batches_per_step or len(self.train) // self.batch_size

    @property
    def example_inputs(self) -> Inputs:
        return self.example()[0]

    @property
    def step_validation(self) -> S:
        """This is the part of the validation split that is scored after each step."""
        return self.validation[: self.config.step_val_size]

    @property
    def closing_validations(self) -> float:
        return (len(self.validation) + len(self.test)) / len(self.step_validation)

    def example(self) -> Batch:
        """Return a batch of the first two training examples."""
        return next(self.scoring_batches(self.train[:2]))

    def steps(self, rng_seed: int) -> Iterator[Iterable[Batch]]:
        shape = self.batches_per_step, self.batch_size
        return SharedBatchIterator(len(self.train), shape, self.training_batches, rng_seed)

    def batches(self, rng_seed: int) -> TrainingBatches:
        return OneByOne(self.with_steps_of(GATHERED_AT_ONCE).steps(rng_seed))

    def count_epoch(self, most: int | None) -> float:
        return len(self.train) / self.batch_size

    def scoring(self, split: Literal["step", "validation", "test"]) -> Iterable[Batch]:
        if split == "step":
            return list(self.scoring_batches(self.step_validation))
        return self.scoring_batches(getattr(self, split))

    def to(self, device: torch.device) -> Self:
        train, validation, test = (s.to(device) for s in (self.train, self.validation, self.test))
        return replace(self, device=device, train=train, validation=validation, test=test)
