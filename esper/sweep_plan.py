"""`sweep.json`: every job that a sweep means to run, written before the first one starts."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from esper.errors import ConfigError, note_once
from esper.files import check_format, full_path, write_json
from esper.run_folder import CHECKPOINTS_FOLDER, FAILURE_FILE, RESULT_FILE, holds_run

PLAN_FILE = "sweep.json"
PLAN_FORMAT = 1
SEARCH_RESULT_FILE = "optimization_results.yaml"  # Hydra writes it, and `multirun.yaml`


@dataclass(frozen=True)
class PlannedJob:
    overrides: list[str]
    config: dict[str, Any] | None  # None if its settings were refused
    refusal: str = ""


@dataclass(frozen=True)
class Search:
    """Its jobs are not known beforehand, but can be drawn again from this."""

    base: dict[str, Any]  # the settings that every trial starts from
    space: list[str]  # as overrides
    options: dict[str, float]  # of `hydra.sweeper`


@dataclass(frozen=True)
class SweepPlan:
    jobs: Mapping[str, PlannedJob] = field(default_factory=dict)  # by folder, below the sweep's
    search: Search | None = None
    launcher: str | None = None  # its class, unless it is Hydra's own; to tell, never to import


def holds_sweep(folder: Path) -> bool:
    marked = any(
        (folder / name).is_file() for name in (PLAN_FILE, SEARCH_RESULT_FILE, "multirun.yaml")
    )
    return marked and not holds_run(folder)


def read_plan(folder: Path) -> SweepPlan:
    """Empty for a sweep that has none."""
    path = folder / PLAN_FILE
    if not path.is_file():
        return SweepPlan()
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], PLAN_FORMAT, path)
        jobs = {name: PlannedJob(**job) for name, job in stored["jobs"].items()}
        search = stored["search"] and Search(**stored["search"])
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
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / PLAN_FILE, {"format": PLAN_FORMAT, **asdict(plan)})


def run_folders(root: Path) -> list[Path]:
    """Every run below `root`: begun, refused, or as yet only planned."""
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
    """As `run_folders`, but a job with `dual_ab` stands for its arms."""
    folders = set(run_folders(sweep))
    return sorted(folder for folder in folders if folder.parent not in folders)
