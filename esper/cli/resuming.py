"""This module resumes an interrupted run, or a sweep's unfinished jobs, for `resume=`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

import esper
from esper.cli.arguments import named_targets, quoted, require_plugin
from esper.cli.config_files import ConfigRequest, stored_values
from esper.cli.jobs import Invocation, finish_job, is_for_launcher, launch
from esper.cli.settings import layered_values, load_plugins, typed_values
from esper.cli.sweeps import Sweep, reporting_unfinished_jobs, search_arguments, trial_of
from esper.config import TrainingConfig, flattened
from esper.config.presets import plain
from esper.config.training import check_plugins
from esper.errors import ConfigError, note
from esper.files import full_path
from esper.leyline.events import final_gain
from esper.runs.folder import read_result
from esper.runs.provenance import launched_by
from esper.runs.state import state_of
from esper.runs.sweep_plan import (
    PLAN_FILE,
    SEARCH_RESULT_FILE,
    PlannedJob,
    Search,
    SweepPlan,
    holds_sweep,
    job_folders,
    read_plan,
)

# Each of these sets every key, so a resume compares all of them with the run's.
_WHOLE_CONFIGS = ("preset=", "experiment=", "config_json=", "config_file=")
_LAUNCHERS_FOLDER = ".resumed"  # Hydra writes here, so that the sweep's own files survive


def resume_from_command(request: ConfigRequest, invocation: Invocation) -> None:
    """Resume the run or sweep that `resume=` names, refusing settings that differ from its own."""
    composed = plain(request.compose())
    load_plugins(composed["plugins"])
    folder = full_path(composed["resume"])
    launcher = [*filter(is_for_launcher, request.overrides)]
    for each in [*request.flags, *request.overrides]:
        is_hydras = each in request.flags or each.lstrip("+").startswith(("hydra", "sweeper="))
        if is_hydras and not (each in launcher and holds_sweep(folder)):
            raise ConfigError(f"resume goes on in the run's own folder, and takes no {each}.")
    asked, changes = _requested_settings(request, composed)
    invocation = replace(
        invocation,
        plugins=f"{invocation.plugins or ''},{composed['plugins'] or ''}",
        trust=[*invocation.trust, *named_targets(composed)],
    )
    if holds_sweep(folder):
        flags = replace(request, name="config").flags_for_hydra()
        finish_sweep(
            folder, partial(_refuse_changes, asked), changes, invocation, [*launcher, *flags]
        )
        return
    _refuse_changes(asked, read_result(folder)[0], folder)
    with launched_by(invocation.words):
        esper.resume(folder, **changes, trust=invocation.trust)


def _requested_settings(
    request: ConfigRequest, composed: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a resume's settings in two dicts: those that must match the saved run, and changes."""
    overrides = request.overrides
    typed = typed_values(composed, overrides)
    del typed["resume"]
    changes: dict[str, Any] = {k: typed.pop(k) for k in ("rounds", "hardware") if k in typed}
    if request.name == "config" and not any(each.startswith(_WHOLE_CONFIGS) for each in overrides):
        return typed, changes
    asked = layered_values(composed, overrides)
    del asked["required_plugins"]  # a run fills them in
    from_json = stored_values(composed["config_json"]) if composed["config_json"] else {}
    return asked, changes | {key: asked[key] for key in ("rounds", "hardware") if key in from_json}


def _refuse_changes(asked: dict[str, Any], config: TrainingConfig, run_dir: Path) -> None:
    saved = flattened(asdict(config)) | {"chunk_length": config.chunk_length}
    built_in = {f"{part.prefix}_target_": part.built_in for part in config.parts}
    when_unset = {**built_in, "task.read_as": config.task.read_as}
    for name, given in flattened(asked).items():
        value = when_unset.get(name) if given is None else given
        if value != saved.get(name) and not name.startswith(("rounds", "hardware.")):
            raise ConfigError(
                f"{name}={value} conflicts with {saved.get(name)} in "
                f"{run_dir}. A resume may change only rounds and hardware."
            )


def finish_sweep(
    folder: Path,
    check: Callable[[TrainingConfig, Path], None],
    changes: dict[str, Any],
    invocation: Invocation,
    for_hydra: list[str],
) -> None:
    """Run a sweep's unfinished jobs as a new sweep, so that any launcher can run them."""
    plan = read_plan(folder)
    left = _jobs_left(folder, plan, changes.get("rounds"))
    search = plan.search if left or not (folder / SEARCH_RESULT_FILE).exists() else None
    stored = {run_dir: job.config for run_dir, job in left.items() if job.config}
    stored |= {folder: search.base} if search else {}
    for run_dir, values in stored.items():  # check first, so that a typo marks no job as failed
        config = TrainingConfig.from_dict(values)
        check(config, run_dir)
        config.check_trusted(invocation.trust)
        check_plugins(config)
    total = len(job_folders(folder))
    note(f"{total - len(left)} of the sweep's {total} jobs have finished.")
    if not (plan.jobs or plan.search):
        note(f"Only those that have begun are known, since no {PLAN_FILE} lists the others.")
    if (left or search) and plan.launcher and not any("launcher=" in each for each in for_hydra):
        note(f"It began with {plan.launcher}. With no launcher=, its jobs run here, in turn.")
    jobs = list(left.items())

    def by_number(_: DictConfig) -> float:
        return finish_job(*jobs[HydraConfig.get().job.num], changes, invocation)

    def by_search(search: Search, composed: DictConfig) -> float:
        runtime = HydraConfig.get()
        run_dir = Path(runtime.runtime.output_dir)
        if run_dir not in left and (state := state_of(run_dir)).is_finished:
            return final_gain(state.history)
        trial = trial_of(search, composed, list(runtime.overrides.task))
        return finish_job(run_dir, trial, changes, invocation)

    for_hydra = ["hydra.mode=MULTIRUN", *for_hydra]
    if search:
        require_plugin("sweeper", "optuna")
        with reporting_unfinished_jobs(Sweep(lambda _: [], invocation.unsaved)):
            launch([*search_arguments(search, folder), *for_hydra], partial(by_search, search))
    elif left:
        where = f"hydra.sweep.dir={quoted(folder / _LAUNCHERS_FOLDER)}", "hydra.sweep.subdir=."
        names = (quoted(re.sub(r"[^\w=,.+-]", "_", job.name)) for job in left)  # for Hydra to show
        with reporting_unfinished_jobs(Sweep(lambda _: list(left), invocation.unsaved, folder)):
            launch([*where, f"resume={','.join(names)}", *for_hydra], by_number)


def _jobs_left(folder: Path, plan: SweepPlan, rounds: int | None) -> Mapping[Path, PlannedJob]:
    """Return a sweep's unfinished jobs by folder, each with the settings to run it with."""
    planned = {folder / name: job for name, job in plan.jobs.items()}
    left = {}
    for run_dir in job_folders(folder):
        state = state_of(run_dir)
        if state.config is None:
            left[run_dir] = planned.get(run_dir, PlannedJob([], None, state.note))
        elif not state.is_finished or (rounds or 0) > state.config.rounds:
            left[run_dir] = PlannedJob([], state.config.to_dict())
    return left
