"""What a sweep needs beyond Hydra: shared cores, and an account of the jobs that failed."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from esper.errors import ConfigError, EsperError
from esper.run_folder import DUEL_FILE, FAILURE_FILE, holds_run, read_result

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
    """Notes what the sweep is. Hydra builds it, so the note is on the class; jobs, which may be
    other processes, read theirs from the environment."""

    sweep: ClassVar[tuple[Path, float] | None] = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        SweepWatch.sweep = Path(config.hydra.sweep.dir), time.time()
        os.environ.update(
            ESPER_SWEEP_PID=str(os.getpid()), ESPER_SWEEP_JOBS=str(_batch(config.hydra))
        )


def _batch(hydra: DictConfig) -> int:
    """How many jobs the sweeper hands to the launcher at once."""
    if "n_jobs" in hydra.sweeper:
        return int(hydra.sweeper.n_jobs)
    params = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    overrides = OverridesParser.create().parse_overrides([*params, *hydra.overrides.task])
    latest = {each.key_or_group: each for each in overrides}.values()
    return math.prod(len(list(o.sweep_iterator())) for o in latest if o.is_discrete_sweep())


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
    jobs = (job for job in sorted(folder.glob("*/")) if job.stat().st_mtime > began - 2)
    if causes := [f"  {job}: {cause}" for job in jobs if (cause := _why_it_failed(job))]:
        raise EsperError(
            "\n".join([f"{len(causes)} of the sweep's jobs failed:", *causes])
        ) from None


def _why_it_failed(job: Path) -> str | None:
    if (job / FAILURE_FILE).exists():
        return (job / FAILURE_FILE).read_text("utf-8").strip()
    if not holds_run(job):
        return None
    config, history = read_result(job)
    finished = (job / DUEL_FILE).exists() if config.dual_ab else len(history) == config.n_episodes
    return None if finished else "its process was killed, perhaps for lack of memory."


def _shares_this_machine(launcher: Any) -> bool:
    return bool(launcher._target_.endswith(("JoblibLauncher", ".LocalLauncher")))


def workers_for_a_job(launcher: Any, backend: str) -> int | None:
    """Where jobs run side by side on one machine, this job's share of its cores."""
    jobs = int(os.environ.get("ESPER_SWEEP_JOBS", 0))
    if not jobs or not _shares_this_machine(launcher):
        return None
    from esper.simic.hardware import default_devices, usable_cores  # loads torch

    cores, at_once = usable_cores(), int(getattr(launcher, "n_jobs", jobs))
    if at_once < 0:
        at_once += cores + 1  # as joblib counts
    return (
        max(1, cores // max(1, min(jobs, at_once))) if default_devices(backend) == ["cpu"] else None
    )


def leave_with_sweep(launcher: Any) -> None:
    """A launcher's processes would otherwise train on after their sweep was killed."""
    sweep = int(os.environ.get("ESPER_SWEEP_PID", os.getpid()))

    def watch() -> None:
        with suppress(OSError):
            while True:
                os.kill(sweep, 0)  # sends nothing, but fails once the process is gone
                time.sleep(0.5)
        os._exit(1)

    if os.name == "posix" and sweep != os.getpid() and _shares_this_machine(launcher):
        threading.Thread(target=watch, daemon=True).start()
