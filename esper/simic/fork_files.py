"""This module caches on disk the results of forks: runs branched to try different added modules."""

import gzip
import json
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from filelock import FileLock

from esper.config import TrainingConfig, flattened
from esper.errors import ConfigError, note_once
from esper.files import check_format, write_atomically
from esper.leyline.plain_values import PLAIN
from esper.runs.provenance import about_other_code
from esper.seeding import RngSeeds, Stream, derive
from esper.simic.forks import Fork, forking_policies, forks_in
from esper.simic.provenance import hosts_code, scenarios_code
from esper.simic.scenario import Scenario
from esper.tamiyo.baselines import NeverTamiyo
from esper.tasks.assorted.regressions import RegressionMix
from esper.tasks.fingerprint import fingerprint
from esper.tasks.task import StoredTask
from esper.tolaria.setup import EpisodeSpec
from esper.workers.pool import Pool

FORKS_FOLDER = "forks"
FORKS_FORMAT = 3  # 2 has no `code`; the units of 1 also lack `is_plain_loss`
# A fork's outcome depends on the settings whose keys start with these.
SETTINGS = (
    *("seed", "episode_length", "budget", "vary_hosts", "slots", "max_seeds", "advance", "gates"),
    *("unseen_rate", "task.", "blueprints.", "hardware.amp"),
)
REPORTS = 20  # how many times progress is reported


def forked_hosts(config: TrainingConfig) -> dict[str, EpisodeSpec]:
    """Return, by name, the specs of the models on which to measure how much added modules help."""
    count = config.policy.warm_start_rounds * math.ceil(config.envs / config.group_size)
    hosts = {
        f"host_{number}": EpisodeSpec(RngSeeds.for_plans(config.seed, number), NeverTamiyo)
        for number in range(count)
    }
    rng_seed, mix = derive(config.seed, Stream.VARIANTS), RegressionMix(config.task)
    for number in range(config.policy.regression_hosts if config.task.dataset == "assorted" else 0):
        rng_seeds = RngSeeds.for_plans(rng_seed, number)
        hosts[f"regression_{number}"] = EpisodeSpec(rng_seeds, NeverTamiyo, mix=mix)
    return hosts


def fork_paths(config: TrainingConfig, run_dir: Path) -> list[Path]:
    """Return, for each model, the file that caches its measurements of how much modules help."""
    folder = Path(config.policy.forks or run_dir / FORKS_FOLDER)
    return [folder / f"{name}.json.gz" for name in forked_hosts(config)]


def gather_forks(
    scenario: Scenario, pool: Pool, run_dir: Path, say: Callable[[str], None]
) -> list[list[Fork]]:
    """Return measurements of how much added modules help each model, computing any not cached."""
    paths = fork_paths(scenario.config, run_dir)
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    with FileLock(paths[0].with_name(".lock")):  # a sweep's jobs wait for the first one's forks
        return _gather(scenario, pool, paths, say)


def fork_caveats(scenario: Scenario, run_dir: Path) -> list[str]:
    """Return a warning if other or unknown code played the cached forks that a run will use."""
    return _about_code(fork_paths(scenario.config, run_dir), scenarios_code(scenario))


def forks_for_study(paths: Sequence[Path]) -> list[list[Fork]]:
    """Load several models' cached forks, with a warning if other or unknown code played them."""
    for caveat in _about_code(paths, hosts_code()):
        note_once(f"warning: {caveat}")
    return list(map(read_forks, paths))


def _about_code(paths: Sequence[Path], now: str) -> list[str]:
    made_by = (_content(path).get("code") for path in paths if path.exists())
    caveat = paths and about_other_code(f"files of forks in {paths[0].parent}", made_by, now)
    return [caveat] if caveat else []


def _gather(
    scenario: Scenario, pool: Pool, paths: list[Path], say: Callable[[str], None]
) -> list[list[Fork]]:
    hosts = forked_hosts(scenario.config).values()
    settings, code, folder = _settings(scenario), scenarios_code(scenario), paths[0].parent
    kept = {path: read_forks(path, settings) for path in paths if path.exists()}
    say(f"Forking {len(hosts) - len(kept):,} hosts; {len(kept):,} more are in {folder}.")
    jobs = {
        path: pool.submit(
            [replace(host, policy=each) for each in forking_policies(host.rng_seeds.policy)],
            pool.placement.device_of(number),
        )
        for number, (path, host) in enumerate(zip(paths, hosts, strict=True))
        if path not in kept
    }
    for path in list(jobs):
        kept[path] = forks_in(jobs.pop(path)())
        content = {"format": FORKS_FORMAT, "code": code, "settings": settings, "forks": kept[path]}
        write_atomically(path, gzip.compress(json.dumps(PLAIN.unstructure(content)).encode()))
        if len(kept) % max(len(hosts) // REPORTS, 1) == 0:
            say(f"forked {len(kept):,} of {len(hosts):,} hosts")
    return [kept[path] for path in paths]


def read_forks(path: Path, settings: dict[str, Any] | None = None) -> list[Fork]:
    """Load one model's cached measurements of how much modules help; refuse other `settings`."""
    content = _content(path)
    for key, own in (settings or {}).items():
        if (stored := content["settings"].get(key, own)) != own:
            raise ConfigError(
                f"The forks in {path.parent} were played with {key}={stored}, and this run has "
                f"{own}. Make them the same, or name another folder as policy.forks."
            )
    if content["format"] == 1:
        for state in (state for fork in content["forks"] for state in fork["states"]):
            units = state["signals"]["metrics"]["units"]
            units["is_plain_loss"] = units["quality"] != 1
    return PLAIN.structure(content["forks"], list[Fork])


def _content(path: Path) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(gzip.decompress(path.read_bytes()))
        check_format(content["format"], FORKS_FORMAT, path)
    except (OSError, EOFError, zlib.error, json.JSONDecodeError):
        raise ConfigError(f"{path} is damaged. Delete it, and that host is forked again.") from None
    return content


def _settings(scenario: Scenario) -> dict[str, Any]:
    config, task = scenario.config, scenario.task
    every = flattened(asdict(config))
    own = {key: value for key, value in every.items() if key.startswith(SETTINGS)}
    data = fingerprint(task) if isinstance(task, StoredTask) else None
    return own | {"task.data_dir": None, "data": data, "blueprints": list(scenario.blueprints)}
