"""`resume=SWEEP_DIR`: every job that has not finished goes on, or begins."""

import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from esper.cli.account import Sweep, accounting_for
from esper.cli.arguments import quoted
from esper.cli.jobs import Invocation, finish_job, launch
from esper.cli.searches import search_arguments, trial_of
from esper.cli.sweeps import require_plugin
from esper.config import TrainingConfig
from esper.config.training import check_plugins
from esper.errors import note
from esper.leyline.events import final_gain
from esper.run_state import state_of
from esper.sweep_plan import (
    PLAN_FILE,
    SEARCH_RESULT_FILE,
    PlannedJob,
    Search,
    SweepPlan,
    job_folders,
    read_plan,
)

_LAUNCHERS_FOLDER = ".resumed"  # for what Hydra writes, which must not replace the sweep's own


def finish_sweep(
    folder: Path,
    check: Callable[[TrainingConfig, Path], None],
    changes: dict[str, Any],
    invocation: Invocation,
    for_hydra: list[str],
) -> None:
    """As a new sweep over the jobs that are left, so any launcher can run it."""
    plan = read_plan(folder)
    left = _jobs_left(folder, plan, changes.get("rounds"))
    search = plan.search if left or not (folder / SEARCH_RESULT_FILE).exists() else None
    stored = {run_dir: job.config for run_dir, job in left.items() if job.config}
    stored |= {folder: search.base} if search else {}
    for run_dir, values in stored.items():  # refused here, a slip marks no job as failed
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
        with accounting_for(Sweep(lambda _: [], invocation.unsaved)):
            launch([*search_arguments(search, folder), *for_hydra], partial(by_search, search))
    elif left:
        where = f"hydra.sweep.dir={quoted(folder / _LAUNCHERS_FOLDER)}", "hydra.sweep.subdir=."
        names = (quoted(re.sub(r"[^\w=,.+-]", "_", job.name)) for job in left)  # for Hydra to show
        with accounting_for(Sweep(lambda _: list(left), invocation.unsaved, folder)):
            launch([*where, f"resume={','.join(names)}", *for_hydra], by_number)


def _jobs_left(folder: Path, plan: SweepPlan, rounds: int | None) -> Mapping[Path, PlannedJob]:
    """A job that has begun is known by its own folder, and any other by the plan."""
    planned = {folder / name: job for name, job in plan.jobs.items()}
    left = {}
    for run_dir in job_folders(folder):
        state = state_of(run_dir)
        if state.config is None:
            left[run_dir] = planned.get(run_dir, PlannedJob([], None, state.note))
        elif not state.is_finished or (rounds or 0) > state.config.rounds:
            left[run_dir] = PlannedJob([], state.config.to_dict())
    return left
