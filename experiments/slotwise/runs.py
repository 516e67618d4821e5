"""What the studies need of a run that was fitted to forks."""

from pathlib import Path

from esper.runs.folder import read_result
from esper.simic.fork_files import fork_paths, forks_for_study
from esper.simic.forks import Fork
from esper.simic.scenario import Scenario, load_scenario


def scenario_of(run: Path) -> Scenario:
    return load_scenario(read_result(run)[0])


def forks_of(run: Path) -> list[list[Fork]]:
    """By host."""
    return forks_for_study(fork_paths(read_result(run)[0], run))
