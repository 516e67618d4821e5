"""This module records a Hydra sweep's jobs before launch, and reports any that did not finish.

The plan lets a resume work from the sweep's folder alone. An Optuna search has no list of jobs, so
it is replayed: given the same random seed and the same results, it draws the same trials.
"""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from esper.cli.arguments import TRAIN, quoted
from esper.cli.launchers import sweep_before_requeue, waiting_for_every_job
from esper.cli.settings import typed_values, untrusted_config
from esper.config import overlay
from esper.config.presets import GROUPS, plain
from esper.errors import ConfigError, EsperError, note
from esper.files import full_path
from esper.runs.folder import resume_command
from esper.runs.state import is_running, state_of
from esper.runs.sweep_plan import PLAN_FILE, PlannedJob, Search, job_folders, read_plan, write_plan

_DEFAULT_SUBDIR = "${esper.job_name:"


@dataclass
class Sweep:
    """This class tracks the job folders of one Hydra sweep, so unfinished jobs can be reported."""

    plan: Callable[[DictConfig], Sequence[Path]]  # writes the plan, and returns the folders
    unsaved: Sequence[str]  # the arguments that a resume must be given again
    folder: Path | None = None  # by default Hydra's
    planned: Sequence[Path] = ()
    began: float | None = None  # None unless Hydra has begun a sweep
    cleanup: ExitStack = field(default_factory=ExitStack)

    def jobs(self) -> Sequence[Path]:
        """Return the sweep's job folders: those listed in advance, or else those written since."""
        if self.folder is None or self.began is None:
            return []
        found = (job for job in job_folders(self.folder) if job.is_dir())
        return self.planned or [job for job in found if job.stat().st_mtime > self.began - 2]


class SweepCallback(Callback):
    """This Hydra callback records a sweep's folder and list of jobs before the jobs launch.

    Hydra constructs the callback, so the current sweep is a class attribute. Jobs may be other
    processes, so they get what they need through environment variables.
    """

    sweep: ClassVar[Sweep | None] = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Choose the sweep's output folder, and write the list of its jobs there."""
        jobs = batch_size(config.hydra)
        os.environ.update(ESPER_SWEEP_PID=str(os.getpid()), ESPER_SWEEP_JOBS=str(jobs))
        if sweep := SweepCallback.sweep:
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
def reporting_unfinished_jobs(sweep: Sweep) -> Iterator[None]:
    """Raise an error, once the sweep ends, that names every job that did not finish.

    Hydra by itself raises only the first job's error, and Optuna raises none.
    """
    SweepCallback.sweep = sweep
    try:
        with sweep.cleanup:
            yield
    except KeyboardInterrupt:
        if sweep.folder:
            note(f"To finish the whole sweep:\n  {resume_command(sweep.folder, sweep.unsaved)}")
        raise
    except Exception as error:
        _raise_if_unfinished(sweep, error)
        raise
    finally:
        SweepCallback.sweep = None
    _raise_if_unfinished(sweep, None)


def _raise_if_unfinished(sweep: Sweep, error: Exception | None) -> None:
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


def plan_sweep(config: DictConfig, plugins: str | None) -> list[Path]:
    """Write a sweep's list of jobs to `sweep.json`, and return their folders if already known."""
    folder, overrides = full_path(config.hydra.sweep.dir), sweep_overrides(config.hydra)
    plan, jobs = read_plan(folder), {}  # an earlier sweep may have used the folder
    launcher = config.hydra.launcher._target_.rpartition(".")[2]
    plan = replace(plan, launcher=None if launcher == "BasicLauncher" else launcher)
    # Either Hydra is about to report the same error, or the folders' names need the launcher's ids.
    with suppress(HydraException, OmegaConfBaseException):
        if config.hydra.sweeper._target_.endswith(".BasicSweeper"):
            sweeper: Any = get_class(config.hydra.sweeper._target_)
            grid = chain(*sweeper.split_arguments(overrides, None))
            jobs = dict(_planned_job(config, *numbered, plugins) for numbered in enumerate(grid))
            write_plan(folder, replace(plan, jobs={**plan.jobs, **jobs}))
        else:
            write_plan(folder, replace(plan, search=_repeatable_search(config, overrides, plugins)))
    return [folder / name for name in jobs]


def _repeatable_search(
    sweep: DictConfig, overrides: list[Override], plugins: str | None
) -> Search | None:
    latest = {each.key_or_group: each for each in overrides}.values()
    space = [each for each in latest if each.is_sweep_override()]
    fixed = [str(each.input_line) for each in latest if not each.is_sweep_override()]
    options, base = (
        search_options(sweep.hydra, space),
        _planned_job(sweep, 0, fixed, plugins)[1].config,
    )
    if options is None or base is None:
        return None
    return Search(base, [str(each.input_line) for each in space], options)


def _planned_job(
    sweep: DictConfig, number: int, overrides: list[str], plugins: str | None
) -> tuple[str, PlannedJob]:
    """Compose one sweep job's config in advance, and return its folder's name and its settings."""
    composed = GlobalHydra.instance().config_loader().load_sweep_config(sweep, overrides)
    with open_dict(composed):
        composed.hydra.job.num = number
    HydraConfig.instance().set_config(composed)  # for ${hydra:...}
    name = str(composed.hydra.sweep.subdir)
    try:
        config = untrusted_config(plain(composed), overrides, plugins)
    except EsperError as error:
        return name, PlannedJob(overrides, None, str(error))
    return name, PlannedJob(overrides, config.to_dict())


def sweep_overrides(hydra: DictConfig) -> list[Override]:
    """Return a sweep's parsed Hydra overrides: the sweeper's `params`, then the command line's."""
    params = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
    typed: Any = OmegaConf.to_container(hydra.overrides.task)  # with any ${...} left as it is
    return OverridesParser.create().parse_overrides([*params, *typed])


def batch_size(hydra: DictConfig) -> int:
    """Return how many jobs the sweeper hands to the launcher at once."""
    if "n_jobs" in hydra.sweeper:
        return int(hydra.sweeper.n_jobs)
    latest = {each.key_or_group: each for each in sweep_overrides(hydra)}.values()
    return math.prod(len(list(o.sweep_iterator())) for o in latest if o.is_discrete_sweep())


def search_options(hydra: DictConfig, space: list[Override]) -> dict[str, float] | None:
    """Return the Optuna sweeper's numeric options, or None if its search cannot be replayed."""
    stored: Any = OmegaConf.to_container(hydra, enum_to_str=True)
    sweeper = stored["sweeper"]
    sampler = sweeper.get("sampler") or {}
    repeats = (
        str(sampler.get("_target_")).endswith(".TPESampler")
        and sampler["seed"] is not None
        and sweeper["direction"] == "maximize"
        and not any(sweeper.get(key) for key in ("storage", "search_space", "custom_search_space"))
        and stored["sweep"]["subdir"].startswith(_DEFAULT_SUBDIR)
        and all(map(_sets_only_a_setting, space))
    )
    options = sweeper | {f"sampler.{key}": value for key, value in sampler.items()}
    numbers = {k: v for k, v in options.items() if isinstance(v, int | float)}
    return numbers if repeats else None


def search_arguments(search: Search, folder: Path) -> list[str]:
    """Return the Hydra overrides that replay a saved Optuna search, refusing any that run code."""
    space = OverridesParser.create().parse_overrides(search.space)
    numbers = all(isinstance(value, int | float) for value in search.options.values())
    names = all(key.removeprefix("sampler.").isidentifier() for key in search.options)
    if not (numbers and names and all(map(_sets_only_a_setting, space))):
        raise ConfigError(f"{folder / PLAN_FILE} has a search that Esper did not write.")
    options = (f"hydra.sweeper.{key}={value}" for key, value in search.options.items())
    sweeper = "hydra/sweeper=optuna", "hydra.sweeper.direction=maximize", *options
    return [f"hydra.sweep.dir={quoted(folder)}", *sweeper, *search.space]


def trial_of(search: Search, composed: DictConfig, overrides: list[str]) -> PlannedJob:
    """Return the job for a replayed Optuna trial: the base settings plus the sampled values."""
    drawn = typed_values(plain(composed), overrides)
    return PlannedJob(overrides, overlay(search.base | {"chunk_length": None}, drawn))


def _sets_only_a_setting(override: Override) -> bool:
    key = override.key_or_group
    known = key in TRAIN.settings or key in GROUPS or TRAIN.is_in_kwargs(key)
    return known and override.package is None and "${" not in str(override.input_line)
