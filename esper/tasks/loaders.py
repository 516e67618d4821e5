"""This module makes a task of a user's model and data loaders."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from operator import length_hint
from statistics import fmean
from typing import Any, Literal, Self

import torch
from torch import nn
from torch.utils.data import DataLoader

from esper.config import TaskConfig
from esper.errors import users_code
from esper.kasmina.analysis.batching import batching_of
from esper.kasmina.analysis.record import ModelAnalysis, analyse
from esper.kasmina.calls import Inputs, call, evaluating
from esper.kasmina.copies import copy_with_loss
from esper.kasmina.saving.grown import bare_host
from esper.seeding import seeded
from esper.tasks.loader_batches import Batches, BatchStream
from esper.tasks.loader_parts import own_generators_reset, parts_of
from esper.tasks.losses import CHOSEN, Loss
from esper.tasks.metric import Metric
from esper.tasks.objective import Objective, infer_objective, labelled
from esper.tasks.optimizers import NewOptimizer, new_optimizer
from esper.tasks.placement import first_call, moved
from esper.tasks.task import Batch, Task, checksum
from esper.tasks.validation_halves import halves
from esper.tasks.validation_sample import sample_of


def usual_rate(topology: str) -> float:
    """Return AdamW's default learning rate for modules added to a model of the given family."""
    return 1e-3 if "transformer" in topology else 3e-3


def adamw(rate: float) -> NewOptimizer:
    """Return a function that builds AdamW with that learning rate."""
    return partial(new_optimizer, "adamw", rate, 0.9)


@dataclass(frozen=True, kw_only=True)
class LoaderTask(Task):
    """This task trains a user's model in place, on batches from the user's data loaders.

    Attributes:
        test: The user's test data, or the part of the validation data that is held back.
        step_sample: The part of the validation data that each step scores, unless that is all.
    """

    model: nn.Module
    loss_weights: nn.Module
    train: Batches
    validation: Batches
    test: Batches | None
    has_users_test: bool
    example: Batch
    model_analysis: ModelAnalysis
    step_sample: Batches | None = None

    @property
    def analysis(self) -> ModelAnalysis:
        """Return the model's shapes, its FLOPs, and the layers where modules can be added."""
        return self.model_analysis

    @property
    def example_inputs(self) -> Inputs:
        """Return the inputs of the first validation batch, on which the model can be traced."""
        return self.example[0]

    @property
    def loss_parts(self) -> nn.Module:
        """Return the module that holds the loss function's own weights, if it has any."""
        return self.loss_weights

    @property
    def batch_size(self) -> int:
        """Return the number of examples in a full training batch."""
        return self.analysis.batch_size

    @property
    def batches_per_step(self) -> int:
        """Return the number of training batches between policy decisions, or 0 if not set."""
        return self.config.batches_per_step or 0

    @property
    def mean_batch_size(self) -> float | None:
        """Return the mean number of examples in a training batch, or None if it is unknown."""
        loader: Any = self.train.loader
        if self.analysis.batch_axis:
            return None  # the length of the targets may be that of a sequence
        if isinstance(loader, list | tuple):
            batches = islice(self.batches(rng_seed=0), self.count_epoch(None))
            return fmean(len(targets) for _, targets in batches)
        is_plain = isinstance(loader, DataLoader) and isinstance(loader.sampler, Sized)
        if not (is_plain and loader.batch_size and (epoch := self.count_epoch(None))):
            return None
        return float(min(len(loader.sampler) / epoch, loader.batch_size))

    @property
    def starts_again(self) -> bool:
        """Tell whether the training data can be read for any number of epochs."""
        return not _is_read_once(self.train)

    @property
    def verdict_split(self) -> str:
        """Return the final evaluation data's name in reports: "test" if given, or "held-out"."""
        return "test" if self.has_users_test else "held-out"

    @property
    def closing_validations(self) -> float:
        """Estimate the cost of scoring the user's test data, in passes over the validation data."""
        if not (self.test and self.has_users_test):
            return 0.0
        sizes = [
            length_hint(each.loader) * (each.batch_size or 1)
            for each in (self.test, self.validation)
        ]
        return sizes[0] / sizes[1] if all(sizes) else 1.0

    @property
    def samples_validation(self) -> bool:
        """Tell whether each step scores only a part of the validation data."""
        return self.step_sample is not None

    def sampled_for(self, step_examples: float) -> Self:
        """Return the task with a validation that suits steps of that many training examples."""
        # A metric may need every example, as one that averages over rare classes does.
        if self.objective.metric or self.analysis.batch_axis:
            return self
        sample = sample_of(self.validation, step_examples, self.objective.measure)
        return replace(self, step_sample=sample)

    def fingerprint_of_targets(self) -> str:
        """Return a checksum of the first validation batch's targets, to tell data sets apart."""
        return f"{checksum(self.example[1]):x}"

    def build_host(self) -> nn.Module:
        """Return the model to train, which is the task's existing instance and not a new one."""
        return self.model

    def copy(self) -> Self:
        """Return the task with its own copies of the model and the loss, for a separate run."""
        model, loss, weights = copy_with_loss(self.model, self.objective.own_loss)
        objective = replace(self.objective, own_loss=loss)
        return replace(self, model=model, loss_weights=weights, objective=objective)

    def batches(self, rng_seed: int) -> BatchStream:
        """Return an endless, resumable stream of training batches, ordered by `rng_seed`."""
        return BatchStream(self.train, rng_seed)

    def count_epoch(self, most: int | None) -> int | None:
        """Return the number of batches in a training epoch, or None if it cannot be determined."""
        return self.train.count(most)

    def steps(self, rng_seed: int) -> Iterator[Iterable[Batch]]:
        """Yield training batches without end, in groups of `batches_per_step`."""
        batches = self.batches(rng_seed)
        return (islice(batches, self.batches_per_step) for _ in count())

    def scoring(self, split: Literal["step", "validation", "test"]) -> Iterable[Batch]:
        """Return the batches to evaluate on: test, validation, or the routine subset ("step")."""
        if split == "step" and self.step_sample:
            return self.step_sample
        return (self.test or ()) if split == "test" else self.validation


def loader_task(
    model: nn.Module,
    train_loader: Iterable[Any],
    val_loader: Iterable[Any],
    *,
    test_loader: Iterable[Any] | None = None,
    holds_back: bool = False,
    slots: Sequence[str] | None = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
) -> LoaderTask:
    """Build a task from a copy of a user's model and their loaders, inferring a missing loss.

    With `holds_back`, half of the validation data becomes the test data.
    """
    model, loss, loss_weights = copy_with_loss(model, loss)
    if val_loader is train_loader and not isinstance(val_loader, DataLoader | Sequence):
        with seeded(0):  # a pass for validation might reset the one for training
            val_loader = list(val_loader)
    with evaluating(loss_weights), own_generators_reset(val_loader):
        validation, example, objective = scoring_on(model, val_loader, loss, metric)
    train, test = replace(validation, loader=train_loader, name="train_loader"), None
    if test_loader is not None:
        test_loader = list(test_loader) if isinstance(test_loader, Iterator) else test_loader
        test = replace(validation, loader=test_loader, name="test_loader").afresh()
        with seeded(0), evaluating(model), torch.no_grad():  # or it would fail after the training
            inputs, _ = next(iter(test))
            with users_code("The model fails on a batch of test_loader"):
                call(model, inputs)
    elif holds_back:
        with own_generators_reset(val_loader):  # a resumed run must hold back the same half
            validation, test = halves(validation, model)
    batch_size = _batch_size(train) or len(example[1])
    return LoaderTask(
        config=TaskConfig(),
        objective=objective,
        summary=_summary(objective, loss_weights),
        device=validation.device,
        model=model,
        loss_weights=loss_weights,
        train=train,
        validation=validation,
        test=test,
        has_users_test=test_loader is not None,
        example=example,
        model_analysis=analyse(bare_host(model), example[0], slots, batch_size),
    )


def _is_read_once(train: Batches) -> bool:
    return any(isinstance(part, Iterator) for part in parts_of(train.loader))


def _batch_size(train: Batches) -> int | None:
    """Return the size of a training batch, unless looking at one would use it up."""
    if train.batch_size or _is_read_once(train):
        return train.batch_size
    return len(next(BatchStream(train, rng_seed=0))[1])


def _summary(objective: Objective, loss_weights: nn.Module) -> str:
    loss = objective.own_loss
    if loss and loss in CHOSEN:
        return f"The loss is the {loss.__name__.replace('_', ' ')}."
    if number := sum(each.numel() for each in loss_weights.parameters() if each.requires_grad):
        return f"The loss's own {number:,} weights train with the model."
    return ""


@seeded(0)
def scoring_on(
    model: nn.Module, val_loader: Iterable[Any], loss: Loss | None, metric: Metric | None
) -> tuple[Batches, Batch, Objective]:
    """Try a model on validation data; return the batches, the first batch, and the loss to use."""
    if isinstance(val_loader, Iterator):  # it is needed more than once
        val_loader = list(val_loader)
    device = next(model.parameters()).device
    batches = Batches(val_loader, "val_loader", device, partial(labelled, loss=loss)).afresh()
    with evaluating(model), torch.no_grad():
        first = next(batches.unmoved())
        advice = 'It gets all of a batch but its last part, or a whole mapping, "labels" included.'
        batching = batching_of(model, moved(first[0], device, ()))
        with users_code("The model fails on a batch of val_loader", advice):
            output, staying = first_call(model, batching.marked(first[0]), device)
        batches = replace(batches, staying=staying, batching=batching)
        example = batches.moved(first)
        objective = infer_objective(model, example, output, loss, (each for _, each in batches))
    return replace(batches, labelled=objective.labelled), example, replace(objective, metric=metric)
