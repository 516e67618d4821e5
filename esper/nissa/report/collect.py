"""Finds the runs under a folder, and groups those that differ only in their seed."""

import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from esper.config import flattened, with_key_names
from esper.errors import ConfigError
from esper.leyline.events import RoundRecord, final_gain, last_rounds
from esper.nissa.intervals import Estimate, estimate
from esper.run_folder import FAILURE_FILE, RESULT_FILE, holds_run, read_result

# These decide where a run went on, not what it was.
_IGNORED = (
    "seed",
    "hardware.workers",
    "hardware.address",
    "hardware.hang_seconds",
    "task.data_dir",
)


@dataclass
class FoundRun:
    name: str
    folder: Path
    status: str  # finished, unfinished or failed
    note: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # empty if it never started
    history: list[RoundRecord] = field(default_factory=list)

    def figure(self, name: str) -> float | None:
        """The mean of `gain`, `quality` or `params` over the last rounds."""
        last = last_rounds(self.history)
        return fmean(getattr(record, name) for record in last) if last else None


@dataclass
class Group:
    swept: dict[str, Any]  # its values of the keys in which the groups differ
    runs: list[FoundRun]

    @property
    def label(self) -> str:
        if not self.runs[0].settings:
            return self.runs[0].name
        return " ".join(f"{key}={value}" for key, value in self.swept.items()) or "all runs"

    @cached_property
    def finished(self) -> list[FoundRun]:
        """Only these count: an unfinished run's gain is that of an earlier policy."""
        return [run for run in self.runs if run.status == "finished"]

    def figure(self, name: str) -> float | None:
        return fmean(run.figure(name) or 0 for run in self.finished) if self.finished else None

    @property
    def interval(self) -> Estimate | None:
        """Over the seeds, if there are two or more. Repeats of a seed are one sample."""
        gains = {run.settings["seed"]: final_gain(run.history) for run in self.finished}
        return estimate(list(gains.values())) if len(gains) > 1 else None


def find_groups(root: Path) -> list[Group]:
    """The best mean gain first, and groups with no finished run last."""
    folders = {path.parent for name in (RESULT_FILE, FAILURE_FILE) for path in root.rglob(name)}
    runs = [_read(folder, root) for folder in sorted(folders)]
    runs = [run for run in runs if not run.settings.get("dual_ab")]  # its two arms are the runs
    if not runs:
        raise ConfigError(f"There are no runs in {root}. Name a folder that esper-train wrote.")
    started = [run.settings for run in runs if run.settings]
    keys = [key for key in (started or [{}])[0] if key not in _IGNORED]
    swept = [key for key in keys if any(each[key] != started[0][key] for each in started)]
    groups: dict[str, Group] = {}
    for run in runs:
        values = {key: run.settings[key] for key in swept} if run.settings else {}
        identity = json.dumps(values if run.settings else run.name)
        groups.setdefault(identity, Group(values, [])).runs.append(run)
    return sorted(groups.values(), key=lambda g: (not g.finished, -(g.figure("gain") or 0)))


def _read(folder: Path, root: Path) -> FoundRun:
    name = folder.resolve().name if folder == root else folder.relative_to(root).as_posix()
    run = FoundRun(name, folder, "failed")
    if (folder / FAILURE_FILE).exists():
        run.note = (folder / FAILURE_FILE).read_text("utf-8", "replace").strip()
    if holds_run(folder):
        try:
            config, run.history = read_result(folder)
        except ConfigError as error:
            run.note = str(error)
            return run
        run.settings = flattened(with_key_names(config))
        if len(run.history) >= config.n_episodes:
            run.status = "finished"
        elif not run.note:
            run.status, run.note = "unfinished", f"{len(run.history)} of {config.n_episodes} rounds"
    return run
