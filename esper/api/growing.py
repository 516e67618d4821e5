"""`esper.grow`: one episode, on the user's model and loaders."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rich.console import Console
from torch import nn

from esper.api.comparing import with_verdict
from esper.api.grown import GrowthResult, growth_result
from esper.config import GrowConfig, TaskConfig
from esper.errors import ConfigError
from esper.files import full_path
from esper.kasmina.copies import copy_of
from esper.kasmina.model import check_host
from esper.kasmina.registry import blueprints_for
from esper.leyline.growth import step_record
from esper.leyline.reports import Metrics
from esper.leyline.rules import LifecycleRules
from esper.leyline.slots import Sites
from esper.leyline.traces import EpisodeTrace
from esper.nissa.callbacks import Callback, Callbacks
from esper.nissa.console import plain_console
from esper.nissa.growth import say_outcome, say_slots, watching_growth
from esper.seeding import RngSeeds
from esper.tamiyo.policy import HostSpec, PolicyFactory
from esper.tamiyo.resolver import PolicyChoice, resolve_policy
from esper.tasks.loaders import loader_task
from esper.tasks.losses import Loss
from esper.tasks.metric import MetricFunction, users_metric
from esper.tasks.optimizers import NewOptimizer
from esper.tasks.task import Task
from esper.tolaria.episode import Episode
from esper.tolaria.settings import EpisodeSettings
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec


def grow(
    model: nn.Module,
    train_loader: Iterable[Any],
    val_loader: Iterable[Any],
    *,
    policy: PolicyChoice = GrowConfig.policy,
    slots: Sequence[str] | None = None,
    episode_length: int = GrowConfig.episode_length,
    batches_per_step: int | None = TaskConfig.batches_per_step,
    loss: Loss | None = None,
    metric: MetricFunction | None = None,
    higher_is_better: bool | None = None,
    optimizer: NewOptimizer | None = None,
    seed_optimizer: NewOptimizer | None = None,
    budget: str = GrowConfig.budget,
    compare: bool | int = False,
    max_params: int | None = None,
    max_flops: float | None = None,
    seed: int = GrowConfig.seed,
    deterministic: bool = True,
    trust: Sequence[str] = (),
    callbacks: Sequence[Callback] = (),
    log_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> GrowthResult:
    """Train a copy of a model while a policy grows seeds in it.

    Args:
        model: It is left as it is. The copy trains on its device.
        train_loader: Batches of `(inputs, targets)`, or mappings with `labels`.
        val_loader: The same, scored after every step.
        policy: `"pretrained"`, `"pretrained-0.1"`, `"heuristic"`, `"random"`, `"never"`, a recipe's
            or a policy's file, a run's folder, or an object with a `decide` method.
        slots: Names of submodules to grow on; by default an early, a mid and a late one.
        episode_length: Steps, and so decisions.
        batches_per_step: Batches in a step; `None` is an epoch.
        loss: From the model's output and the targets, a batch's mean. By default it is
            cross-entropy, binary cross-entropy or the mean squared error, as the targets ask.
        metric: From all the validation predictions and targets, a score; or a torchmetrics
            metric. It is recorded at each step, and decides the verdict.
        higher_is_better: The metric's direction, unless it has an attribute of that name.
        optimizer: From a list of the host's parameters, an optimizer; by default AdamW. The
            list also has `named_parameters()`, to build groups by name.
        seed_optimizer: The same, for each seed.
        budget: With `"compute"`, a step costs what its batches cost the ungrown model, so a grown
            one trains on fewer. With `"batches"` it trains on them all, and its seeds cost extra.
        compare: Also train the ungrown twin for the same compute, and say which is better. A
            number runs that many pairs, with `seed`, `seed + 1` and so on.
        max_params: The most parameters that the whole model may have.
        max_flops: The most FLOPs that it may take for one example at inference.
        seed: Fixes every random choice.
        deterministic: On a GPU, use only kernels that repeat. Others may be faster.
        trust: The policy's `policy.network._target_`, if that is outside Esper.
        callbacks: Functions that are called with each step's `StepRecord`. If one raises
            `StopRun`, the model is returned as it then is.
        log_dir: Where to write curves for TensorBoard.
        quiet: Print nothing.

    Returns:
        The grown model, the record of its steps and, with `compare`, the verdict.
    """
    check_host(model)
    if any(isinstance(each, nn.parallel.DistributedDataParallel) for each in model.modules()):
        raise ConfigError("grow trains in one process. In several, call esper.attach on each.")
    check_new_optimizer("optimizer", optimizer)
    check_new_optimizer("seed_optimizer", seed_optimizer)
    config = GrowConfig(
        episode_length=episode_length,
        seed=seed,
        max_params=max_params,
        deterministic=deterministic,
        budget=budget,
        max_flops=max_flops,
        compare=compare,
    )
    if config.compare and isinstance(train_loader, Iterator):
        raise ConfigError(
            "With compare, train_loader must be one that can start again, as a DataLoader or a "
            "list can, so that the twin sees the same batches."
        )
    config.task = TaskConfig(batches_per_step=batches_per_step)
    listeners = Callbacks(config.callbacks, callbacks)
    loaders, optimizers = (train_loader, val_loader), (optimizer, seed_optimizer)
    own_metric = users_metric(metric, higher_is_better)
    task = loader_task(model, loaders, config.task, slots, loss, optimizers, own_metric)
    untouched = copy_of(task.model) if config.compare else None
    episode = new_episode(task, policy, config, trust)
    initial = episode.state.signals.metrics
    before = Metrics(initial.val_loss, initial.val_quality, initial.val_metric)
    console = plain_console(quiet)
    play(episode, before, console, full_path(log_dir) if log_dir else None, listeners)
    result = result_of(episode)
    if untouched is None:
        return result
    return with_verdict(
        result, episode, config, lambda: replace(task, model=copy_of(untouched)), console
    )


def result_of(episode: Episode) -> GrowthResult:
    task, objective = episode.setup.task, episode.setup.task.objective
    grown = episode.controller, episode.model.host, task.example_inputs
    return growth_result(*grown, objective.measure, metric=objective.metric_name)


def check_new_optimizer(name: str, given: object) -> None:
    if given is not None and not callable(given):
        raise ConfigError(
            f"{name} must be a function of the parameters, since those do not exist yet: "
            "lambda parameters: torch.optim.SGD(parameters, lr=0.05)"
        )


def policy_and_settings(
    policy: PolicyChoice, sites: Sites, config: GrowConfig, trust: Sequence[str]
) -> tuple[PolicyFactory, EpisodeSettings]:
    blueprints = tuple(blueprints_for(sites))
    rules = LifecycleRules(max_params=config.max_params, max_flops=config.max_flops)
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
        deterministic=config.deterministic,
        budget=config.budget,
    )


def new_episode(
    task: Task,
    policy: PolicyChoice,
    config: GrowConfig,
    trust: Sequence[str],
    score_test: bool = False,
) -> Episode:
    factory, settings = policy_and_settings(policy, task.sites, config, trust)
    setup = EpisodeSetup(task, blueprints_for(task.sites), settings)
    return Episode(setup, EpisodeSpec(RngSeeds.for_growing(config.seed), factory, score_test))


def play(
    episode: Episode, before: Metrics, console: Console, log_dir: Path | None, callbacks: Callbacks
) -> EpisodeTrace:
    """Run it to its end, or until a callback stops it, and tell its owner how it goes."""
    task, controller = episode.setup.task, episode.controller
    if not math.isfinite(before.loss):
        raise ConfigError("The loss is not finite even before training. Look for NaN in the data.")
    if about := task.describe(episode.state.signals.initial_loss):
        console.print(about)
    say_slots(task.sites, console)
    measure, metric = task.objective.measure, task.objective.metric_name
    with watching_growth(controller.settings.length, measure, metric, console, log_dir) as show:
        while not (episode.done or callbacks.stop_reason):
            state = episode.step()
            show(record := step_record(controller.steps[-1], state))
            callbacks(record)
    if not episode.done:
        console.print(
            f"A callback stopped it after step {record.step + 1}: {callbacks.stop_reason}"
        )
    if all(step.rolled_back for step in controller.steps):
        raise ConfigError("Training diverged in every step. Lower the learning rate.")
    trace = episode.trace()
    episode.model.stop_growing()
    say_outcome(before, trace, metric, console)
    return trace
