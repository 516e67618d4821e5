"""This module has the benchmark's cases for the callbacks: each trainer with and without its own.

Both tables show these rows, which are measured once.
"""

import logging
import tempfile
import warnings
from collections.abc import Callable, Iterable
from functools import cache, partial

import torch
from lightning import LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import Trainer as HuggingFaceTrainer
from transformers import TrainingArguments

from esper.integrations import lightning as for_lightning
from esper.integrations import transformers as for_transformers
from experiments.benchmarks import sides
from experiments.benchmarks.careful_loop import Batch, Workload, loss_of
from experiments.benchmarks.timing import Options, Row, cost, in_turn, seconds_of
from experiments.benchmarks.workloads import SMALL_AND_LARGE, chosen_workloads


class Classifier(LightningModule):
    """Trains a workload in Lightning, as the careful loop does."""

    def __init__(self, work: Workload) -> None:
        super().__init__()
        self.model, self._new_optimizer = work.new_model(), work.optimizer

    def forward(self, inputs: Tensor) -> Tensor:
        return self.model(inputs)

    def training_step(self, batch: Batch) -> Tensor:
        return loss_of(self, batch)

    def validation_step(self, batch: Batch) -> None:
        self.log("val_loss", loss_of(self, batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._new_optimizer(self.parameters())


@cache
def lightning(options: Options) -> list[Row]:
    """Compare Lightning's `fit` with and without the callback."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    return _rows("Lightning", _fit, for_lightning.GrowthCallback, SMALL_AND_LARGE, options)


@cache
def hugging_face(options: Options) -> list[Row]:
    """Compare Hugging Face's `train`, which by default never evaluates, with and without it."""
    models = "tiny_bert", "minilm"
    return _rows("Hugging Face", _train, for_transformers.GrowthCallback, models, options)


def _rows(
    trainer: str,
    train: Callable[..., float],
    callback: type,
    names: Iterable[str],
    options: Options,
) -> list[Row]:
    def with_callback(work: Workload) -> float:
        growth = callback(quiet=True)
        return sides.beyond_seeds(train(work, growth), growth.result())

    sides.warm_up()
    rows = []
    for name, work in chosen_workloads(options, names):
        train(work.with_steps(1, 1))
        pairs = in_turn(options.repeats, partial(with_callback, work), partial(train, work))
        rows.append(
            cost(f"{trainer}'s callback, beyond its seeds' FLOPs: {name}, {work}", pairs, 1.1)
        )
    return rows


def _fit(work: Workload, *callbacks: object) -> float:
    work = work.with_channels_last()
    loaders = (DataLoader(each, batch_size=None) for each in (work.train, work.validation))
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        val_check_interval=work.batches_per_step,
        callbacks=list(callbacks),
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with warnings.catch_warnings(action="ignore"):  # it would like the loaders to have workers
        return seconds_of(trainer.fit, Classifier(work), *loaders)


def _train(work: Workload, *callbacks: object) -> float:
    size = len(work.train[0]["labels"])
    train, held_out = (
        [{key: batch[key][n] for key in batch} for batch in batches for n in range(size)]
        for batches in (work.train, work.validation)
    )
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            learning_rate=work.lr,
            optim="adamw_torch_fused",
            per_device_train_batch_size=size,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        data = {"train_dataset": train, "eval_dataset": held_out}
        trainer = HuggingFaceTrainer(work.new_model(), arguments, callbacks=list(callbacks), **data)
        return seconds_of(trainer.train)
