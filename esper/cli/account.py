"""Watches a sweep, and ends it with an account of each job that did not finish."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from esper.cli.arguments import quoted
from esper.cli.requeueing import sweep_before_requeue
from esper.cli.sweeps import batch_size, waiting_for_every_job
from esper.errors import EsperError, note
from esper.files import full_path
from esper.run_folder import resume_command
from esper.run_state import is_running, state_of
from esper.sweep_plan import job_folders


@dataclass
class Sweep:
    """The jobs that one command launches."""

    plan: Callable[[DictConfig], Sequence[Path]]  # gives their folders, if it can
    unsaved: Sequence[str]  # what its resume command must repeat
    folder: Path | None = None  # by default Hydra's
    planned: Sequence[Path] = ()
    began: float | None = None  # None unless Hydra has begun a sweep
    cleanup: ExitStack = field(default_factory=ExitStack)

    def jobs(self) -> Sequence[Path]:
        if self.folder is None or self.began is None:
            return []
        found = (job for job in job_folders(self.folder) if job.is_dir())
        return self.planned or [job for job in found if job.stat().st_mtime > self.began - 2]


class SweepWatch(Callback):
    """Hydra builds it, so the sweep is on the class. Jobs, which may be other processes, read
    what they need from the environment."""

    sweep: ClassVar[Sweep | None] = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        jobs = batch_size(config.hydra)
        os.environ.update(ESPER_SWEEP_PID=str(os.getpid()), ESPER_SWEEP_JOBS=str(jobs))
        if sweep := SweepWatch.sweep:
            hydra = config.hydra
            if earlier := sweep_before_requeue(full_path(hydra.sweep.dir), hydra.overrides.task):
                hydra.sweep.dir = folder = str(earlier).replace("${", r"\${")
                # Each job composes its config anew, from the overrides.
                hydra.overrides.hydra.append(f"hydra.sweep.dir={quoted(folder)}")
            sweep.folder = sweep.folder or full_path(config.hydra.sweep.dir)
            sweep.began = time.time()
            sweep.cleanup.enter_context(waiting_for_every_job(config.hydra.launcher))
            sweep.planned = sweep.plan(config)


@contextmanager
def accounting_for(sweep: Sweep) -> Iterator[None]:
    """Hydra raises only the first job's error, and Optuna none. This names every one."""
    SweepWatch.sweep = sweep
    try:
        with sweep.cleanup:
            yield
    except KeyboardInterrupt:
        if sweep.folder:
            note(f"To finish the whole sweep:\n  {resume_command(sweep.folder, sweep.unsaved)}")
        raise
    except Exception as error:
        _raise_account(sweep, error)
        raise
    finally:
        SweepWatch.sweep = None
    _raise_account(sweep, None)


def _raise_account(sweep: Sweep, error: Exception | None) -> None:
    states = {job: state_of(job) for job in sweep.jobs()}
    left = {job: state for job, state in states.items() if not state.is_finished}
    if not (left and sweep.folder):
        return
    failed = sum(state.status == "failed" for state in left.values())
    outcome = "failed" if failed == len(left) else "did not finish"
    lines = [f"{len(left)} of the sweep's jobs {outcome}:"]
    for job, state in left.items():
        notes = {"unfinished": f"cut off after {state.note}.", "not started": "it never started."}
        cause = "it is still running." if is_running(job) else notes.get(state.status, state.note)
        lines.append(f"  {job}: {cause}")
    if error and not any(str(error).strip() in line for line in lines):
        first_line = str(error).strip().partition("\n")[0]
        lines.append(f"The launcher stopped with {type(error).__name__}: {first_line}")
    lines.append(f"To go on with them:\n  {resume_command(sweep.folder, sweep.unsaved)}")
    raise EsperError("\n".join(lines)) from None
