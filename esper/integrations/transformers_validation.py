"""This module scores a model on a fixed sample of a Hugging Face `Trainer`'s evaluation data."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from accelerate.utils import find_batch_size
from torch.utils.data import IterableDataset
from transformers import Trainer

from esper.errors import ConfigError
from esper.integrations.sampling import MOST_EXAMPLES
from esper.kasmina.calls import evaluating
from esper.kasmina.side_effects import (
    copy_of_batch,
    leaving_no_trace,
    restoring_attributes,
    restoring_random_state,
)
from esper.seeding import seeded

Score = tuple[float, int]  # a batch's mean loss, and its size


class Sample:
    """This holds batches from the first evaluation data set, of which each rank has its own.

    They are drawn at random, so that sorted data does no harm. From a stream, or from a loader that
    a subclass of `Trainer` builds, they are the first batches.

    Attributes:
        loss_name: The key of that data set's loss in the trainer's metrics.
        batch_size: The examples in each batch.
    """

    def __init__(self, trainer: Trainer) -> None:
        name = next(iter(trainer.eval_dataset)) if isinstance(trainer.eval_dataset, dict) else None
        self.loss_name = "eval_loss" if name is None else f"eval_{name}_loss"
        self._trainer, self._loader = trainer, trainer.get_eval_dataloader(name)
        self._batches: list[Any] = []
        self._is_drawn = all(
            getattr(getattr(trainer, method), "__func__", None) is getattr(Trainer, method)
            for method in ("get_eval_dataloader", "_get_eval_sampler")
        ) and not isinstance(self._loader.dataset, IterableDataset)
        args = trainer.args
        self.batch_size = (
            args.per_device_train_batch_size if self._is_drawn else args.eval_batch_size
        )

    def __len__(self) -> int:
        return len(self._batches)

    def example(self) -> dict[str, Any]:
        """Return the first batch, on the device."""
        (batch,) = self._first_batches(1)
        return dict(self._trainer._prepare_inputs(batch))

    def draw(self, batches: int) -> None:
        """Make the sample that many batches long, or as long as the data and the memory allow."""
        self._batches = self._first_batches(
            min(batches, math.ceil(MOST_EXAMPLES / self.batch_size))
        )

    def loss(self, batches: int | None = None) -> float:
        """Return the model's mean loss on the sample, or on its first few batches."""
        return mean_loss(self.scores(batches))

    def scores(self, batches: int | None = None) -> list[Score]:
        """Return the loss on each batch, by the trainer's own `compute_loss`."""
        trainer, model, scores = self._trainer, self._trainer.model, []
        assert model is not None
        # A subclass may collect its own metrics in the trainer.
        with leaving_no_trace(model, trainer), evaluating(model):
            for batch in self._batches[:batches]:
                copy = copy_of_batch(batch)  # since `compute_loss` may change it
                loss, *_ = trainer.prediction_step(model, copy, prediction_loss_only=True)
                if loss is None:
                    raise ConfigError(
                        "Seeds are judged by the loss on eval_dataset. Give it labels."
                    )
                scores.append((loss.item(), find_batch_size(batch) or 1))
        return scores

    def _first_batches(self, count: int) -> list[Any]:
        loader, args = self._loader, self._trainer.args
        with (
            restoring_attributes([self._trainer.data_collator]),
            restoring_random_state(args.device, [loader, loader.dataset, loader.collate_fn]),
            seeded(0),
        ):
            if not self._is_drawn:
                return list(islice(loader, count))
            data: Any = loader.dataset
            size = min(count * self.batch_size, max(len(data) // args.world_size, 1))
            places = (args.process_index + args.world_size * torch.arange(size)) % len(data)
            batches = torch.randperm(len(data))[places].split(self.batch_size)
            return [loader.collate_fn([data[n] for n in rows.tolist()]) for rows in batches]


def mean_loss(scores: Sequence[Score]) -> float:
    """Return the mean loss of the examples in some batches, or NaN if there are none."""
    count = sum(size for _, size in scores)
    return sum(loss * size for loss, size in scores) / count if count else math.nan
