"""This module reads and writes `sweep.json`, which lists a sweep's jobs before they start."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from esper.errors import ConfigError, note_once
from esper.files import check_format, full_path, write_json
from esper.runs.folder import (
    CHECKPOINTS_FOLDER,
    FAILURE_FILE,
    RESULT_FILE,
    holds_run,
    with_earlier_reading,
)

PLAN_FILE = "sweep.json"
PLAN_FORMAT = 2  # 1 has no `task.read_as`
SEARCH_RESULT_FILE = "optimization_results.yaml"  # Hydra writes it when a search ends


@dataclass(frozen=True)
class PlannedJob:
    """This class records one job of a sweep before it starts, so that a resume can run it."""

    overrides: list[str]
    config: dict[str, Any] | None  # None if its settings were refused
    refusal: str = ""


@dataclass(frozen=True)
class Search:
    """This class records an Optuna search, so that a resume can sample the same trials again."""

    base: dict[str, Any]  # the settings that every trial starts from
    space: list[str]  # as overrides
    options: dict[str, float]  # of `hydra.sweeper`


@dataclass(frozen=True)
class SweepPlan:
    """This class is the content of `sweep.json`: a sweep's jobs, or the search that draws them."""

    jobs: Mapping[str, PlannedJob] = field(default_factory=dict)  # by folder, below the sweep's
    search: Search | None = None
    launcher: str | None = None  # its class's name, for messages only; None is Hydra's default


def holds_sweep(folder: Path) -> bool:
    """Say whether `folder` is the output of a hyperparameter sweep, rather than of a single run."""
    marked = any(
        (folder / name).is_file() for name in (PLAN_FILE, SEARCH_RESULT_FILE, "multirun.yaml")
    )
    return marked and not holds_run(folder)


def read_plan(folder: Path) -> SweepPlan:
    """Read a sweep's planned jobs from `sweep.json`, or return an empty plan without that file."""
    path = folder / PLAN_FILE
    if not path.is_file():
        return SweepPlan()
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], PLAN_FORMAT, path)
        jobs = {name: PlannedJob(**job) for name, job in stored["jobs"].items()}
        search = stored["search"] and Search(**stored["search"])
        if stored["format"] == 1:  # its jobs that have yet to begin get the data of the others
            for settings in [job.config for job in jobs.values()] + [search and search.base]:
                if settings:
                    settings.update(with_earlier_reading(settings))
        plan = SweepPlan(jobs, search, stored.get("launcher"))
    except (UnicodeError, json.JSONDecodeError, KeyError, TypeError, AttributeError):
        raise ConfigError(
            f"{path} is damaged. Restore it, or delete it to keep to the jobs that have begun."
        ) from None
    for name in plan.jobs:
        if not full_path(folder / name).is_relative_to(full_path(folder)):
            raise ConfigError(f"{path} has a job outside the sweep's folder: {name}.")
    return plan


def write_plan(folder: Path, plan: SweepPlan) -> None:
    """Write a sweep's list of jobs to `sweep.json`, creating the folder if need be."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / PLAN_FILE, {"format": PLAN_FORMAT, **asdict(plan)})


def run_folders(root: Path) -> list[Path]:
    """Return the folder of every run below `root`, even runs that failed or have yet to start."""
    begun = {path.parent for name in (RESULT_FILE, FAILURE_FILE) for path in root.rglob(name)}
    begun |= {path.parent for path in root.rglob(CHECKPOINTS_FOLDER) if holds_run(path.parent)}
    planned: set[Path] = set()
    for sweep in (path.parent for path in root.rglob(PLAN_FILE)):
        try:
            planned |= {sweep / name for name in read_plan(sweep).jobs}
        except ConfigError as error:
            note_once(f"warning: {error}")
    return sorted(begun | planned)


def job_folders(sweep: Path) -> list[Path]:
    """Return the folders of a sweep's jobs, counting the two runs of an A/B job as one."""
    folders = set(run_folders(sweep))
    return sorted(folder for folder in folders if folder.parent not in folders)
