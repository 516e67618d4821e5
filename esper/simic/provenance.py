"""This module records a run's code and data, and holds a resumed run to what it began with."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from importlib import import_module, metadata
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from esper.config import TrainingConfig, flattened
from esper.config.registry import REGISTRIES
from esper.errors import ConfigError
from esper.files import write_atomically
from esper.kasmina.seeds.registry import BlueprintRegistry
from esper.leyline.slots import topologies_of
from esper.runs.folder import GIVEN_RECIPE_FILE, POLICY_FILE, holds_run
from esper.runs.provenance import (
    DISTRIBUTION,
    Launch,
    Provenance,
    code_fingerprint,
    command_line,
    commit,
    read_provenance,
    this_machine,
)
from esper.simic.scenario import NO_SIZING, Scenario
from esper.tamiyo.policy_file import read_policy
from esper.tasks.fingerprint import fingerprint
from esper.tasks.task import StoredTask

SCRIPT = "__main__"  # stands for all code that cannot be imported by a name
HOST_MODULES = (
    *(f"esper.kasmina.seeds.{kind}_blueprints" for kind in ("cnn", "dense", "map")),
    *("esper.kasmina.seeds.seed", "esper.kasmina.hosts"),
    *("esper.tasks.assorted", "esper.tasks.hosts", "esper.tasks.mix"),
)


def plugins_to_require(scenario: Scenario) -> list[str]:
    """Return the names of the plugin modules that must be imported to repeat or resume a run."""
    modules = _by_module(_registered(scenario)).keys() - {SCRIPT}
    return sorted({*scenario.config.required_plugins, *modules})


def provenance_of(
    scenario: Scenario, run_dir: Path, rounds_done: int, warn: Callable[[str], None]
) -> Provenance | None:
    """Return the run's record of data, code and hardware, with this launch added.

    An existing run that never had such a record gives None.
    """
    earlier = read_provenance(run_dir)
    if earlier is None and holds_run(run_dir):
        return None
    assert isinstance(scenario.task, StoredTask)
    data, launch = fingerprint(scenario.task), _this_launch(scenario, rounds_done + 1)
    if earlier is None or not rounds_done:
        config, no_sizing = scenario.config, _why_no_sizing(scenario)
        if no_sizing:
            warn(NO_SIZING.format(no_sizing))
        return Provenance(data, [launch], config.race_rounds, _source(config), no_sizing)
    if data != earlier.data:
        raise ConfigError(
            f"{run_dir} was trained on other data: its fingerprint was {earlier.data[:12]}, and "
            f"is now {data[:12]}. Put that data back, or start a new run."
        )
    kept = [each for each in earlier.launches if each.first_round <= rounds_done]
    for before in kept[-1:]:
        if lost := [name for name in before.blueprints if name not in launch.blueprints]:
            raise ConfigError(f"{run_dir} had the blueprint {lost[0]}. Register it again.")
        if (before.plugins, before.blueprints) != (launch.plugins, launch.blueprints):
            warn("The run's plugins have changed. A report will count it as another experiment.")
    has_rounds_left = rounds_done < scenario.config.rounds
    return replace(earlier, launches=[*kept, launch] if has_rounds_left else kept)


def keep_recipe(
    config: TrainingConfig, run_dir: Path, rounds_done: int, warn: Callable[[str], None]
) -> None:
    """Copy the recipe that a run follows into its folder; on a resume, warn if it has changed."""
    if not config.policy.recipe:
        return
    given, copy = Path(config.policy.recipe), run_dir / GIVEN_RECIPE_FILE
    if rounds_done and copy.exists():
        if not given.is_file() or given.read_bytes() != copy.read_bytes():
            warn(f"{given} has changed, so the run goes on with its own copy, {copy.name}.")
        return
    if rounds_done:
        warn(f"The run kept no copy of {given}, so it goes on with that file as it is now.")
    write_atomically(copy, given.read_bytes())


def with_kept_recipe(config: TrainingConfig, run_dir: Path) -> TrainingConfig:
    """Return a run's settings with `policy.recipe` naming its own copy, if it has one."""
    if not (config.policy.recipe and (copy := run_dir / GIVEN_RECIPE_FILE).exists()):
        return config
    return replace(config, policy=replace(config.policy, recipe=str(copy)))


def hosts_code(*others: ModuleType | Callable[..., Any]) -> str:
    """Return a fingerprint of Esper's blueprints, hosts and host generator, with `others`."""
    return code_fingerprint(*map(import_module, HOST_MODULES), *others)


def scenarios_code(scenario: Scenario) -> str:
    """Return a fingerprint of the blueprints and hosts that a run uses, with the user's own."""
    host = scenario.config.task.host
    parts = [*_blueprints(scenario), *([] if host.is_built_in else [host.builder()])]
    # Of a script only the definitions count, as in `_plugins`.
    own = (
        used if name == SCRIPT else [sys.modules[name]]
        for name, used in sorted(_by_module(parts).items())
    )
    return hosts_code(*chain(*own))


def _why_no_sizing(scenario: Scenario) -> str | None:
    """Return why `start_small` has no effect on a run that sets it, or else None."""
    config, settings = scenario.config, scenario.config.policy
    if config.starts_small and settings.init_from and settings.kind.rewarded:
        first = read_policy(Path(settings.init_from), [str(settings.network._target_)])
        if not first.fit.view.wakes:
            return "the policy in policy.init_from cannot choose a size"
    return scenario.why_no_sizing


def _source(config: TrainingConfig) -> str | None:
    """Return a hash of the recipe or the trained policy that a run starts from, if it has one."""
    path = Path(config.policy.recipe or config.policy.init_from or "")
    path = path / POLICY_FILE if config.policy.init_from and path.is_dir() else path
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def _this_launch(scenario: Scenario, first_round: int) -> Launch:
    ran_on = scenario.choice.ran_on
    gpus = range(torch.cuda.device_count() if ran_on.device == "cuda" else 0)
    hardware = this_machine() | asdict(ran_on) | {"gpus": [*map(torch.cuda.get_device_name, gpus)]}
    version, blueprints = metadata.version(DISTRIBUTION), list(scenario.blueprints)
    return Launch(
        first_round, command_line(), version, commit(), _plugins(scenario), blueprints, hardware
    )


def _plugins(scenario: Scenario) -> dict[str, str | None]:
    """Return a hash of each plugin, and of every other module of the user's that the run calls."""
    config = scenario.config
    targets = [part.builder() for part in config.parts if not part.is_built_in]
    used = _by_module([*_registered(scenario), *targets])
    return {
        # The rest of a script is left out, since that is where the random seed is changed.
        name: _hash_of_definitions(used[name]) if name == SCRIPT else _hash_of_module(name)
        for name in sorted({*config.required_plugins, *used})
    }


def _registered(scenario: Scenario) -> list[Any]:
    """Return the registered classes and functions, such as module types, that a run may use."""
    parts, settings = _blueprints(scenario), flattened(scenario.config.to_dict())
    for registry in REGISTRIES:
        named = settings.get(registry.key) or []
        parts += [registry.get(name) for name in ([named] if isinstance(named, str) else named)]
    return parts


def _blueprints(scenario: Scenario) -> list[Any]:
    each = map(BlueprintRegistry.blueprints, topologies_of(scenario.task.sites))
    return [blueprint for named in each for blueprint in named.values()]


def _by_module(callables: Iterable[Any]) -> dict[str, list[Any]]:
    """Group the callables that are not Esper's by the module that defines them."""
    found: dict[str, list[Any]] = {}
    for each in filter(None, callables):
        while isinstance(each, partial):
            each = each.func
        module = getattr(each, "__module__", None) or SCRIPT
        if module.partition(".")[0] != "esper":
            found.setdefault(module if module in sys.modules else SCRIPT, []).append(each)
    return found


def _hash_of_module(name: str) -> str | None:
    """Return a hash of a module's source, or of all the Python files of a package."""
    module = sys.modules.get(name)
    files = [file for at in getattr(module, "__path__", ()) for file in Path(at).rglob("*.py")]
    with suppress(OSError, TypeError):
        sources = sorted(files) or [Path(inspect.getfile(module))]  # type: ignore[arg-type]
        return hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()
    return None


def _hash_of_definitions(callables: Iterable[Any]) -> str | None:
    with suppress(OSError, TypeError):  # as for code that was typed at a prompt
        return hashlib.sha256("".join(map(inspect.getsource, callables)).encode()).hexdigest()
    return None
