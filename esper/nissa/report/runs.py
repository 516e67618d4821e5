"""This module finds the training runs under a folder, and reads their settings and results."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from esper.config import TrainingConfig
from esper.errors import ConfigError
from esper.leyline.events import RoundRecord, compute_factor, last_rounds
from esper.nissa.event_log import read_events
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
    race_rounds: int | None = 0  # None if that is not known
    source: str | None = None  # a hash of the recipe or the trained policy that it started from

    @property
    def seed(self) -> int | None:
        """This is the run's random seed, or None if it never began."""
        return self.state.config.seed if self.state.config else None

    @property
    def history(self) -> list[RoundRecord]:
        """Return the record of each PPO iteration that the run has finished."""
        return self.state.history

    @property
    def is_scored_in_race(self) -> bool:
        """Say whether any of the rounds that give the run's figures raced fixed plans."""
        return any(each.round <= (self.race_rounds or 0) for each in last_rounds(self.history))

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
    _tell_sources_apart(runs)
    return runs


def _tell_sources_apart(runs: Sequence[FoundRun]) -> None:
    """Add a file's hash to its path, where runs found different contents under that one path."""
    for key in ("policy.recipe", "policy.init_from"):
        named = [(run, path) for run in runs if run.source and (path := run.traits.get(key))]
        for run, path in named:
            if any(same == path and other.source != run.source for other, same in named):
                run.traits[key] = f"{path}@{run.source!s:.8}"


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
    provenance = read_provenance(folder)
    raced = provenance.race_rounds if provenance else None
    raced = _logged_race(folder, state.config) if raced is None else raced
    traits["race"] = _race_in_words(raced, state.config)
    traits["sizing"] = "off" if provenance and provenance.no_sizing else "as set"
    if provenance is None:
        return FoundRun(name, folder, state, traits | {"data": "unknown"}, race_rounds=raced)
    commits = {launch.commit for launch in provenance.launches if launch.commit}
    return FoundRun(
        name, folder, state, traits | _origins(provenance), commits, raced, provenance.source
    )


def _logged_race(folder: Path, config: TrainingConfig) -> int | None:
    """Return the length of a race that was not recorded, from the rounds that updated nothing.

    Version 0.2.0 cut a race to half of the run, or skipped it, as it did with a user's learner.
    """
    if not (config.race_rounds and config.learner.is_built_in):
        return 0
    raced = 0
    with suppress(OSError):
        for line in (line for _, line in read_events(folder) if line["event"] == "round"):
            if line.get("update"):
                return raced
            raced += 1
    return max(raced, min(config.race_rounds, config.rounds // 2)) if raced else None


def _race_in_words(rounds: int | None, config: TrainingConfig) -> str:
    """Say how a run's race differed from the one that `ppo.race_episodes` asks for."""
    if config.ppo.race_episodes and config.policy.race_replaced_by:
        return "replaced"
    if rounds == config.race_rounds:
        return "as_set"
    return "unknown" if rounds is None else f"{rounds}_rounds" if rounds else "off"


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
