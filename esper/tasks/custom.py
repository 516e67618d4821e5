"""This module makes a task of a user's own tensors and a function that builds their model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from esper.config import TaskConfig
from esper.errors import ConfigError, users_code
from esper.seeding import seeded
from esper.tasks.batches import send
from esper.tasks.hosts import first_output
from esper.tasks.losses import Loss
from esper.tasks.objective import infer_objective, labelled
from esper.tasks.task import Batch, StoredTask


@dataclass(frozen=True, kw_only=True)
class CustomTask:
    """This describes your own data and model, for a function under `register_task` to return.

    Args:
        build_host: Returns a new model at every call.
        train: Inputs and targets, as two tensors.
        validation: The same, for observations and rewards.
        test: The same, scored only by `esper-eval` and `esper-grow`.
        loss: From the model's output and the targets, a batch's mean; by default one that fits.
        slots: Names of submodules to grow on; by default an early, a mid and a late one.
    """

    build_host: Callable[[], nn.Module]
    train: tuple[Tensor, Tensor]
    validation: tuple[Tensor, Tensor]
    test: tuple[Tensor, Tensor]
    loss: Loss | None = None
    slots: Sequence[str] | None = None


@dataclass(frozen=True)
class Pairs:
    """This holds one split of a data set, as a tensor of inputs and a tensor of targets."""

    inputs: Tensor
    targets: Tensor

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: slice | Tensor) -> "Pairs":
        return Pairs(self.inputs[index], self.targets[index])

    def to(self, device: torch.device) -> "Pairs":
        """Return the split on another device."""
        return Pairs(self.inputs.to(device), self.targets.to(device))


@dataclass(frozen=True, kw_only=True)
class PairsTask(StoredTask[Pairs]):
    """This base class batches a data set that is held in memory as input and target tensors."""

    def training_batches(self, index: Tensor, stream: torch.Generator) -> Iterator[Batch]:
        """Yield a batch of inputs and targets for each row of example numbers in `index`."""
        for rows in send(index, self.device):
            yield self.train.inputs[rows], self.train.targets[rows]

    def scoring_batches(self, split: Pairs) -> Iterator[Batch]:
        """Yield a split's examples in order, in batches of four times the training size."""
        size = 4 * self.batch_size
        return zip(split.inputs.split(size), split.targets.split(size), strict=True)


@dataclass(frozen=True, kw_only=True)
class TensorTask(PairsTask):
    """This task pairs a model-building function with in-memory tensors to train the model on."""

    new_host: Callable[[], nn.Module]

    def builtin_host(self) -> nn.Module:
        """Build a new model with the task's `new_host` function."""
        return self.new_host()


def tensor_task(given: object, config: TaskConfig) -> TensorTask:
    """Check a user's `CustomTask` (data and model) for errors, and return a trainable task."""
    if not isinstance(given, CustomTask):
        raise ConfigError(f"The task {config.dataset} must return an esper.CustomTask.")
    if isinstance(given.loss, nn.Module) and any(p.requires_grad for p in given.loss.parameters()):
        raise ConfigError(
            f"The loss of the task {config.dataset} has weights, which all its hosts would share. "
            "Move them into the model that build_host returns, or freeze them."
        )
    names = ("train", "validation", "test")
    train, validation, test = (_pairs(given, name, config) for name in names)
    inputs, targets = train.inputs[: config.batch_size], train.targets[: config.batch_size]
    about = f"{inputs.dtype} inputs of shape {tuple(inputs.shape)}"
    with users_code(f"The host of the task {config.dataset} fails on {about}"):
        host, output = first_output(given.build_host, inputs)
    objective = infer_objective(host, (inputs, targets), output, given.loss, [train.targets])
    with seeded(0):
        # Shuffled, since only its first part is scored after each step.
        validation = validation[torch.randperm(len(validation))[: config.val_size]]
    return TensorTask(
        config=config,
        objective=objective,
        summary=f"{len(train):,} training, {len(validation):,} validation and {len(test):,} test "
        f"examples of shape {tuple(train.inputs.shape[1:])}",
        train=train,
        validation=validation,
        test=test,
        new_host=given.build_host,
        slot_names=given.slots,
    )


def _pairs(task: CustomTask, name: str, config: TaskConfig) -> Pairs:
    with users_code(f"In the task {config.dataset}, {name} is not two tensors: inputs, targets"):
        inputs, targets = map(torch.as_tensor, getattr(task, name))
    if not len(inputs) == len(targets) > 0:
        raise ConfigError(
            f"The task {config.dataset} has {len(inputs):,} inputs and {len(targets):,} targets "
            f"in {name}. It needs as many of each, and at least one."
        )
    # A batch of examples that have no label would have a loss of NaN.
    has_label = labelled(targets, task.loss).reshape(len(targets), -1).any(1)
    if not has_label.any():
        raise ConfigError(f"In the task {config.dataset}, the loss ignores every target of {name}.")
    return Pairs(inputs, targets)[slice(None) if has_label.all() else has_label]
