"""This module runs extra validation passes on a LightningModule, without logging or callbacks."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities.data import extract_batch_size
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import nn
from torchmetrics import Metric

from esper.errors import ConfigError
from esper.kasmina.calls import Inputs, call, evaluating

RETURNED = "the loss that validation_step returns"
USUAL_NAMES = ("val_loss", "val/loss", "valid_loss", "validation_loss", RETURNED)
SCORE = r"(?<![a-z])(acc|accuracy|auc|auroc|f1|m?iou|dice|precision|recall|r2|psnr|ssim)(?![a-z])"


class Validation:
    """This class measures a module's validation loss on demand, with its own `validation_step`."""

    def __init__(self, trainer: Trainer, module: LightningModule, monitor: str | None) -> None:
        self._trainer, self._module, self._monitor = trainer, module, monitor
        self._loop = trainer.fit_loop.epoch_loop.val_loop
        self._values: dict[str, list[tuple[Any, int]]] = defaultdict(list)  # with their weights
        self._metrics: dict[str, Metric] = {}
        self._batch_size, self._loader = 1, 0
        words = (monitor or "").lower()
        if re.search(SCORE, words) and not re.search("loss|err", words):
            raise ConfigError(
                f"monitor={monitor!r} looks like a score that should rise, and seeds are judged by "
                'a loss that should fall. Name that loss; if this is it, put "loss" in its name.'
            )
        if trainer.enable_validation:
            self._loop.setup_data()
        if self._loop.skip:
            raise ConfigError(
                "Seeds are judged by the module's validation, and this run has none. "
                "Give it a validation_step and validation data."
            )

    def loss(self) -> float:
        """Return the mean loss over the first validation loader."""
        with self._epoch():
            for batch, index, loader in self._batches():
                self._step(batch, index, loader)
        values = self._values[self._loss_name()]
        return sum(float(value) * size for value, size in values) / sum(size for _, size in values)

    def is_due(self) -> bool:
        """Return whether Lightning will run a validation pass after the latest training batch."""
        loop = self._trainer.fit_loop
        assert loop._data_fetcher is not None
        return loop.epoch_loop._should_check_val_fx(loop._data_fetcher)

    @contextmanager
    def example(self) -> Iterator[Inputs]:
        """Yield example inputs for the module's `forward`, from its first validation batch."""
        with self._epoch():
            batch, index, loader = next(self._batches())
            inputs = self._first_call(batch, index, loader)
            if self._forward_takes(inputs):
                yield inputs
                return
            with _replacing(self._module, "forward", lambda one: self._step(one, index, loader)):
                yield (batch,)

    @contextmanager
    def _epoch(self) -> Iterator[None]:
        trainer, module, stage = self._trainer, self._module, self._trainer.state.stage
        self._values.clear()
        with ExitStack() as stack:
            stack.callback(setattr, trainer.state, "stage", stage)
            trainer.validating = True
            trainer._logger_connector.reset_results()  # the metrics of Lightning's own pass
            stack.enter_context(_replacing(module, "log", self._log))
            stack.enter_context(evaluating(module))
            stack.enter_context(torch.no_grad())
            module.on_validation_start()
            module.on_validation_epoch_start()
            yield
            self._batch_size, self._loader = 1, 0
            module.on_validation_epoch_end()
        self._values |= {name: [(metric.compute(), 1)] for name, metric in self._metrics.items()}
        while self._metrics:
            self._metrics.popitem()[1].reset()

    def _batches(self) -> Iterator[tuple[Any, int, int]]:
        trainer, loaders = self._trainer, self._loop._combined_loader
        assert loaders is not None
        loaders.limits = self._loop.max_batches
        for batch, index, loader in loaders:
            batch = trainer.precision_plugin.convert_input(batch)
            batch = self._module._on_before_batch_transfer(batch, loader)
            yield trainer.strategy.batch_to_device(batch, dataloader_idx=loader), index, loader

    def _step(self, batch: Any, index: int, loader: int) -> Any:
        module = self._module
        self._batch_size, self._loader = extract_batch_size(batch), loader
        arguments = (batch, index, loader)[: 3 if self._loop.num_dataloaders > 1 else 2]
        takes_only_the_batch = len(inspect.signature(module.validation_step).parameters) == 1
        module.on_validation_batch_start(*arguments)
        with self._trainer.precision_plugin.val_step_context():
            output = module.validation_step(*arguments[: 1 if takes_only_the_batch else None])
        module.on_validation_batch_end(output, *arguments)
        loss = output.get("loss") if isinstance(output, Mapping) else output
        if isinstance(loss, torch.Tensor) and not loss.dim():
            self._log(RETURNED, loss)
        return output

    def _log(
        self, name: str, value: Any, *_: Any, batch_size: int | None = None, **__: Any
    ) -> None:
        if isinstance(value, Metric):
            self._metrics[name] = value
        elif self._loader == 0:
            self._values[name].append((value, batch_size or self._batch_size))

    def _loss_name(self) -> str:
        losses = [name for name in self._values if "loss" in name.lower()]
        wanted = [self._monitor] if self._monitor else [*USUAL_NAMES, *losses * (len(losses) == 1)]
        if name := next((name for name in wanted if name in self._values), None):
            return name
        raise ConfigError(
            f"Seeds are judged by {self._monitor or 'val_loss'}, and the module's validation logs "
            f"{', '.join(self._values) or 'nothing'}. Name the loss: GrowthCallback(monitor=...)."
        )

    def _first_call(self, batch: Any, index: int, loader: int) -> Inputs | None:
        """Run `validation_step`, and return the inputs of the first parameterized module called."""
        calls: list[Inputs] = []

        def note(called: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            named = zip(inspect.signature(called.forward).parameters, args, strict=False)
            calls.append(dict(named) | kwargs if kwargs else args)

        with ExitStack() as hooks, torch.compiler.set_stance("force_eager"):
            for part in self._module.modules():
                if next(part.parameters(), None) is not None:
                    hooks.enter_context(part.register_forward_pre_hook(note, with_kwargs=True))
            self._step(batch, index, loader)
        return calls[0] if calls else None

    def _forward_takes(self, inputs: Inputs | None) -> bool:
        if inputs is None or not is_overridden("forward", self._module):
            return False
        try:
            call(self._module, inputs)
        except Exception:  # anything, since the code is the user's
            return False
        return True


@contextmanager
def _replacing(module: nn.Module, method: str, replacement: Any) -> Iterator[None]:
    own = {name: value for name, value in vars(module).items() if name == method}
    vars(module)[method] = replacement
    try:
        yield
    finally:
        del vars(module)[method]
        vars(module).update(own)
