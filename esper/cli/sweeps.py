"""What a sweep needs beyond Hydra: shared cores, and an account of the jobs that failed."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from esper.errors import ConfigError, EsperError
from esper.run_folder import FAILURE_FILE

# By a word in the launcher's or the sweeper's name: its Hydra plugin, and the extra that has it.
_PLUGINS = {
    "joblib": ("hydra_joblib_launcher", "joblib"),
    "slurm": ("hydra_submitit_launcher", "slurm"),
    "submitit": ("hydra_submitit_launcher", "slurm"),
    "optuna": ("hydra_optuna_sweeper", "optuna"),
}


def require_plugin(key: str, choice: str) -> None:
    plugin, extra = _PLUGINS.get(choice.partition("_")[0], ("", ""))
    if plugin and not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{plugin}")):
        raise ConfigError(
            f'{key}={choice} needs an extra. In Esper\'s clone, run: pip install ".[{extra}]"'
        )


class SweepWatch(Callback):
    """Notes where and when the sweep began. Hydra builds it, so the note is on the class."""

    sweep: ClassVar[tuple[Path, float] | None] = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        SweepWatch.sweep = Path(config.hydra.sweep.dir), time.time()


@contextmanager
def naming_failed_jobs() -> Iterator[None]:
    """Hydra raises only the first job's error, and Optuna none. This names every one."""
    SweepWatch.sweep = None
    try:
        yield
    except Exception:
        _raise_failures()
        raise
    _raise_failures()


def _raise_failures() -> None:
    if SweepWatch.sweep is None:
        return
    folder, began = SweepWatch.sweep
    notes = [path for path in folder.glob(f"*/{FAILURE_FILE}") if path.stat().st_mtime > began - 2]
    if notes:
        causes = (f"  {note.parent}: {note.read_text('utf-8').strip()}" for note in sorted(notes))
        raise EsperError(
            "\n".join([f"{len(notes)} of the sweep's jobs failed:", *causes])
        ) from None


def workers_for_a_job(launcher: Any, backend: str) -> int | None:
    """Under joblib, this job's share of the cores."""
    if "joblib" not in launcher._target_:
        return None
    from esper.simic.hardware import default_devices, usable_cores  # loads torch

    if default_devices(backend) != ["cpu"]:
        return None
    cores = usable_cores()
    jobs = launcher.n_jobs if launcher.n_jobs > 0 else cores + 1 + launcher.n_jobs  # as joblib
    return max(1, cores // max(int(jobs), 1))


def leave_with_parent() -> None:
    """joblib's processes would otherwise train on after their sweep was killed."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
