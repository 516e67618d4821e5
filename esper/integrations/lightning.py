"""This module lets a policy add modules to a model while Lightning's `Trainer` trains it."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import Any

import pytorch_lightning
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from esper.config import GrowConfig
from esper.errors import ConfigError
from esper.integrations.growth import TrainersGrowth
from esper.integrations.lightning_example import ExampleFinder
from esper.integrations.lightning_validation import Batch, Validation, size_of
from esper.integrations.sampling import MOST_EXAMPLES, ablation_batches, spare_examples
from esper.integrations.side_effects import restoring_random_state
from esper.kasmina.saving.averages import match_seeds
from esper.kasmina.saving.loading import accept_any_seeds, drop_seeds
from esper.kasmina.seeds.ownership import numbered_seeds
from esper.kasmina.wrappers import cannot_spread
from esper.tamiyo.resolver import PolicyChoice
from esper.tolaria.controller_state import first_seed_number

__all__ = ["GrowthCallback"]

# Lightning installs itself under two names, and each one's `Trainer` takes only its own callbacks.
_OlderCallback: Any = pytorch_lightning.Callback


class GrowthCallback(TrainersGrowth, Callback, _OlderCallback):  # type: ignore[misc]
    """This callback lets a policy add modules to the model after each validation during `fit`.

    The model grows in place, and each validation ends a step.

    Args:
        policy: As for `esper.grow`.
        monitor: The logged loss that seeds are judged by. By default `val_loss`, or else the loss
            that `validation_step` returns, or else the only logged name with "loss" in it.
        **options: For `esper.attach`, such as `slots`, `max_params` and `seed`.
    """

    _HOW_TO_GET_STEPS = "Each validation ends one, so lower the trainer's val_check_interval."

    def __init__(
        self,
        policy: PolicyChoice = GrowConfig.policy,
        *,
        monitor: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(policy, **options)
        self._monitor = monitor
        self._saved: dict[str, Any] | None = None  # from the checkpoint that `fit` goes on with
        self._fitting: LightningModule | None = None
        self._began_at = 0, 0  # the trainer's epoch and update, since it may have trained before
        self._first_loss: float | None = None  # from the sanity check
        self._loss: Tensor | None = None  # of the latest training batch
        self._is_following = False  # a validation pass

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Reject unsupported Lightning strategies, and let checkpoints with added modules load."""
        self._detach()
        self._saved = self._fitting = None
        self._first_loss, self._loss, self._is_following = None, None, False
        if stage == "fit":
            _check_strategy(trainer)
            self._validation = Validation(trainer, pl_module, self._monitor)
            self._finder = ExampleFinder(pl_module, self._validation)
            self._fitting = pl_module
        for model in pl_module, *_averages(trainer):
            accept_any_seeds(model)  # Lightning loads a checkpoint before it tells any callback

    def state_dict(self) -> dict[str, Any]:
        """Return the state needed to resume adding modules, for Lightning's checkpoint."""
        if self._controller is None:
            return {}
        is_due = self._has_trained and self._validation.is_due()
        return self._controller.state_dict() | {"began_at": self._began_at, "is_due": is_due}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep this callback's state from a checkpoint, to restore it when training starts."""
        if self._fitting is not None:
            # The optimizer is about to be rebuilt, and must hold the same parameters as before.
            drop_seeds(self._fitting, first_seed_number(state_dict))
            self._saved = state_dict
            self._fitting.trainer.num_sanity_val_steps = 0  # the seeds are not restored yet

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Attach the module-adding policy to the model, restoring its saved state on a resume."""
        if len(trainer.optimizers) != 1:
            raise ConfigError(
                f"Seeds follow one optimizer, and the module has {len(trainer.optimizers)}. "
                "Call esper.attach on the part that is to grow."
            )
        self._validation.check_exists()
        saved, self._saved = self._saved, None
        self._began_at = (
            saved["began_at"] if saved else (trainer.current_epoch, trainer.global_step)
        )
        if saved:
            self._begin(trainer, saved)
            if saved["is_due"]:  # Lightning skips a validation that was about to begin
                self._end_validated_step(self._validation.run_pass(self._sampled))
        elif self._first_loss is not None:
            self._begin(trainer)
            self._end_step(self._first_loss)
        if self._host is not None:
            _match_averages(trainer, pl_module)

    def on_train_batch_start(self, *_: Any) -> None:
        """Record the model's inputs in the first batch, if no sanity check has shown them."""
        if self._host is None:
            self._finder.watch()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        """Record the batch's loss, undoing gradient-accumulation division and AMP loss scaling."""
        self._loss = loss.detach()
        if trainer.accumulate_grad_batches > 1:
            self._loss = self._loss * trainer.accumulate_grad_batches
        if scaler := _scaler(trainer):
            self._loss = self._loss / scaler.scale(torch.ones((), device=loss.device))

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Record the batch's loss in the training statistics that the policy will observe."""
        if self._host is not None and self._loss is not None:
            self._after_batch(self._loss)
            _match_averages(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Attach the policy after the first batch, if no sanity check gave it a loss to go by."""
        if self._host is not None:
            return
        self._finder.stop()
        if self._loss is not None:
            self._begin(trainer)
            self._end_step(float(self._loss.mean()))
            self._after_batch(self._loss)
            self._growth.budget.take(self._growth.costs.batch_size)  # no slot saw that batch
            _match_averages(trainer, pl_module)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Keep a sample of the validation batches, if seeds are to be ablated after this pass."""
        if dataloader_idx or self._fitting is None:
            return
        if trainer.sanity_checking:
            self._finder.watch()
        if not self._is_following and (trainer.sanity_checking or self._has_trained):
            self._is_following = True
            self._validation.begin_pass(1 if trainer.sanity_checking else self._sampled(batch))
        if self._is_following:
            self._validation.before_batch(Batch(batch, batch_idx))

    def on_validation_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Record the loss that `validation_step` returns, if it returns one."""
        if self._is_following and not dataloader_idx:
            self._finder.stop()
            self._validation.after_batch(outputs)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Read the validation loss, and let the policy add, adjust or remove a module."""
        if not self._is_following:
            return
        validation, self._is_following = self._validation, False
        if trainer.sanity_checking:
            self._first_loss = validation.loss() if validation.has_scores else None
            return
        self._end_validated_step(validation.loss())
        _match_averages(trainer, pl_module)

    def on_exception(self, *_: Any) -> None:
        """Take the hooks that record the model's inputs off it again."""
        if self._fitting is not None:
            self._finder.stop()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Detach the policy when `fit` ends, leaving the modules that it added in the model."""
        vars(trainer.precision_plugin).pop("main_params", None)
        for optimizer in trainer.optimizers:
            vars(optimizer).pop("add_param_group", None)
        self._finish()

    def _log(self, scalars: dict[str, float]) -> None:
        assert self._fitting is not None
        for logger in self._fitting.trainer.loggers:
            logger.log_metrics(scalars, self._fitting.global_step)

    def _begin(self, trainer: Trainer, saved: dict[str, Any] | None = None) -> None:
        """Attach the policy, and make the trainer's clipping and optimizer allow for its seeds."""
        module, length = trainer.lightning_module, _validations(trainer, *self._began_at)
        with restoring_random_state(module.device), self._finder.example() as example:
            self._attach(module, example, length, _scaler(trainer), saved)
        self._validation.sample = []
        vars(trainer.precision_plugin)["main_params"] = partial(_with_seeds, module)
        vars(trainer.optimizers[0])["add_param_group"] = partial(self._add_group, trainer)

    def _sampled(self, batch: Any) -> int:
        """Return how many batches like this one the seeds are to be ablated on in this step."""
        growth = self._growth
        flops = growth.budget.granted - growth.states[-1].signals.metrics.twin_flops
        spare = spare_examples(growth, flops / growth.costs.reference.training)
        size = self._mean_of_ranks(size_of(batch))
        batches = self._mean_of_ranks(self._validation.batches)
        available = math.ceil(min(batches, MOST_EXAMPLES / size))
        return ablation_batches(growth, self._mean_of_ranks(spare) / size, available)

    def _end_validated_step(self, loss: float) -> None:
        validation = self._validation
        self._end_step(loss, validation.sample_loss if validation.sample else None)
        validation.sample = []

    def _add_group(self, trainer: Trainer, group: dict[str, Any]) -> None:
        """Add a parameter group to the optimizer, leaving out the parameters that Esper added."""
        first, (optimizer,) = first_seed_number(self._started.state_dict()), trainer.optimizers
        seeds = (seed for n, seed in numbered_seeds(trainer.lightning_module) if n >= first)
        grown = {each for seed in seeds for each in seed.parameters()}
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        own = [each for each in given if each not in grown]
        type(optimizer).add_param_group(optimizer, group | {"params": own})


def _check_strategy(trainer: Trainer) -> None:
    strategy = trainer.strategy
    kinds = {kind.__name__ for kind in type(strategy).__mro__}  # under either of Lightning's names
    if "DeepSpeedStrategy" in kinds or not kinds & {"DDPStrategy", "SingleDeviceStrategy"}:
        raise cannot_spread(type(strategy).__name__.removesuffix("Strategy"))
    if getattr(strategy, "_start_method", "popen") != "popen":
        raise ConfigError(
            'Spawned processes would hand the module back without its seeds. Use strategy="ddp".'
        )


def _validations(trainer: Trainer, epoch: int, update: int) -> int | None:
    """Return how many validation passes `fit` has left to run, or None if that is not known."""
    batches, interval = trainer.num_training_batches, trainer.val_check_batch
    epochs = math.inf if trainer.max_epochs in (None, -1) else (trainer.max_epochs or 0) - epoch
    updates = math.inf if trainer.max_steps == -1 else trainer.max_steps - update
    every_n_epochs, accumulation = trainer.check_val_every_n_epoch, trainer.accumulate_grad_batches
    if interval is None:  # it validates by the clock
        return None
    if math.isinf(batches):  # a stream, which validates every few batches or at its end
        count = epochs / (every_n_epochs or 1)
        count = count if math.isinf(interval) else updates * accumulation / interval
    else:
        epochs = min(epochs, updates / math.ceil(batches / accumulation))
        each_epoch = batches // interval / every_n_epochs if every_n_epochs else batches / interval
        count = epochs * each_epoch
    return max(1, int(round(count, 6))) if math.isfinite(count) else None


def _scaler(trainer: Trainer) -> torch.amp.GradScaler | None:
    return getattr(trainer.precision_plugin, "scaler", None)


def _with_seeds(module: nn.Module, optimizer: Optimizer) -> Iterator[Tensor]:
    """Yield the parameters for gradient clipping: the optimizer's and the added modules'."""
    own = (each for group in optimizer.param_groups for each in group["params"])
    grown = (each for _, seed in numbered_seeds(module) for each in seed.parameters())
    return iter(dict.fromkeys(chain(own, grown)))


def _averages(trainer: Trainer) -> list[nn.Module]:
    """Return the averaged models of `WeightAveraging` and `StochasticWeightAveraging`."""
    found = (getattr(each, "_average_model", None) for each in trainer.callbacks)  # type: ignore[attr-defined]
    return [getattr(each, "module", each) for each in found if each is not None]


def _match_averages(trainer: Trainer, module: nn.Module) -> None:
    for average in _averages(trainer):
        match_seeds(average, module)
