"""The runs under a folder, each with the traits that make it the experiment it is."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from esper.errors import ConfigError
from esper.leyline.events import RoundRecord, compute_factor, last_rounds
from esper.runs.folder import read_whole_result
from esper.runs.provenance import Provenance, read_provenance
from esper.runs.state import RunState, state_of
from esper.runs.sweep_plan import run_folders

# These decide where a run went on and who heard of it, not what it was.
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
    name: str
    folder: Path
    state: RunState
    traits: dict[str, Any] = field(default_factory=dict)  # empty if it never began
    commits: set[str] = field(default_factory=set)

    @property
    def seed(self) -> int | None:
        return self.state.config.seed if self.state.config else None

    @property
    def history(self) -> list[RoundRecord]:
        return self.state.history

    def figure(self, name: str) -> float | None:
        """The mean of a field of the records over the last rounds, as far as they have it."""
        values = [getattr(record, name) for record in last_rounds(self.history)]
        known = [value for value in values if value is not None]
        return fmean(known) if known else None


def factor_of(runs: Iterable[FoundRun]) -> float | None:
    """What their last rounds' hosts spent, as a multiple of what the twins did."""
    return compute_factor([record for run in runs for record in last_rounds(run.history)])


def find_runs(root: Path) -> list[FoundRun]:
    runs = [_read(folder, root) for folder in run_folders(root)]
    runs = [run for run in runs if not run.traits.get("dual_ab")]  # its two arms are the runs
    if not runs:
        raise ConfigError(f"There are no runs in {root}. Name a folder that esper-train wrote.")
    # A list of every blueprint would say little, so it is cut to those that not all runs have.
    known = [run.traits for run in runs if run.traits.get("blueprints")]
    common = set.intersection(*(set(traits["blueprints"]) for traits in known)) if known else ()
    for traits in known:
        traits["blueprints"] = [name for name in traits["blueprints"] if name not in common]
    return runs


def differing_keys(each: Iterable[Mapping[str, Any]]) -> list[str]:
    first, *others = [*each] or [{}]
    keys = dict.fromkeys(key for traits in (first, *others) for key in traits)
    return [key for key in keys if any(other.get(key) != first.get(key) for other in others)]


def dotted(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Unlike `flattened`, this opens `kwargs` too, since each of them can be swept."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping)
        flat |= dotted(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def spelled(values: Mapping[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _read(folder: Path, root: Path) -> FoundRun:
    name = folder.resolve().name if folder == root else folder.relative_to(root).as_posix()
    state = state_of(folder)
    if state.config is None:
        return FoundRun(name, folder, state)
    settings, ran_on = dotted(asdict(state.config)), read_whole_result(folder)[2]
    traits = {key: value for key, value in settings.items() if key not in _IGNORED}
    traits["device"] = ran_on and ran_on.device
    if (provenance := read_provenance(folder)) is None:
        return FoundRun(name, folder, state, traits | {"data": "unknown"})
    commits = {launch.commit for launch in provenance.launches if launch.commit}
    return FoundRun(name, folder, state, traits | _origins(provenance), commits)


def _origins(provenance: Provenance) -> dict[str, Any]:
    """Of all its launches, so that a run whose code changed on the way is like neither."""
    launches = provenance.launches
    plugins = (f"{n}@{(sha or '?')[:8]}" for each in launches for n, sha in each.plugins.items())
    return {
        "data": provenance.data[:12],
        "version": "+".join(sorted({each.version for each in launches})),
        "plugins": sorted(set(plugins)),
        "blueprints": sorted({name for each in launches for name in each.blueprints}),
    }
