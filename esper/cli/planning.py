"""Works out a sweep's jobs before Hydra launches them, so that a resume needs only the folder."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import Path

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import DictConfig, open_dict
from omegaconf.errors import OmegaConfBaseException

from esper.cli.layers import untrusted_config
from esper.cli.searches import search_options
from esper.cli.sweeps import sweep_overrides
from esper.config.composer import plain
from esper.errors import EsperError
from esper.files import full_path
from esper.sweep_plan import PlannedJob, Search, read_plan, write_plan


def plan_sweep(config: DictConfig, plugins: str | None) -> list[Path]:
    """Write `sweep.json`, and return the jobs' folders if they can be known yet."""
    folder, overrides = full_path(config.hydra.sweep.dir), sweep_overrides(config.hydra)
    plan, jobs = read_plan(folder), {}  # an earlier sweep may have used the folder
    launcher = config.hydra.launcher._target_.rpartition(".")[2]
    plan = replace(plan, launcher=None if launcher == "BasicLauncher" else launcher)
    # Hydra is about to meet the same fault, or else the folders are named after the launcher's ids.
    with suppress(HydraException, OmegaConfBaseException):
        if config.hydra.sweeper._target_.endswith(".BasicSweeper"):
            grid = chain(*BasicSweeper.split_arguments(overrides, None))
            jobs = dict(_planned(config, *numbered, plugins) for numbered in enumerate(grid))
            write_plan(folder, replace(plan, jobs={**plan.jobs, **jobs}))
        else:
            write_plan(folder, replace(plan, search=_search(config, overrides, plugins)))
    return [folder / name for name in jobs]


def _search(sweep: DictConfig, overrides: list[Override], plugins: str | None) -> Search | None:
    latest = {each.key_or_group: each for each in overrides}.values()
    space = [each for each in latest if each.is_sweep_override()]
    fixed = [str(each.input_line) for each in latest if not each.is_sweep_override()]
    options, base = search_options(sweep.hydra, space), _planned(sweep, 0, fixed, plugins)[1].config
    if options is None or base is None:
        return None
    return Search(base, [str(each.input_line) for each in space], options)


def _planned(
    sweep: DictConfig, number: int, overrides: list[str], plugins: str | None
) -> tuple[str, PlannedJob]:
    """A job's folder and settings, composed as a launcher would."""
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
