"""This module lets a policy add modules to a model while Lightning's `Trainer` trains it.

Importing it also makes `load_from_checkpoint` load the seeds of a grown module.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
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
from esper.integrations.lightning_validation import Batch, NoLossInStep, Validation, size_of
from esper.integrations.sampling import (
    MOST_EXAMPLES,
    ablation_batches,
    contributions,
    spare_examples,
)
from esper.kasmina.saving.averages import match_seeds
from esper.kasmina.saving.loading import accept_any_seeds, drop_seeds, is_seed_key
from esper.kasmina.seeds.ownership import numbered_seeds
from esper.kasmina.side_effects import restoring_random_state
from esper.kasmina.wrappers import cannot_spread
from esper.patches import patch_load_state_dict, wrapping
from esper.tamiyo.resolver import PolicyChoice
from esper.tolaria.controller_state import first_seed_number

__all__ = ["GrowthCallback"]

# Lightning installs itself under two names, and each one's `Trainer` takes only its own callbacks.
_OlderCallback: Any = pytorch_lightning.Callback
_NO_TRAINING_LOSS = (
    "Nothing can grow, since training_step neither calls backward on a loss nor returns one. "
    "Return the batch's loss from it."
)
_NO_VALIDATION_LOSS = (
    "Esper cannot measure what each seed contributes, since validation_step neither logs nor "
    "returns a loss. Return the batch's loss from it."
)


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
        self._rises: list[float] = []  # in the loss without each seed, in that pass
        self._bare_loss: Tensor | None = None  # whose own `backward` a manual step has called
        self._during_batch = ExitStack()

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
            # Lightning skips a validation that was about to begin.
            if saved["is_due"] and (loss := self._validation.run_pass(self._sampled)) is not None:
                self._end_step(loss, self._ablate())
        elif self._first_loss is not None:
            self._begin(trainer)
            self._end_step(self._first_loss)
        if self._host is not None:
            _match_averages(trainer, pl_module)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        """Watch for the model's inputs if they are unknown, and for a bare `loss.backward()`."""
        self._during_batch.close()
        self._loss = self._bare_loss = None
        if self._host is None:
            self._finder.watch()
        if not pl_module.automatic_optimization:
            self._during_batch.enter_context(wrapping(torch.autograd, "backward", self._backward))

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

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any
    ) -> None:
        """Record a manual step's loss, and attach the policy if no sanity check gave it one."""
        self._during_batch.close()
        if self._loss is None and not pl_module.automatic_optimization:  # no hook was told of it
            self._loss = (outputs or {}).get("loss", self._bare_loss)
            self.on_after_backward(trainer, pl_module)
            if self._loss is None and trainer.is_last_batch and not self._has_trained:
                warnings.warn(_NO_TRAINING_LOSS, stacklevel=1)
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

    def on_validation_epoch_end(self, *_: Any) -> None:
        """Ablate the seeds, before the module's hooks take down what `validation_step` needs."""
        if self._is_following and self._host is not None:
            self._rises = self._ablate()

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Read the validation loss, and let the policy add, adjust or remove a module."""
        if not self._is_following:
            return
        validation, self._is_following = self._validation, False
        if trainer.sanity_checking:
            self._first_loss = validation.loss() if validation.has_scores else None
            return
        self._end_step(validation.loss(), self._rises)
        _match_averages(trainer, pl_module)

    def on_exception(self, *_: Any) -> None:
        """Stop watching the model's inputs and its calls of `backward`."""
        self._during_batch.close()
        if self._fitting is not None:
            self._finder.stop()

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Detach the policy when `fit` ends, leaving the modules that it added in the model."""
        self._during_batch.close()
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
        self._patches.enter_context(
            wrapping(trainer.precision_plugin, "main_params", partial(_with_seeds, module))
        )
        self._patches.enter_context(
            wrapping(trainer.optimizers[0], "add_param_group", partial(self._add_group, module))
        )

    def _backward(
        self, backward: Callable[..., None], tensors: Any, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(tensors, Tensor) and tensors.numel() == 1:
            self._bare_loss = tensors.detach()
        backward(tensors, *args, **kwargs)

    def _sampled(self, batch: Any) -> int:
        """Return how many batches like this one the seeds are to be ablated on in this step."""
        growth = self._growth
        flops = growth.budget.granted - growth.states[-1].signals.metrics.twin_flops
        spare = spare_examples(growth, flops / growth.costs.reference.training)
        size = self._mean_of_ranks(size_of(batch))
        batches = self._mean_of_ranks(self._validation.batches)
        available = math.ceil(min(batches, MOST_EXAMPLES / size))
        return ablation_batches(growth, self._mean_of_ranks(spare) / size, available)

    def _ablate(self) -> list[float]:
        """Return how much the sample's loss rises without each seed, and let the sample go."""
        validation = self._validation
        try:
            return contributions(self._growth, validation.sample_loss) if validation.sample else []
        except NoLossInStep:
            warnings.warn(_NO_VALIDATION_LOSS, stacklevel=1)
            return []
        finally:
            validation.sample = []

    def _add_group(
        self, module: nn.Module, add: Callable[..., None], param_group: dict[str, Any]
    ) -> None:
        """Add a parameter group to the optimizer, leaving out the parameters that Esper added."""
        first, given = first_seed_number(self._started.state_dict()), param_group["params"]
        seeds = (seed for number, seed in numbered_seeds(module) if number >= first)
        grown = {each for seed in seeds for each in seed.parameters()}
        given = [given] if isinstance(given, Tensor) else given
        add(param_group | {"params": [each for each in given if each not in grown]})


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


def _with_seeds(
    module: nn.Module, main_params: Callable[..., Iterator[Tensor]], optimizer: Optimizer
) -> Iterator[Tensor]:
    """Yield the parameters for gradient clipping: the optimizer's and the added modules'."""
    grown = (each for _, seed in numbered_seeds(module) for each in seed.parameters())
    return iter(dict.fromkeys(chain(main_params(optimizer), grown)))


def _averages(trainer: Trainer) -> list[nn.Module]:
    """Return the averaged models of `WeightAveraging` and `StochasticWeightAveraging`."""
    found = (getattr(each, "_average_model", None) for each in trainer.callbacks)  # type: ignore[attr-defined]
    return [getattr(each, "module", each) for each in found if each is not None]


def _match_averages(trainer: Trainer, module: nn.Module) -> None:
    for average in _averages(trainer):
        match_seeds(average, module)


def _expect_seeds(module: nn.Module, state_dict: Mapping[str, Any]) -> None:
    if any(map(is_seed_key, state_dict)):
        accept_any_seeds(module)


patch_load_state_dict(LightningModule, _expect_seeds)
patch_load_state_dict(pytorch_lightning.LightningModule, _expect_seeds)
