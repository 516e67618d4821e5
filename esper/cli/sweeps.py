"""What Hydra's launchers need besides: their extras, shared cores, and patience."""

import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from joblib import cpu_count
from omegaconf import DictConfig, OmegaConf

from esper.errors import ConfigError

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


def sweep_overrides(hydra: DictConfig) -> list[Override]:
    """What the sweeper works from: its own `params`, and then the command line."""
    params = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    typed: Any = OmegaConf.to_container(hydra.overrides.task)  # with any ${...} left as it is
    return OverridesParser.create().parse_overrides([*params, *typed])


def batch_size(hydra: DictConfig) -> int:
    """How many jobs the sweeper hands to the launcher at once."""
    if "n_jobs" in hydra.sweeper:
        return int(hydra.sweeper.n_jobs)
    latest = {each.key_or_group: each for each in sweep_overrides(hydra)}.values()
    return math.prod(len(list(o.sweep_iterator())) for o in latest if o.is_discrete_sweep())


@contextmanager
def waiting_for_every_job(launcher: Any) -> Iterator[None]:
    """Hydra asks submitit's jobs for their results in turn, and raises at the first that was
    killed. So that this is not while others still run, submitting lasts until all have ended."""
    if "submitit" not in launcher._target_:
        yield
        return
    import submitit

    usual = submitit.AutoExecutor

    class PatientExecutor(submitit.AutoExecutor):
        def map_array(self, *arguments: Any) -> Any:
            jobs = super().map_array(*arguments)
            for job in jobs:
                job.wait()
            return jobs

    submitit.AutoExecutor = PatientExecutor  # type: ignore[misc]
    try:
        yield
    finally:
        submitit.AutoExecutor = usual  # type: ignore[misc]


def _shares_this_machine(launcher: Any) -> bool:
    return bool(launcher._target_.endswith(("JoblibLauncher", ".LocalLauncher")))


def workers_for_a_job(launcher: Any, backend: str) -> int | None:
    """Where jobs run side by side on one machine, this job's share of its cores."""
    jobs = int(os.environ.get("ESPER_SWEEP_JOBS", 0))
    if not jobs or not _shares_this_machine(launcher) or backend in ("cuda", "multi_gpu"):
        return None
    cores, at_once = cpu_count(), int(getattr(launcher, "n_jobs", jobs))
    if at_once < 0:
        at_once += cores + 1  # as joblib counts
    return max(1, cores // max(1, min(jobs, at_once)))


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
