"""Defines `esper.grow`, which trains a user's model on their loaders while it grows."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from esper.api.growth_job import GrowthJob, Training
from esper.api.growth_result import GrowthResult
from esper.config import GrowConfig, TaskConfig
from esper.config.commands import PRECISIONS
from esper.errors import ConfigError
from esper.files import full_path
from esper.kasmina.model import check_host
from esper.kasmina.seeds.registry import blueprints_for
from esper.leyline.rules import LifecycleRules
from esper.leyline.slots import Sites
from esper.nissa.callbacks import Callback, Callbacks
from esper.nissa.console import plain_console
from esper.tamiyo.policy import HostSpec, PolicyFactory
from esper.tamiyo.resolver import PolicyChoice, resolve_policy
from esper.tasks.loaders import loader_task
from esper.tasks.losses import Loss
from esper.tasks.metric import MetricFunction, users_metric
from esper.tasks.optimizers import NewOptimizer
from esper.tasks.task import Task
from esper.tolaria.length import Length, planned_length
from esper.tolaria.rate_trial import default_schedule
from esper.tolaria.settings import EpisodeSettings
from esper.tolaria.training_run import Schedule


def grow(
    model: nn.Module,
    train_loader: Iterable[Any],
    val_loader: Iterable[Any],
    *,
    test_loader: Iterable[Any] | None = None,
    epochs: float | None = None,
    minutes: float | None = None,
    policy: PolicyChoice = GrowConfig.policy,
    start_small: bool = GrowConfig.start_small,
    add_modules: bool = GrowConfig.add_modules,
    slots: Sequence[str] | None = None,
    episode_length: int | None = None,
    batches_per_step: int | Literal["auto"] | None = "auto",
    loss: Loss | None = None,
    metric: MetricFunction | None = None,
    higher_is_better: bool | None = None,
    optimizer: NewOptimizer | None = None,
    seed_optimizer: NewOptimizer | None = None,
    schedule: Schedule | None = None,
    precision: str | None = None,
    clip_grad_norm: float | None = None,
    restore_best: bool = GrowConfig.restore_best,
    checkpoint: str | os.PathLike[str] | None = None,
    budget: str = GrowConfig.budget,
    compare: bool | int = False,
    max_params: int | None = None,
    max_flops: float | None = None,
    seed: int = GrowConfig.seed,
    deterministic: bool = True,
    kernels: str = GrowConfig.kernels,
    trust: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    log_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> GrowthResult:
    """Train a copy of a model at the size that its budget pays for, from a part of it to more.

    An untrained model that is too big for the budget starts as a subnetwork, whose other blocks and
    channels wake if they are needed. Once it is whole, a policy may add new modules (seeds) to it.

    Args:
        model: The model to train, which is left unchanged. The copy trains on its device.
        train_loader: Batches of `(inputs, targets)`, or mappings with `labels`.
        val_loader: Batches of the same form, scored after every step. If they would outweigh a
            step's training, a fixed sample of them is.
        test_loader: Batches of the same form, scored once, at the end. The verdict uses it.
        epochs: The budget: what that many passes over `train_loader` cost the ungrown model. If no
            length is given, it is three epochs or 800 batches, whichever is more.
        minutes: The budget as wall time, with set-up and validation. Beside another length, it is
            a limit. With `compare`, each twin gets as much again.
        policy: `"pretrained"`, `"heuristic"`, `"random"`, `"never"`, a recipe's
            or a policy's file, a run's folder, or an object with a `decide` method.
        start_small: Let the policy start with a part of the model. Trained and frozen weights
            never go dormant. Of the named policies, `"pretrained"` and `"heuristic"` do this.
        add_modules: Let the policy add seeds. If false, the result keeps the model's architecture.
        slots: Names of submodules to grow on; by default an early, a mid and a late one.
        episode_length: The steps, and so the decisions and validations, among which the budget is
            divided; by default 25. If it is the only length given, a step has 32 batches.
        batches_per_step: The budget as the batches of one step; `None` is an epoch.
        loss: From the model's output and the targets, a batch's mean. By default it is
            cross-entropy, binary cross-entropy or the mean squared error, as the targets ask. If
            it has weights, a copy of them trains with the model.
        metric: From all the validation predictions and targets, a score; or a torchmetrics
            metric. It is recorded at each step, and picks the best weights and the winner.
        higher_is_better: The metric's direction, unless it has an attribute of that name.
        optimizer: From a list of the host's parameters, an optimizer. The list also has
            `named_parameters()`, to build groups by name. By default a short trial, which the
            budget pays for, chooses the learning rate of Esper's own.
        seed_optimizer: The same kind of function, for each seed's optimizer; by default AdamW.
        schedule: From the share of the budget that is spent, 0 to 1, a factor on every learning
            rate. By default it warms up, holds, and decays to 0.
        precision: `"32"`, `"bf16-mixed"` or `"16-mixed"`. By default it is that of the caller's
            `torch.autocast`, or else `"32"`.
        clip_grad_norm: The largest norm that the gradient may have.
        restore_best: Return the weights that validated best. If false, return the last.
        checkpoint: A folder for checkpoints. The same call goes on from them after a kill.
        budget: With `"compute"`, the budget is in FLOPs, so a grown model trains on fewer batches
            than the ungrown one. With `"batches"` it trains on as many, and its seeds cost extra.
        compare: Also train the model as it was given (its twin) for the same budget, and say which
            is better. A number runs that many pairs. Without a `test_loader`, half of `val_loader`
            is held back for this verdict.
        max_params: The most parameters that the whole model may have.
        max_flops: The most FLOPs that it may take for one example at inference.
        seed: The random seed, which fixes every random choice.
        deterministic: On a GPU, use only deterministic kernels. Others may be faster.
        kernels: With `"auto"`, a float32 CNN on a CPU runs on Esper's fused kernels if they can be
            built. `"fused"` refuses to train it without them, and `"torch"` uses PyTorch's.
        trust: The policy's `policy.network._target_`, if that is outside Esper.
        callbacks: Functions that are called with each step's `StepRecord`. If one raises
            `StopRun`, the run ends there.
        log_dir: Where to write curves for TensorBoard.
        quiet: Print nothing.

    Returns:
        The grown model, the record of its steps and, with `compare`, the verdict.
    """
    started = time.perf_counter()
    check_host(model)
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise ConfigError("grow trains in one process. In several, call esper.attach on each.")
    check_new_optimizer("optimizer", optimizer)
    check_new_optimizer("seed_optimizer", seed_optimizer)
    if schedule is not None and not callable(schedule):
        raise ConfigError(
            "schedule must be a function from the share of the budget that is spent to a factor "
            f"on the learning rate, such as lambda share: 1 - share; got {schedule!r}."
        )
    device = next(model.parameters()).device
    config = GrowConfig(
        episode_length=GrowConfig.episode_length if episode_length is None else episode_length,
        epochs=epochs,
        minutes=minutes,
        precision=_callers_precision(device) if precision is None else precision,
        clip_grad_norm=clip_grad_norm,
        restore_best=restore_best,
        seed=seed,
        max_params=max_params,
        deterministic=deterministic,
        budget=budget,
        max_flops=max_flops,
        compare=compare,
        start_small=start_small,
        add_modules=add_modules,
        kernels=kernels,
    )
    if batches_per_step != "auto":
        config.task = TaskConfig(batches_per_step=batches_per_step)
    if config.compare and isinstance(train_loader, Iterator):
        raise ConfigError(
            "With compare, train_loader must be one that can start again, as a DataLoader or a "
            "list can, so that the twin sees the same batches."
        )
    listeners = Callbacks(config.callbacks, callbacks)
    is_autocast = _callers_precision(device) != "32"  # then only training runs in that precision
    with (
        torch.autocast(device.type, enabled=False) if is_autocast else nullcontext(),
        torch.inference_mode(False),
        torch.enable_grad(),  # under a caller's `no_grad`, the model would learn nothing
    ):
        task = loader_task(
            model,
            train_loader,
            val_loader,
            test_loader=test_loader,
            holds_back=bool(config.compare),
            slots=slots,
            loss=loss,
            metric=users_metric(metric, higher_is_better),
        )
        length = length_of(task, config, episode_length is not None, batches_per_step != "auto")
        config.episode_length = length.steps
        training = Training(
            started, length, schedule or default_schedule, optimizer, seed_optimizer
        )
        chosen = policy_and_settings(policy, task.sites, config, trust)
        job = GrowthJob(task, chosen, config, training, plain_console(quiet))
        name = policy if isinstance(policy, str | os.PathLike) else type(policy).__name__
        call = asdict(config) | {"policy": str(name), "compare": bool(compare), "task": None}
        folder = full_path(checkpoint) if checkpoint else None
        with job.checkpointing(folder, call, _how_to_go_on, needs_disk=False):
            result = job.grow(full_path(log_dir) if log_dir else None, listeners)
            return job.with_verdict(result) if config.compare else result


def length_of(task: Task, config: GrowConfig, has_steps: bool, has_batches: bool) -> Length:
    """Return how long to train, from the user's epochs, minutes, steps or batches per step."""
    if (epochs := config.epochs) and has_batches:
        raise ConfigError("Both epochs and batches_per_step set the budget. Give one of them.")
    has_batches |= has_steps and not (epochs or config.minutes)
    per_step = config.task.batches_per_step if has_batches else None
    if has_batches and per_step is None:  # each step is an epoch
        epochs, has_steps = config.episode_length, True
    steps = config.episode_length if has_steps else None
    if length := planned_length(task, epochs, config.minutes, steps, per_step):
        return length
    raise ConfigError(
        "train_loader can be read only once, so it has no epochs. Give one that can start again, "
        "as a DataLoader or a list can, or give the budget as minutes= or batches_per_step=."
    )


def _callers_precision(device: torch.device) -> str:
    if device.type == "meta" or not torch.is_autocast_enabled(device.type):
        return "32"
    return "16-mixed" if torch.get_autocast_dtype(device.type) is torch.float16 else "bf16-mixed"


def _how_to_go_on(folder: Path) -> str:
    return f"call grow again with checkpoint={str(folder)!r}."


def check_new_optimizer(name: str, given: object) -> None:
    """Raise an error unless the argument is None or a function that builds an optimizer."""
    if given is not None and not callable(given):
        raise ConfigError(
            f"{name} must be a function of the parameters, since those do not exist yet: "
            "lambda parameters: torch.optim.SGD(parameters, lr=0.05)"
        )


def policy_and_settings(
    policy: PolicyChoice, sites: Sites, config: GrowConfig, trust: Sequence[str]
) -> tuple[PolicyFactory, EpisodeSettings]:
    """Return a constructor for the user's chosen module-adding policy, and the run's settings."""
    blueprints = tuple(blueprints_for(sites))
    rules = LifecycleRules(
        max_params=config.max_params, max_flops=config.max_flops, adds_modules=config.add_modules
    )
    resolved = resolve_policy(
        policy,
        HostSpec(sites, blueprints, config.episode_length, rules, budget=config.budget),
        trust,
    )
    brought = resolved.rules.blueprint_kwargs
    changed = {name: brought.get(name, {}) | own for name, own in config.blueprints.kwargs.items()}
    return resolved.factory, EpisodeSettings(
        config.episode_length,
        replace(resolved.rules, blueprint_kwargs=brought | changed),
        amp=PRECISIONS[config.precision],
        clip_grad_norm=config.clip_grad_norm,
        deterministic=config.deterministic,
        budget=config.budget,
    )
