"""This module reads the loss from Lightning's validation passes, and scores a sample of them again.

The second scoring runs the module's `validation_step` alone, and never a hook. Nothing that it logs
is kept, and the module's attributes, its metrics among them, are restored afterwards.
"""

import inspect
import math
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple
from unittest.mock import MagicMock

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from lightning.pytorch.utilities.data import _extract_batch_size
from torch import Tensor
from torchmetrics import Metric

from esper.errors import ConfigError
from esper.kasmina.calls import evaluating, map_tensors
from esper.kasmina.side_effects import (
    copy_of_batch,
    leaving_no_trace,
    restoring_random_state,
)

RETURNED = "the loss that validation_step returns"
USUAL_NAMES = ("val_loss", "val/loss", "valid_loss", "validation_loss", RETURNED)
SCORE = r"(?<![a-z])(acc|accuracy|auc|auroc|f1|m?iou|dice|precision|recall|r2|psnr|ssim)(?![a-z])"


class NoLossInStep(Exception):
    """This says that `validation_step` neither logs, returns nor keeps a loss."""


class Batch(NamedTuple):
    """This is a batch of the first validation loader, on the device, with its place there."""

    data: Any
    number: int

    def copy(self) -> "Batch":
        """Return a copy, which `validation_step` may change."""
        return Batch(copy_of_batch(self.data), self.number)


class Scores:
    """This collects the values that a validation pass returns or logs, and averages them."""

    def __init__(self) -> None:
        self.values: dict[str, list[tuple[Any, int]]] = defaultdict(list)  # with their weights
        self.kept: set[str] = set()  # the names of losses that the module keeps for its hooks
        self.batch_size = 1

    def log(self, name: str, value: Any, *_: Any, batch_size: int | None = None, **__: Any) -> None:
        """Record a value, with the arguments of `LightningModule.log`."""
        self.values[name].append((value, batch_size or self.batch_size))

    def log_output(self, output: Any) -> None:
        """Record the loss in what `validation_step` has returned, if there is one."""
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, Tensor) and not loss.dim():
            self.log(RETURNED, loss.detach())

    def log_kept(self, module: LightningModule, lengths: Mapping[str, int]) -> None:
        """Record a loss that a step has put in a metric, or in a list that had one of `lengths`."""
        parts = module.named_children()
        found: dict[str, Any] = {n: m for n, m in parts if getattr(m, "update_called", False)}
        for name in (name for name, now in _lengths(module).items() if now > lengths.get(name, 0)):
            item = vars(module)[name][-1]
            for key, value in item.items() if isinstance(item, Mapping) else [("", item)]:
                if isinstance(value, float) or (isinstance(value, Tensor) and not value.dim()):
                    found[f"{name} {key}" if key else name.replace("output", "loss")] = value
        for name in (name for name in found if "loss" in name.lower()):
            self.kept.add(f"self.{name}")
            self.log(f"self.{name}", found[name])

    def mean(self, name: str) -> float:
        """Return the weighted mean of the values of that name, summed as Lightning sums them."""
        values = self.values[name]
        if isinstance(metric := values[-1][0], Metric):
            return float(metric.compute())
        total = sum(torch.as_tensor(value).float() * size for value, size in values)
        return float(total / sum(size for _, size in values))


class Validation:
    """This class follows the validation passes of one `fit`, and measures the loss on request.

    Attributes:
        sample: Copies of some batches of the latest pass.
    """

    def __init__(self, trainer: Trainer, module: LightningModule, monitor: str | None) -> None:
        words = (monitor or "").lower()
        if re.search(SCORE, words) and not re.search("loss|err", words):
            raise ConfigError(
                f"monitor={monitor!r} looks like a score that should rise, and seeds are judged by "
                'a loss that should fall. Name that loss; if this is it, put "loss" in its name.'
            )
        self._trainer, self._module, self._monitor = trainer, module, monitor
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self.sample: list[Batch] = []
        self._wanted: Collection[int] = ()  # the numbers of the batches for the sample
        self._returned, self._name = Scores(), monitor  # the name of the latest pass's loss
        self._stage, self._needs_gradients = RunningStage.VALIDATING, False  # of the latest pass
        self._unset: set[str] = set()  # the attributes that the step lacks without its hooks

    def check_exists(self) -> None:
        """Raise `ConfigError` if this `fit` never validates."""
        is_empty = self._loop._combined_loader is not None and self._loop.skip
        if is_empty or not self._trainer.enable_validation:
            raise ConfigError(
                "Seeds are judged by the module's validation, and this run has none. "
                "Give it a validation_step and validation data."
            )

    def is_due(self) -> bool:
        """Return whether Lightning will run a validation pass after the latest training batch."""
        loop = self._trainer.fit_loop
        assert loop._data_fetcher is not None
        return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)

    @property
    def batches(self) -> float:
        """This is the number of batches in a pass over the first loader, or else infinity."""
        return self._loop.max_batches[0]

    def begin_pass(self, sampled: int) -> None:
        """Start to follow a pass, and keep `sampled` of its batches, evenly spread if possible."""
        self._choose_sample(sampled)
        self._returned = Scores()
        self._stage = self._trainer.state.stage or self._stage
        self._needs_gradients = torch.is_grad_enabled()

    def before_batch(self, batch: Batch) -> None:
        """Note a batch of the pass, before `validation_step` can change it."""
        self._returned.batch_size = size_of(batch.data)
        if batch.number in self._wanted:
            self.sample.append(batch.copy())

    def after_batch(self, output: Any) -> None:
        """Note what `validation_step` has returned for the latest batch."""
        self._returned.log_output(output)

    @property
    def has_scores(self) -> bool:
        """This tells whether the pass that is ending has logged or returned anything."""
        return bool(self._logged() or self._returned.values)

    def loss(self) -> float:
        """Return the loss on the first loader, in the pass that is ending."""
        self._name = self._loss_name([*self._logged(), *self._returned.values])
        if self._name == RETURNED:
            return self._returned.mean(RETURNED)
        result = self._logged()[self._name]
        return float(result.compute() if result.meta.on_epoch else result.value)

    @torch.no_grad()
    def sample_loss(self) -> float:
        """Return the model's present loss on the sample, as `validation_step` shows it.

        Raises:
            NoLossInStep: Only a hook of the module works the loss out.
        """
        with self._isolated() as scores:
            for batch in self.sample:
                self._step(batch.copy(), scores)
            names = scores.values.keys() - scores.kept
            name = _find_loss(names, self._name) or _find_loss(names) or _find_loss(scores.kept)
            if name is None:
                raise NoLossInStep
            return scores.mean(name)

    @torch.no_grad()
    def run_pass(self, sampled: Callable[[Any], int]) -> float | None:
        """Score the first loader in place of Lightning, and return the loss if that needs no hook.

        `sampled` takes the first batch, and says how many are to be kept.
        """
        # A real fault recurs in Lightning's next pass.
        with suppress(Exception), self._isolated() as scores, self.fetched() as batches:
            for batch in batches:
                if not batch.number:
                    self._choose_sample(sampled(batch.data))
                self.before_batch(batch)
                self._step(batch, scores)
            return scores.mean(self._loss_name(scores.values.keys() - scores.kept))
        return None

    def output_for(self, batch: Batch) -> Any:
        """Return what `validation_step` returns for a batch, outside Lightning's own passes.

        The first call finds out what the step expects of the module's hooks. Gradients are then
        turned on, and an attribute such as a list of outputs gets a stand-in.
        """
        unset = self._unset

        def attempt() -> Any:
            with self._isolated() as scores:
                vars(self._module).update({name: MagicMock() for name in unset})
                data = map_tensors(lambda each: each, batch.data)  # the step may take items out
                return self._step(Batch(data, batch.number), scores)

        try:
            with suppress(RuntimeError):
                return attempt()
            self._needs_gradients = True
            return attempt()
        except (AttributeError, TypeError) as error:
            if more := _unset_attributes(self._module, error) - unset:
                unset |= more
                return self.output_for(batch)
            if not unset:
                raise
            raise ConfigError(
                "Esper runs validation_step without the module's hooks, and it then lacks "
                f"self.{min(unset)}. Give that attribute a first value in __init__."
            ) from error

    @contextmanager
    def fetched(self) -> Iterator[Iterator[Batch]]:
        """Yield the first loader's batches, and afterwards restore the generators that it used."""
        with self._in_stage():
            self._loop.setup_data()
        loaders = self._loop._combined_loader
        assert loaders is not None
        loaders.limits = self._loop._max_batches
        with restoring_random_state(self._module.device, loaders.flattened):
            yield self._on_device(loaders)

    def _on_device(self, loaders: Iterable[tuple[Any, int, int]]) -> Iterator[Batch]:
        trainer = self._trainer
        for data, number, loader in loaders:
            if loader:
                return
            with self._in_stage():
                data = trainer.precision_plugin.convert_input(data)
                data = self._module._on_before_batch_transfer(data, loader)
                data = trainer.strategy.batch_to_device(data, dataloader_idx=loader)
            yield Batch(data, number)

    def _choose_sample(self, size: int) -> None:
        among = size if math.isinf(self.batches) else int(self.batches)
        self.sample, self._wanted = [], {n * among // size for n in range(size)}

    def _logged(self) -> dict[str, Any]:
        """Return by name what the pass has logged for the first loader, or for none.

        After a sanity check, the trainer's `callback_metrics` have only the last loader's.
        """
        results = (each for each in self._loop._results.values() if not each.has_reset)
        return {each.meta.name: each for each in results if not each.meta.dataloader_idx}

    def _loss_name(self, names: Collection[str]) -> str:
        if name := _find_loss(names, self._monitor):
            return name
        raise ConfigError(
            f"Seeds are judged by {self._monitor or 'val_loss'}, and the module's validation logs "
            f"{', '.join(sorted(names)) or 'nothing'}. Name the loss: GrowthCallback(monitor=...)."
        )

    def _step(self, batch: Batch, scores: Scores) -> Any:
        step, scores.batch_size = self._module.validation_step, size_of(batch.data)
        takes_only_the_batch = len(inspect.signature(step).parameters) == 1
        count = 1 if takes_only_the_batch else 3 if self._loop.num_dataloaders > 1 else 2
        lengths = _lengths(self._module)
        gradients = torch.set_grad_enabled(self._needs_gradients or torch.is_grad_enabled())
        with gradients, self._trainer.precision_plugin.val_step_context():
            output = step(*(*batch, 0)[:count])
        scores.log_output(output)
        scores.log_kept(self._module, lengths)
        return output

    @contextmanager
    def _isolated(self) -> Iterator[Scores]:
        """Divert the module's logging, and afterwards undo what the block has changed in it."""
        module, scores = self._module, Scores()
        with (
            leaving_no_trace(module),
            self._in_stage(),
            evaluating(module),
            torch.compiler.set_stance("force_eager"),
        ):
            vars(module)["log"] = scores.log
            for metric in (each for each in module.modules() if isinstance(each, Metric)):
                metric.reset()
            yield scores

    @contextmanager
    def _in_stage(self) -> Iterator[None]:
        state = self._trainer.state
        before, state.stage = state.stage, self._stage
        try:
            yield
        finally:
            state.stage = before


def _find_loss(names: Collection[str], given: str | None = None) -> str | None:
    """Return `given` if it is among the names, or by default the name that means the loss."""
    losses = [name for name in names if "loss" in name.lower()]
    wanted = [given] if given else [*USUAL_NAMES, *losses * (len(losses) == 1)]
    return next((name for name in wanted if name in names), None)


def _lengths(module: LightningModule) -> dict[str, int]:
    return {name: len(value) for name, value in vars(module).items() if isinstance(value, list)}


def _unset_attributes(module: LightningModule, error: Exception) -> set[str]:
    """Return the attributes that `validation_step` may have failed on, as missing or as None."""
    if isinstance(error, AttributeError) and error.obj is module:
        return {str(error.name)}
    code = getattr(inspect.unwrap(module.validation_step), "__code__", None)
    names = code.co_names if code and "NoneType" in str(error) else ()
    return {name for name in names if vars(module).get(name, 0) is None}


def size_of(data: Any) -> int:
    """Return the length of the first tensor in a batch or in its attributes, or else 1."""
    return next(filter(None, _extract_batch_size([data, getattr(data, "__dict__", ())])), 1)
