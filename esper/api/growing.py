"""`esper.grow`, and the same on a task for `esper-grow`."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from torch import nn

from esper.api.grown import GrowthResult, growth_result
from esper.config import GrowConfig, HardwareConfig, TaskConfig
from esper.errors import ConfigError, EsperError
from esper.files import fresh_folder_name, full_path, write_json
from esper.kasmina.calls import Inputs
from esper.kasmina.model import check_host
from esper.kasmina.registry import BlueprintRegistry
from esper.leyline.growth import step_record
from esper.leyline.reports import Metrics
from esper.nissa.console import plain_console
from esper.nissa.growth import say_slots, watching_growth
from esper.run_folder import locked
from esper.simic.environment import Environment
from esper.simic.episodes import run_environments
from esper.simic.hardware import place
from esper.simic.policies import policy_by_choice
from esper.simic.seeding import Stream, derive
from esper.simic.world import EpisodeSpec, World
from esper.tasks.loaders import loader_task
from esper.tasks.objective import Loss
from esper.tasks.optimizers import NewOptimizer
from esper.tasks.registry import load_task
from esper.tasks.task import Task

GROWTH_FORMAT = 1
EXPORT_FILE, SAVED_FILE, GROWTH_FILE = "grown.pt2", "grown.pt", "growth.json"


def grow(
    model: nn.Module,
    train_loader: Iterable[Any],
    val_loader: Iterable[Any],
    *,
    policy: str | os.PathLike[str] = GrowConfig.policy,
    slots: Sequence[str] | None = None,
    episode_length: int = GrowConfig.episode_length,
    batches_per_step: int | None = TaskConfig.batches_per_step,
    loss: Loss | None = None,
    optimizer: NewOptimizer | None = None,
    seed_optimizer: NewOptimizer | None = None,
    max_params: int | None = None,
    seed: int = GrowConfig.seed,
    log_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,
) -> GrowthResult:
    """Train a copy of `model` while a policy grows seeds in it."""
    check_host(model)
    settings = TaskConfig(batches_per_step=batches_per_step)
    config = GrowConfig(os.fspath(policy), episode_length, seed, max_params, task=settings)
    for name, given in (("optimizer", optimizer), ("seed_optimizer", seed_optimizer)):
        check_new_optimizer(name, given)
    loaders, optimizers = (train_loader, val_loader), (optimizer, seed_optimizer)
    task = loader_task(model, loaders, settings, slots, loss, optimizers)
    environment = _prepare(task, config)
    logs = full_path(log_dir) if log_dir else None
    return _grow(environment, task.example[0], plain_console(quiet), logs)[0]


def grow_on_task(config: GrowConfig) -> None:
    """Grow the task's host, and write all that it takes to use the result."""
    folder, console = (
        full_path(config.out or f"outputs/{fresh_folder_name('grown')}"),
        plain_console(),
    )
    (device,) = place(HardwareConfig(devices=[config.device] if config.device else None), 1).devices
    task = load_task(config.task).to(torch.device(device))
    environment, files = _prepare(task, config, score_test=True), task.files_for_use()
    with locked(folder):
        for name in (EXPORT_FILE, SAVED_FILE, GROWTH_FILE, *files):
            if (folder / name).exists():
                raise EsperError(f"This would overwrite {folder / name}. Choose another out=.")
        result, scores = _grow(environment, task.example()[0], console, folder)
        result.model.cpu()  # so that the files open on any machine
        result.save(folder / SAVED_FILE)
        files[GROWTH_FILE] = {
            "format": GROWTH_FORMAT,
            "config": asdict(config),
            "measure": task.objective.measure,
            "slots": result.slots,
            **{name: asdict(score) for name, score in scores.items()},
            "history": [asdict(record) for record in result.history],
        }
        for name, content in files.items():
            write_json(folder / name, content)
        console.print(f"Wrote {result.export(folder / EXPORT_FILE)}")


def check_new_optimizer(name: str, given: object) -> None:
    if given is not None and not callable(given):
        raise ConfigError(
            f"{name} must be a function of the parameters, since those do not exist yet: "
            "lambda parameters: torch.optim.SGD(parameters, lr=0.05)"
        )


def _prepare(task: Task, config: GrowConfig, score_test: bool = False) -> Environment:
    policy, settings = policy_by_choice(config.policy, task.sites, config.episode_length)
    world = World(
        replace(settings, task=task.config), task, BlueprintRegistry.blueprints(task.topology)
    )
    seeds = (derive(config.seed, stream) for stream in (Stream.HOSTS, Stream.ENVIRONMENTS))
    spec = EpisodeSpec(next(seeds), next(seeds), policy, score_test)
    return Environment(world, spec, config.max_params)


def _grow(
    environment: Environment, example: Inputs, console: Console, log_dir: Path | None
) -> tuple[GrowthResult, dict[str, Metrics]]:
    task, gardener = environment.task, environment.gardener
    measure, host_params = task.objective.measure, environment.model.host_params
    with torch.random.fork_rng(devices=[]):  # a loader draws from the global stream
        before = environment.score(task.scoring("validation"))
    if not math.isfinite(before.loss):
        raise ConfigError("The loss is not finite even before training. Look for NaN in the data.")
    if task.summary:
        console.print(task.summary)
    say_slots({slot: site.submodule for slot, site in task.sites.items()}, console)
    with watching_growth(gardener.episode_length, measure, console, log_dir) as show:
        (trace,) = run_environments(
            [environment],
            streams=False,
            on_step=lambda: show(step_record(gardener.steps[-1], gardener.states[-1])),
        )
    if all(step.rolled_back for step in trace.steps):
        raise ConfigError("Training diverged in every step. Lower the learning rate.")
    after, seeds = trace.validation, ", ".join(f"{r.blueprint}@{r.slot}" for r in trace.grown)
    console.print(
        f"\nBefore: validation {measure.describe(before.quality)}, {host_params:,} parameters"
    )
    console.print(
        f"After:  validation {measure.describe(after.quality)}, {trace.params:,} parameters"
    )
    if trace.test:
        console.print(f"        test {measure.describe(trace.test.quality)}")
    console.print(f"Grew {seeds or 'nothing'}.")
    if after.quality < before.quality:
        console.print("warning: the model got worse. Try a lower learning rate.", style="yellow")
    scores = {"before": before, "after": after} | ({"test": trace.test} if trace.test else {})
    return growth_result(gardener, environment.model, example), scores
