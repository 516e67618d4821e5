"""This module implements `esper-grow`: it trains a task's model, adding modules, and saves it."""

import pkgutil
import shutil
import time
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from esper.api.grow import length_of, policy_and_settings
from esper.api.growth_job import GrowthJob, Training
from esper.api.growth_result import GrowthResult
from esper.config import GrowConfig, HardwareConfig, PolicyConfig, TaskConfig, flattened
from esper.config.presets import options, read_option
from esper.errors import ConfigError, EsperError, shell_word, users_code
from esper.files import fresh_folder_name, full_path, write_json
from esper.leyline.reports import Metrics
from esper.nissa.callbacks import Callbacks
from esper.nissa.console import plain_console
from esper.runs.folder import locked
from esper.simic.scenario import check_blueprint_settings
from esper.tamiyo.resolver import check_policy_name
from esper.tasks.fingerprint import fingerprint
from esper.tasks.registry import load_task
from esper.tolaria.checkpoints import read_call
from esper.tolaria.rate_trial import default_schedule
from esper.tolaria.training_run import Schedule
from esper.workers.memory import Workload, check_memory
from esper.workers.placement import place

GROWTH_FORMAT = 3  # format 2 has no `best_step`; 1 also has fewer settings, and no FLOPs
GROWTH_FILE, MODEL_FILES = "growth.json", ("grown.pt", "grown.pt2", "ungrown.pt", "ungrown.pt2")
CHECKPOINT_FOLDER = "checkpoint"  # it is there for as long as the run is unfinished
OPTIMIZER_KEYS = {"task.optimizer", "task.lr", "task.momentum", "task.weight_decay"}
LENGTH_KEYS = "episode_length", "task.batches_per_step"
MAY_CHANGE = "out", "trust", "device"  # when a run is resumed


def grow_on_task(config: GrowConfig, typed: Collection[str] = ()) -> None:
    """Train the task's model while a policy adds modules, and save or resume in `config.out`.

    `typed` are the keys on the command line. They count as chosen even at their usual values.
    """
    started, chosen = time.perf_counter(), _chosen_keys(config, typed)
    folder = full_path(config.out or f"outputs/{fresh_folder_name('grown')}")
    (device,) = place(HardwareConfig(devices=[config.device] if config.device else None), 1).devices
    check_policy_name(config.policy)
    check_blueprint_settings(config.blueprints.kwargs)
    if config.task.class_counts or config.task.dataset == "recorded":
        raise ConfigError(
            "This task draws a problem for each group of esper-train, and esper-grow needs one. "
            "Name another task, or set task.class_counts=null."
        )
    schedule, callbacks = _schedule(config.schedule), Callbacks(config.callbacks)
    settings = {key: value for key, value in asdict(config).items() if key != "trust"}
    task, console = load_task(config.task), plain_console()
    check_memory(task, HardwareConfig(devices=[device], workers=1), Workload(envs=1, episodes=1))
    call = {key: value for key, value in settings.items() if key not in MAY_CHANGE}
    call |= {"chosen": sorted(chosen), "examples": fingerprint(task)}
    task = task.to(torch.device(device))
    length = length_of(task, config, *(key in chosen for key in LENGTH_KEYS))
    config = replace(config, episode_length=length.steps)
    optimizer = task.seed_optimizer() if chosen & OPTIMIZER_KEYS else None
    own = config.policy_kwargs
    policy = PolicyConfig(config.policy, kwargs=own) if own else config.policy
    job = GrowthJob(
        task,
        policy_and_settings(policy, task.sites, config, config.trust),
        config,
        Training(started, length, schedule, optimizer, optimizer),
        console,
    )
    files, checkpoints = task.files_for_use(), folder / CHECKPOINT_FOLDER
    with locked(folder):
        if earlier := read_call(checkpoints):
            _check_same_examples(call, earlier, folder)
        for name in () if earlier else (*MODEL_FILES, GROWTH_FILE, *files):
            if (folder / name).exists():
                raise EsperError(f"This would overwrite {folder / name}. Choose another out=.")
        with job.checkpointing(checkpoints, call, _how_to_go_on, needs_disk=True):
            result = job.grow(folder, callbacks)
            scores = {"before": job.before, "after": job.after, "test": result.test}
            growth = {
                "format": GROWTH_FORMAT,
                "config": settings,
                "measure": task.objective.measure,
                "slots": result.slots,
                **{name: _recorded(score) for name, score in scores.items() if score},
                "best_step": result.best_step,
                "history": [asdict(record) for record in result.history],
            }
            for name, content in (files | {GROWTH_FILE: growth}).items():
                write_json(folder / name, content)
            console.print(f"Wrote {_write_model(result, folder / 'grown.pt')}")
            if config.compare:
                result.model.to(task.device)
                result = job.with_verdict(result)
                assert result.comparison
                write_json(
                    folder / GROWTH_FILE, growth | {"comparison": result.comparison.to_dict()}
                )
            if result.best.host is not result.model.host:
                kept = _write_model(replace(result, model=result.best), folder / "ungrown.pt")
                console.print(f"The one to keep is {kept}")
        shutil.rmtree(checkpoints)


def resume_on_task(folder: Path, changes: Mapping[str, Any]) -> None:
    """Resume the `esper-grow` run saved in a folder, with any new `trust` and `device` settings."""
    if not (call := read_call(folder / CHECKPOINT_FOLDER)):
        if not (folder / GROWTH_FILE).exists():
            raise ConfigError(f"{folder} has no checkpoint. Name a folder that esper-grow wrote.")
        plain_console().print(f"The run in {folder} is finished.")
        return
    stored = {key: call[key] for key in asdict(GrowConfig()) if key not in MAY_CHANGE}
    config = GrowConfig.build(stored | {"out": folder, **changes})
    config.task.host.check_trusted(config.trust)
    if config.schedule and config.schedule not in config.trust:
        raise ConfigError(
            f"The saved settings have schedule={config.schedule}, and Esper imports no code on a "
            f"file's word. If you trust it, add trust={config.schedule}."
        )
    grow_on_task(config, call["chosen"])


def _check_same_examples(call: Mapping[str, Any], earlier: Mapping[str, Any], folder: Path) -> None:
    """Refuse to resume on data that the same settings now load otherwise."""
    if call["task"] == earlier.get("task") and call["examples"] != earlier.get("examples"):
        raise ConfigError(
            f"The run in {folder} began on other splits or inputs than its data gives now. "
            "Put the files back, or choose another out=."
        )


def _chosen_keys(config: GrowConfig, typed: Collection[str]) -> set[str]:
    """Return the keys of the training-length and optimizer settings that the user has set."""
    dataset = config.task.dataset
    task = TaskConfig.build(read_option("task", dataset) if dataset in options("task") else {})
    own, usual = flattened(asdict(config)), flattened(asdict(GrowConfig(task=task)))
    return {
        key for key in (*LENGTH_KEYS, *OPTIMIZER_KEYS) if key in typed or own[key] != usual[key]
    }


def _schedule(name: str | None) -> Schedule:
    with users_code(f"Cannot use schedule={name}", "It must name a function of one number."):
        schedule: Schedule = pkgutil.resolve_name(name) if name else default_schedule
        float(schedule(0.5))
    return schedule


def _how_to_go_on(checkpoints: Path) -> str:
    return f"run: esper-grow {shell_word(f'resume={checkpoints.parent}')}"


def _recorded(score: Metrics) -> dict[str, float]:
    return {name: value for name, value in asdict(score).items() if value is not None}


def _write_model(result: GrowthResult, path: Path) -> Path:
    """Save a model's weights and its `torch.export` program, and return the program's path."""
    result.model.cpu()  # so that the weights open on any machine
    result.save(path)
    return result.export(path.with_suffix(".pt2"))
