"""This module finds the training runs under a folder, and reads their settings and results."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from esper.errors import ConfigError
from esper.leyline.events import RoundRecord, compute_factor, last_rounds
from esper.runs.provenance import Provenance, read_provenance
from esper.runs.state import RunState, state_of
from esper.runs.sweep_plan import run_folders

# These settings do not define an experiment: its random seed, its hardware and its logging.
_IGNORED = (
    "seed",
    "logger",
    "required_plugins",
    "hardware.backend",
    "hardware.devices",
    "hardware.workers",
    "hardware.address",
    "hardware.hang_seconds",
    "task.data_dir",
)


@dataclass
class FoundRun:
    """This class represents one run on disk for the report, with its progress and settings."""

    name: str
    folder: Path
    state: RunState
    traits: dict[str, Any] = field(default_factory=dict)  # empty if it never began
    commits: set[str] = field(default_factory=set)

    @property
    def seed(self) -> int | None:
        """This is the run's random seed, or None if it never began."""
        return self.state.config.seed if self.state.config else None

    @property
    def history(self) -> list[RoundRecord]:
        """Return the record of each PPO iteration that the run has finished."""
        return self.state.history

    def figure(self, name: str) -> float | None:
        """Return a metric's mean over the run's last PPO iterations, or None if it is missing."""
        values = [getattr(record, name) for record in last_rounds(self.history)]
        known = [value for value in values if value is not None]
        return fmean(known) if known else None


def factor_of(runs: Iterable[FoundRun]) -> float | None:
    """Return the runs' recent training FLOPs, relative to training with no modules added."""
    return compute_factor([record for run in runs for record in last_rounds(run.history)])


def find_runs(root: Path) -> list[FoundRun]:
    """Read every run below `root`, and refuse a folder that has none."""
    runs = [_read(folder, root) for folder in run_folders(root)]
    runs = [run for run in runs if not run.traits.get("dual_ab")]  # its two arms are the runs
    if not runs:
        raise ConfigError(f"There are no runs in {root}. Name a folder that esper-train wrote.")
    # Keep only the blueprints that tell the runs apart.
    known = [run.traits for run in runs if run.traits.get("blueprints")]
    common = set.intersection(*(set(traits["blueprints"]) for traits in known)) if known else ()
    for traits in known:
        traits["blueprints"] = [name for name in traits["blueprints"] if name not in common]
    return runs


def differing_keys(each: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values are not the same in all the mappings."""
    first, *others = [*each] or [{}]
    keys = dict.fromkeys(key for traits in (first, *others) for key in traits)
    return [key for key in keys if any(other.get(key) != first.get(key) for other in others)]


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested mappings as one dict with dotted keys, including those under `kwargs`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= dotted(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def spelled(values: Mapping[str, Any]) -> str:
    """Format settings as `key=value` words."""
    return " ".join(f"{key}={value}" for key, value in values.items())


def _read(folder: Path, root: Path) -> FoundRun:
    name = folder.resolve().name if folder == root else folder.relative_to(root).as_posix()
    state = state_of(folder)
    if state.config is None:
        return FoundRun(name, folder, state)
    settings = dotted(asdict(state.config))
    traits = {key: value for key, value in settings.items() if key not in _IGNORED}
    traits["device"] = state.ran_on and state.ran_on.device
    if (provenance := read_provenance(folder)) is None:
        return FoundRun(name, folder, state, traits | {"data": "unknown"})
    commits = {launch.commit for launch in provenance.launches if launch.commit}
    return FoundRun(name, folder, state, traits | _origins(provenance), commits)


def _origins(provenance: Provenance) -> dict[str, Any]:
    """Return a run's data hash, and the Esper versions, plugins and layer types that it used."""
    launches = provenance.launches
    plugins = (f"{n}@{(sha or '?')[:8]}" for each in launches for n, sha in each.plugins.items())
    return {
        "data": provenance.data[:12],
        "version": "+".join(sorted({each.version for each in launches})),
        "plugins": sorted(set(plugins)),
        "blueprints": sorted({name for each in launches for name in each.blueprints}),
    }
