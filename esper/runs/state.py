"""This module reads a run's folder to tell whether it is running, finished or failed."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from filelock import Timeout

from esper.config import TrainingConfig
from esper.errors import ConfigError, EsperError
from esper.leyline.events import RanOn, RoundRecord
from esper.runs.folder import (
    DUEL_FILE,
    FAILURE_FILE,
    STOPPED_FILE,
    holds_run,
    locked,
    read_note,
    read_whole_result,
)


@dataclass(frozen=True)
class RunState:
    """This class reports a saved run's status (such as finished or failed), config and history."""

    status: Literal["finished", "unfinished", "failed", "not started"]
    note: str = ""  # why it failed, or how far it got
    config: TrainingConfig | None = None  # None if it never began, or cannot be read
    history: list[RoundRecord] = field(default_factory=list)
    ran_on: RanOn | None = None

    @property
    def is_finished(self) -> bool:
        """Say whether the run completed all its PPO iterations, or a callback ended it."""
        return self.status == "finished"


def state_of(run_dir: Path) -> RunState:
    """Read whether the run in a folder has finished or failed, with its config and history."""
    failure = run_dir / FAILURE_FILE
    cause = (read_note(failure) or "it left no cause.") if failure.exists() else ""
    if not holds_run(run_dir):
        return RunState("failed" if cause else "not started", cause)
    try:
        config, history, ran_on = read_whole_result(run_dir)
    except ConfigError as error:
        return RunState("failed", str(error))
    finished = len(history) >= config.rounds
    if config.dual_ab:
        arms = [state_of(run_dir / name) for name in config.dual_ab.split("-vs-")]
        finished = (run_dir / DUEL_FILE).exists() and all(arm.is_finished for arm in arms)
        history = arms[0].history
    if finished or (history and (run_dir / STOPPED_FILE).exists()):  # stopped by a callback
        return RunState("finished", "", config, history, ran_on)
    note = cause or f"{len(history)} of {config.rounds} rounds"
    return RunState("failed" if cause else "unfinished", note, config, history, ran_on)


def is_running(run_dir: Path) -> bool:
    """Return whether a live process holds the lock on a run's folder."""
    if not holds_run(run_dir):
        return False
    try:
        with locked(run_dir):
            return False
    except EsperError as error:
        return isinstance(error.__context__, Timeout)
