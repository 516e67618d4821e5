"""This module lets a policy add modules to a model while Hugging Face's `Trainer` trains it.

Importing it also makes `from_pretrained` load the seeds that `save_pretrained` wrote.
"""

import json
import math
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerState, TrainingArguments
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging
from transformers.utils.hub import cached_file

from esper.config import GrowConfig
from esper.errors import ConfigError
from esper.integrations.growth import TrainersGrowth
from esper.integrations.sampling import (
    ablation_batches,
    contributions,
    is_worth_scoring,
    spare_examples,
)
from esper.integrations.transformers_validation import Sample, mean_loss
from esper.kasmina.saving.loading import is_seed_key, load_state_dict
from esper.kasmina.seeds.ownership import NAME
from esper.kasmina.wrappers import cannot_spread
from esper.patches import callers_locals, patch_from_pretrained, wrapping
from esper.tensor_files import load_tensors, save_tensors
from esper.tolaria.controller_state import CONTROLLER_FORMAT

__all__ = ["GrowthCallback"]

STATE_FILE = "esper_controller.pt"  # in each checkpoint's folder
_HUB_OPTIONS = ("cache_dir", "local_files_only", "proxies", "revision", "subfolder", "token")


class GrowthCallback(TrainersGrowth, TrainerCallback):
    """This callback lets a policy add modules to the model after each evaluation during `train`.

    The model grows in place, and each evaluation ends a step.

    Args:
        policy: As for `esper.grow`.
        **options: For `esper.attach`, such as `slots`, `max_params` and `seed`.
    """

    _HOW_TO_GET_STEPS = 'Each evaluation ends one, so set eval_strategy="steps" and eval_steps.'

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any
    ) -> None:
        """Attach the module-adding policy to the model, restoring its saved state on a resume."""
        trainer, checkpoint = _calling_trainer()
        _check_trainer(trainer)
        path = Path(checkpoint, STATE_FILE) if checkpoint else None
        if path and not path.is_file():
            raise ConfigError(
                f"{checkpoint} has no {STATE_FILE}, so its growth cannot go on. "
                "To grow from its weights, open it with from_pretrained and train anew."
            )
        saved = load_tensors(path, CONTROLLER_FORMAT) if path else None
        self._trainer, self._sample = trainer, Sample(trainer)
        example = self._sample.example()
        for name in set(trainer.label_names) - {"labels"}:  # or an export would return the loss
            example.pop(name, None)
        assert trainer.model is not None
        length = _steps(args, state)
        self._attach(trainer.model, example, length, trainer.accelerator.scaler, saved)
        updates = state.max_steps / self._growth.settings.length
        trained = updates * args.gradient_accumulation_steps * args.per_device_train_batch_size
        self._spare = spare_examples(self._growth, trained) / self._sample.batch_size  # batches
        self._sample.draw(math.ceil(self._spare / 2))
        if not saved:
            self._end_step(self._sample.loss())
        # No callback is told of a batch's loss, or of the checkpoint that is written on SIGTERM.
        self._patches.enter_context(wrapping(trainer, "training_step", self._training_step))
        self._patches.enter_context(wrapping(trainer, "_save_checkpoint", self._save))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        """Score a sample and run the policy at even intervals, if no evaluation will."""
        due = state.global_step * self._growth.settings.length // state.max_steps
        if not _has_known_evaluations(args, state) and due > len(self._growth.steps):
            self._end_sampled_step()

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **given: Any
    ) -> None:
        """Read the evaluation loss, and let the policy add, adjust or remove a module."""
        if not (self._has_trained and _has_known_evaluations(args, state)):
            return
        if (loss := given["metrics"].get(self._sample.loss_name)) is None:
            return self._end_sampled_step()
        size = ablation_batches(self._growth, self._spare, len(self._sample))
        ablated = partial(self._sample.loss, size)
        self._end_step(loss, contributions(self._growth, ablated) if size else ())

    def on_train_end(self, *_: Any, **__: Any) -> None:
        """Detach the policy when training ends, leaving the modules that it added in the model."""
        self._finish()

    def _log(self, scalars: dict[str, float]) -> None:
        # A subclass's `log` may flush its own averages, and any logging cancels a log that is due.
        is_due = self._trainer.control.should_log
        Trainer.log(self._trainer, scalars)
        self._trainer.control.should_log = is_due

    def _save(
        self, save: Callable[..., None], model: nn.Module, trial: Any, *args: Any, **kwargs: Any
    ) -> None:
        """Write the growth's state, and then the rest of the trainer's checkpoint."""
        trainer = self._trainer
        if trainer.args.should_save and not trainer.args.save_only_model:
            folder = Path(trainer._get_output_dir(trial), f"checkpoint-{trainer.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            save_tensors(self._started.state_dict(), folder / STATE_FILE)
        save(model, trial, *args, **kwargs)

    def _training_step(self, step: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        loss = step(*args, **kwargs)
        self._after_batch(loss * self._trainer.current_gradient_accumulation_steps)
        return loss

    def _end_sampled_step(self) -> None:
        """End a step with the loss on the sample, which is scored unless nothing depends on it."""
        growth, sample = self._growth, self._sample
        half = self._spare / 2  # the other half is for ablations
        if not is_worth_scoring(growth, half):
            return self._end_step(growth.states[-1].signals.metrics.val_loss)
        scores = sample.scores()
        size = ablation_batches(growth, half, len(sample), is_scored=True)
        ablated, whole = partial(sample.loss, size), mean_loss(scores[:size])
        self._end_step(mean_loss(scores), contributions(growth, ablated, whole) if size else ())


def _calling_trainer() -> tuple[Trainer, str | None]:
    """Find the trainer and its resumed checkpoint on the call stack: a callback gets neither."""
    if not (found := callers_locals(Trainer)):
        raise ConfigError("GrowthCallback works only in a transformers.Trainer.")
    return found["self"], found.get("resume_from_checkpoint")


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


def _steps(args: TrainingArguments, state: TrainerState) -> int:
    """Return the number of steps that a run has, unless the user sets it."""
    if args.eval_strategy == "steps":
        return math.ceil(state.max_steps / state.eval_steps)  # it evaluates at the end too
    if _has_known_evaluations(args, state):
        return state.num_train_epochs
    return min(state.max_steps, GrowConfig.episode_length)


def _has_known_evaluations(args: TrainingArguments, state: TrainerState) -> bool:
    """Tell whether the trainer evaluates, and the number of its evaluations is known."""
    is_stream = state.num_train_epochs == sys.maxsize  # as it is for training data of no length
    return bool(args.eval_strategy == "steps" or (args.eval_strategy == "epoch" and not is_stream))


def _load_seeds(
    model: PreTrainedModel, info: dict[str, Any], source: Any, options: Mapping[str, Any]
) -> None:
    """Restore the added modules whose weights `from_pretrained` skipped as unexpected keys."""
    if keys := set(filter(is_seed_key, info["unexpected_keys"])):
        saved = options.get("state_dict") or _read_seeds(source, options)
        load_state_dict(model, _renamed(saved, keys, model), strict=False)
        info["unexpected_keys"] = set(info["unexpected_keys"]) - keys
        logging.get_logger("transformers").warning(f"Esper has loaded the keys with {NAME}.")


def _read_seeds(source: Any, options: Mapping[str, Any]) -> dict[str, Tensor]:
    where = {name: options[name] for name in _HUB_OPTIONS if name in options}

    def find(name: str) -> str | None:
        return cached_file(source, name, _raise_exceptions_for_missing_entries=False, **where)

    files = [find(SAFE_WEIGHTS_NAME)]
    if not files[0] and (index := find(SAFE_WEIGHTS_INDEX_NAME)):
        shards = json.loads(Path(index).read_bytes())["weight_map"]
        files = [find(name) for name in {shards[key] for key in filter(is_seed_key, shards)}]
    if options.get("variant") or not all(files):
        raise ConfigError(
            f"{source} has seeds, but not in {SAFE_WEIGHTS_NAME}. "
            "Load its weights with esper.load_state_dict(model, state_dict)."
        )
    seeds: dict[str, Tensor] = {}
    for path in filter(None, files):
        with safe_open(path, "pt") as file:
            seeds |= {key: file.get_tensor(key) for key in filter(is_seed_key, file.keys())}
    return seeds


def _renamed(
    saved: Mapping[str, Tensor], keys: Iterable[str], model: PreTrainedModel
) -> dict[str, Tensor]:
    """Return saved tensors with their state-dict keys renamed to match `model`'s prefixes."""
    by_ending = {key.partition(NAME)[2]: value for key, value in saved.items()}
    children, base = dict(model.named_children()), f"{model.base_model_prefix}."
    renamed = {}
    for key in keys:
        fits = key.partition(".")[0] in children
        name = key if fits else key.removeprefix(base) if key.startswith(base) else base + key
        renamed[name] = saved[key] if key in saved else by_ending[key.partition(NAME)[2]]
    return renamed


patch_from_pretrained(_load_seeds)
