"""This module starts or resumes one `esper-train` run, alone or as a job of a Hydra sweep."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

import esper
from esper.cli.arguments import named_targets
from esper.cli.config_files import HYDRA_FOLDER, without_interpolation
from esper.cli.errors import stopping_on_sigterm
from esper.cli.launchers import exit_with_sweep, run_before_requeue, slurm_marker, workers_for_a_job
from esper.cli.settings import job_config, load_plugins
from esper.config import TrainingConfig, overlay
from esper.config.composer import VERSION_BASE
from esper.config.presets import plain
from esper.errors import ConfigError
from esper.files import full_path
from esper.runs.folder import beginning_with, holds_run, record_failure
from esper.runs.provenance import launched_by, naming_code
from esper.runs.state import is_running
from esper.runs.sweep_plan import PlannedJob


@dataclass(frozen=True)
class Invocation:
    """This class carries the command line, plugins and trusted import paths to each Hydra job."""

    words: Sequence[str]
    plugins: str | None
    trust: Sequence[str]

    @property
    def unsaved(self) -> list[str]:
        """Return the command-line arguments that a sweep does not save but needs for a resume."""
        return [*naming_code(self.words), *filter(is_for_launcher, self.words)]


def is_for_launcher(argument: str) -> bool:
    """Say whether an argument chooses or configures Hydra's launcher."""
    return argument.lstrip("+").startswith(("launcher=", "hydra/launcher=", "hydra.launcher."))


def launch(arguments: Sequence[str], job: Callable[[DictConfig], float]) -> None:
    """Call `job` through `hydra.main` with the composed config, once or for each job of a sweep."""
    sys.argv[1:] = arguments
    hydra.main(version_base=VERSION_BASE)(lambda composed: job(composed))()


def run_job(composed: DictConfig, invocation: Invocation) -> float:
    """Start or resume a training run, and return its validation gain over adding no modules."""
    runtime = HydraConfig.get()
    run_dir, overrides = Path(runtime.runtime.output_dir), runtime.overrides.task
    try:
        with _as_job(invocation):
            values = plain(composed)
            load_plugins(values.get("plugins"))
            config = job_config(values, overrides, invocation.trust, invocation.plugins)
            if earlier := run_before_requeue(run_dir, config):
                return _resume(earlier, config, [*invocation.trust, *named_targets(values)])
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
    """Start or resume a sweep's unfinished job, and return its validation score for the sweeper."""
    try:
        with _as_job(invocation):
            if job.config is None:
                raise ConfigError(job.refusal)
            config = TrainingConfig.from_dict(overlay(job.config, changes))
            if holds_run(run_dir):
                return _resume(run_dir, config, invocation.trust)
            config.check_trusted(invocation.trust)
            return _begin(run_dir, config, job.overrides)
    except Exception as error:
        if not is_running(run_dir):
            run_dir.mkdir(parents=True, exist_ok=True)
            record_failure(run_dir, error)
        raise


@contextmanager
def _as_job(invocation: Invocation) -> Iterator[None]:
    exit_with_sweep(HydraConfig.get().launcher)
    load_plugins(invocation.plugins)  # a launcher may have started a new process
    with launched_by(invocation.words), stopping_on_sigterm():
        yield


def _begin(run_dir: Path, config: TrainingConfig, overrides: Sequence[str]) -> float:
    files = hydra_files(config, overrides) | slurm_marker()
    _share_cores(config)
    with beginning_with(run_dir, files):
        return esper.train(config, run_dir=run_dir).gain


def _resume(run_dir: Path, config: TrainingConfig, trust: Sequence[str]) -> float:
    _share_cores(config)
    hardware = vars(config.hardware)
    return esper.resume(run_dir, rounds=config.rounds, hardware=hardware, trust=trust).gain


def _share_cores(config: TrainingConfig) -> None:
    hardware = config.hardware
    if not hardware.workers and not hardware.devices:
        hardware.workers = workers_for_a_job(HydraConfig.get().launcher, hardware.backend)


class NewFolderTracker(Callback):
    """This Hydra callback records the folders that Hydra is about to create for a run."""

    made: ClassVar[list[Path]] = []

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        """Record which of the run's output folders do not exist yet, before Hydra creates them."""
        run_dir = full_path(config.hydra.run.dir)
        NewFolderTracker.made = [each for each in (run_dir, *run_dir.parents) if not each.exists()]


def remove_if_empty(run_dir: Path) -> None:
    """Remove the empty folders that Hydra created for a run that was then refused."""
    made, NewFolderTracker.made = NewFolderTracker.made, []
    with suppress(OSError):
        for folder in made if run_dir in made else [run_dir]:
            folder.rmdir()


def hydra_files(config: TrainingConfig, overrides: Sequence[str]) -> dict[str, str]:
    """Return the config files to write in a job's `.hydra` folder, with its final settings."""
    own = HydraConfig.instance().cfg
    return {
        f"{HYDRA_FOLDER}/config.yaml": OmegaConf.to_yaml(without_interpolation(asdict(config))),
        f"{HYDRA_FOLDER}/hydra.yaml": OmegaConf.to_yaml(own),
        f"{HYDRA_FOLDER}/overrides.yaml": OmegaConf.to_yaml(overrides),
    }
