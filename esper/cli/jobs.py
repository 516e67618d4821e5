"""One job of `esper-train`, in whichever process its launcher has put it."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

import esper
from esper.cli.faults import stopping_on_sigterm
from esper.cli.folders import hydra_files, remove_if_empty
from esper.cli.layers import job_config
from esper.cli.plugins import load_plugins
from esper.cli.requeueing import run_before_requeue, slurm_note
from esper.cli.sweeps import leave_with_sweep, workers_for_a_job
from esper.cli.trust import named_targets
from esper.cli.yaml_files import reading_both_spellings
from esper.config import TrainingConfig, overlay
from esper.config.composer import VERSION_BASE, plain
from esper.errors import ConfigError
from esper.provenance import launched_by, naming_code
from esper.run_folder import beginning_with, holds_run, record_failure
from esper.run_state import is_running
from esper.sweep_plan import PlannedJob


@dataclass(frozen=True)
class Invocation:
    """What a job needs of the command line, besides the settings."""

    words: Sequence[str]
    plugins: str | None
    trust: Sequence[str]

    @property
    def unsaved(self) -> list[str]:
        """The arguments that a sweep's resume needs again."""
        return [*naming_code(self.words), *filter(is_for_launcher, self.words)]


def is_for_launcher(argument: str) -> bool:
    return argument.lstrip("+").startswith(("launcher=", "hydra/launcher=", "hydra.launcher."))


def launch(arguments: Sequence[str], job: Callable[[DictConfig], float]) -> None:
    """Let Hydra call `job`, once or for each job of a sweep. A sweeper optimises its result."""
    sys.argv[1:] = arguments
    with reading_both_spellings():
        hydra.main(version_base=VERSION_BASE)(lambda composed: job(composed))()


def run_job(composed: DictConfig, invocation: Invocation) -> float:
    """A new run, unless Slurm has requeued it. Returns its validation gain."""
    runtime = HydraConfig.get()
    run_dir, overrides = Path(runtime.runtime.output_dir), runtime.overrides.task
    try:
        with _as_job(invocation):
            values = plain(composed)
            load_plugins(values.get("plugins"))
            config = job_config(values, overrides, invocation.trust, invocation.plugins)
            if earlier := run_before_requeue(run_dir, config):
                return _go_on(earlier, config, [*invocation.trust, *named_targets(values)])
            return _begin(run_dir, config, overrides)
    except Exception as error:
        if runtime.mode is RunMode.MULTIRUN and not holds_run(run_dir):
            record_failure(run_dir, error)
        raise
    finally:
        remove_if_empty(run_dir)


def finish_job(
    run_dir: Path, job: PlannedJob, changes: dict[str, Any], invocation: Invocation
) -> float:
    """A job of a sweep that is resumed, whether or not it had begun."""
    try:
        with _as_job(invocation):
            if job.config is None:
                raise ConfigError(job.refusal)
            config = TrainingConfig.from_dict(overlay(job.config, changes))
            if holds_run(run_dir):
                return _go_on(run_dir, config, invocation.trust)
            config.check_trusted(invocation.trust)
            return _begin(run_dir, config, job.overrides)
    except Exception as error:
        if not is_running(run_dir):
            run_dir.mkdir(parents=True, exist_ok=True)
            record_failure(run_dir, error)
        raise


@contextmanager
def _as_job(invocation: Invocation) -> Iterator[None]:
    leave_with_sweep(HydraConfig.get().launcher)
    load_plugins(invocation.plugins)  # again, since a launcher's process is a new one
    with launched_by(invocation.words), stopping_on_sigterm():
        yield


def _begin(run_dir: Path, config: TrainingConfig, overrides: Sequence[str]) -> float:
    files = hydra_files(config, overrides) | slurm_note()
    _share_cores(config)
    with beginning_with(run_dir, files):
        return esper.train(config, run_dir=run_dir).gain


def _go_on(run_dir: Path, config: TrainingConfig, trust: Sequence[str]) -> float:
    _share_cores(config)
    hardware = vars(config.hardware)
    return esper.resume(run_dir, rounds=config.rounds, hardware=hardware, trust=trust).gain


def _share_cores(config: TrainingConfig) -> None:
    hardware = config.hardware
    if not hardware.workers and not hardware.devices:
        hardware.workers = workers_for_a_job(HydraConfig.get().launcher, hardware.backend)
