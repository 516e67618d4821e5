"""This module logs a run to MLflow, at the place that `MLFLOW_TRACKING_URI` names."""

import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mlflow import MlflowClient, MlflowException
from mlflow.entities import Metric, Param

from esper.runs.sweep_plan import holds_sweep

# By default MLflow tries each request for minutes, and the training would wait for it.
_LIMITS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_HTTP_RESPECT_RETRY_AFTER_HEADER": "false",
}


@contextmanager
def _giving_up_soon() -> Iterator[None]:
    """Lower MLflow's retries and timeout inside a `with` block, unless the user has set them."""
    unset = {name: value for name, value in _LIMITS.items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            del os.environ[name]


class MlflowRun:
    """This class logs a run to MLflow with its own client, leaving the user's active run alone."""

    @_giving_up_soon()
    def __init__(self, run_dir: Path, settings: dict[str, Any], earlier_id: str | None) -> None:
        self._client = MlflowClient()
        if earlier_id:
            with suppress(MlflowException):  # it may be in another store
                self._client.update_run(earlier_id, status="RUNNING")
                self.id = earlier_id
                return
        tags = {"folder": str(run_dir)}
        tags |= {"sweep": run_dir.parent.name} if holds_sweep(run_dir.parent) else {}
        run = self._client.create_run(self._experiment(), tags=tags, run_name=run_dir.name)
        self.id = run.info.run_id
        params = [Param(key, str(value)) for key, value in settings.items()]
        self._client.log_batch(self.id, params=params)

    @_giving_up_soon()
    def log(self, number: int, scalars: Mapping[str, float]) -> None:
        """Log the metrics of PPO iteration `number` to MLflow."""
        now = round(time.time() * 1000)
        metrics = [Metric(_key(name), value, now, number) for name, value in scalars.items()]
        self._client.log_batch(self.id, metrics=metrics)

    @_giving_up_soon()
    def tag(self, name: str, text: str) -> None:
        """Set a tag on the run."""
        self._client.set_tag(self.id, name, text)

    @_giving_up_soon()
    def end(self, finished: bool) -> None:
        """Mark the run as finished or failed."""
        self._client.set_terminated(self.id, "FINISHED" if finished else "FAILED")

    def _experiment(self) -> str:
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "esper")
        with suppress(MlflowException):  # it exists, perhaps since another job has just made it
            return self._client.create_experiment(name)
        found = self._client.get_experiment_by_name(name)
        if found is None:
            raise LookupError(f"The experiment {name} cannot be made.")
        return str(found.experiment_id)


def _key(name: str) -> str:
    """Replace the characters that MLflow refuses in a metric's name."""
    return re.sub(r"[^\w./ -]", "_", name)
