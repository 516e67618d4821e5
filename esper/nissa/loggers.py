"""This module sends a run's events to the experiment tracker that `logger=` names."""

import os
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

from esper.config import flattened
from esper.files import write_atomically
from esper.leyline.events import (
    Anomaly,
    Event,
    RoundFinished,
    RoundRecord,
    RunFinished,
    RunStarted,
    final_gain,
)
from esper.nissa.scalars import OBJECTIVE, round_scalars
from esper.runs.folder import read_note

# Named and not imported, since each needs an extra.
TRACKERS = {
    "wandb": "esper.integrations.wandb:WandbRun",
    "mlflow": "esper.integrations.mlflow:MlflowRun",
}
# Turn the trackers' own telemetry off, unless the user has set these. They are read at import.
_NO_TELEMETRY = {"WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}


class TrackedRun(Protocol):
    """This protocol is the interface to one run in an experiment tracker, such as W&B or MLflow."""

    id: str

    def log(self, number: int, scalars: Mapping[str, float]) -> None:
        """Record the metrics of PPO iteration `number`."""

    def tag(self, name: str, text: str) -> None:
        """Label the run in the tracking service with a key and a text value."""

    def end(self, finished: bool) -> None:
        """Mark the run as finished or failed."""


class Logger:
    """This class forwards a run's events to an experiment tracker, and only warns if that fails."""

    def __init__(self, name: str, warn: Callable[[str], None]) -> None:
        self._name, self._warn = name, warn
        self._run: TrackedRun | None = None
        self._history: list[RoundRecord] = []

    def __call__(self, event: Event) -> None:
        with self._warning_on_failure():
            match event, self._run:
                case RunStarted() as started, _:
                    self._history = list(started.history)
                    self._start(started.run_dir, flattened(started.settings))
                case _, None:
                    pass
                case RoundFinished(record=record) as finished, run:
                    self._history.append(record)
                    objective = {OBJECTIVE: final_gain(self._history)}
                    run.log(record.round, round_scalars(finished) | objective)
                case Anomaly(kind=kind, round=number, message=message), run:
                    run.tag(f"anomalies/{kind}", f"round {number}: {message}")
                case RunFinished(), run:
                    self._run = None
                    run.end(finished=True)

    def close(self) -> None:
        """Mark the tracker's run as failed, unless it has already ended."""
        run, self._run = self._run, None
        with suppress(Exception):  # the failure that led here has already been reported
            if run:
                run.end(finished=False)

    def _start(self, run_dir: Path, settings: dict[str, Any]) -> None:
        id_file = run_dir / f".{self._name}_run"
        for variable, value in _NO_TELEMETRY.items():
            os.environ.setdefault(variable, value)
        tracker = pkgutil.resolve_name(TRACKERS[self._name])
        self._run = run = tracker(run_dir, settings, read_note(id_file) or None)
        write_atomically(id_file, run.id.encode())

    @contextmanager
    def _warning_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0]
            if isinstance(error, ImportError):
                cause += f'. In Esper\'s clone, run: pip install ".[{self._name}]"'
            self._warn(f"the run goes on without logger={self._name}. {cause}")
            self.close()
