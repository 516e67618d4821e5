"""Growth under Hugging Face's `Trainer`. Importing this lets `from_pretrained` open seeds too."""

import inspect
import math
from functools import partial
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import find_batch_size
from torch import Tensor
from transformers import Trainer, TrainerCallback, TrainerState, TrainingArguments

from esper.config import GrowConfig
from esper.errors import ConfigError
from esper.integrations.growth import TrainersGrowth
from esper.integrations.transformers_loading import teach_from_pretrained
from esper.kasmina.wrappers import cannot_spread
from esper.tensor_files import load_tensors, save_tensors
from esper.tolaria.controller_state import CONTROLLER_FORMAT

__all__ = ["GrowthCallback"]

STATE_FILE = "esper_controller.pt"  # in each checkpoint's folder

teach_from_pretrained()


class GrowthCallback(TrainersGrowth, TrainerCallback):
    """Grows the model during `train`, in place. A step ends at each evaluation.

    Args:
        policy: As for `esper.grow`.
        **options: For `esper.attach`, such as `slots`, `max_params` and `seed`.
    """

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any
    ) -> None:
        trainer, checkpoint = _calling_trainer()
        _check_trainer(trainer)
        names = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]
        self._trainer, self._loader = trainer, trainer.get_eval_dataloader(next(iter(names)))
        length = self._options.get("episode_length") or _evaluations(args, state)
        self._interval = max(1, state.max_steps // length) if args.eval_strategy == "no" else None
        path = Path(checkpoint, STATE_FILE) if checkpoint else None
        if path and not path.is_file():
            raise ConfigError(
                f"{checkpoint} has no {STATE_FILE}, so its growth cannot go on. "
                "To grow from its weights, open it with from_pretrained and train anew."
            )
        saved = load_tensors(path, CONTROLLER_FORMAT) if path else None
        with torch.random.fork_rng(devices=[]):
            example = dict(next(iter(self._loader)))
        for name in set(trainer.label_names) - {"labels"}:  # or an export would return the loss
            example.pop(name, None)
        assert trainer.model is not None
        self._attach(trainer.model, example, length, trainer.accelerator.scaler, saved)
        if not saved:
            self._after_validation(self._loss)
        vars(trainer)["training_step"] = self._training_step  # no callback is told of the loss

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._interval and state.global_step % self._interval == 0:
            self._after_validation(self._loss)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        if self._has_trained and not self._interval:
            self._after_validation(self._loss)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        run = Path(self._trainer._get_output_dir(self._trainer._trial))
        folder = run / f"checkpoint-{state.global_step}"
        if args.should_save and not args.save_only_model:
            save_tensors(self._started.state_dict(), folder / STATE_FILE)

    def on_train_end(self, *_: Any, **__: Any) -> None:
        del vars(self._trainer)["training_step"]
        self._detach()

    def _training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        trainer = self._trainer
        loss = type(trainer).training_step(trainer, *args, **kwargs)
        self._after_batch(loss * trainer.current_gradient_accumulation_steps)
        return loss

    def _loss(self) -> float:
        """Through the trainer, which may have a `compute_loss` of its own."""
        assert self._host is not None
        predict = partial(self._trainer.prediction_step, self._host, prediction_loss_only=True)
        total, count = 0.0, 0
        for batch in self._loader:
            size, (loss, *_) = find_batch_size(batch), predict(batch)
            if loss is None:
                raise ConfigError("Seeds are judged by the loss on eval_dataset. Give it labels.")
            total, count = total + loss.item() * size, count + size
        return total / count


def _calling_trainer() -> tuple[Trainer, str | None]:
    """And the checkpoint that it goes on from. A callback is handed neither."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(trainer := frame.f_locals.get("self"), Trainer):
            return trainer, frame.f_locals.get("resume_from_checkpoint")
    raise ConfigError("GrowthCallback works only in a transformers.Trainer.")


def _check_trainer(trainer: Trainer) -> None:
    spreading = {
        "FSDP": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "DataParallel": trainer.args.n_gpu > 1,
    }
    for name in filter(spreading.get, spreading):
        raise cannot_spread(name)
    if hasattr(trainer.model, "peft_config"):
        raise ConfigError(
            "A PEFT model saves only its adapters, and would lose its seeds. "
            "Merge the adapters first, with merge_and_unload()."
        )
    if trainer.eval_dataset is None:
        raise ConfigError("Seeds are judged on held-out data. Give the Trainer an eval_dataset.")


def _evaluations(args: TrainingArguments, state: TrainerState) -> int:
    if args.eval_strategy == "epoch":
        return state.num_train_epochs
    if args.eval_strategy == "steps":
        return math.ceil(state.max_steps / state.eval_steps)  # it evaluates at the end too
    return min(state.max_steps, GrowConfig.episode_length)
