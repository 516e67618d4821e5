"""This module records a run's code and data, and refuses to resume it with different data."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from esper.config import flattened
from esper.config.registry import REGISTRIES
from esper.errors import ConfigError
from esper.kasmina.seeds.registry import BlueprintRegistry
from esper.leyline.slots import topologies_of
from esper.runs.folder import holds_run
from esper.runs.provenance import (
    DISTRIBUTION,
    Launch,
    Provenance,
    command_line,
    commit,
    read_provenance,
    this_machine,
)
from esper.simic.scenario import Scenario
from esper.tasks.fingerprint import fingerprint
from esper.tasks.task import StoredTask

SCRIPT = "__main__"  # stands for all code that cannot be imported by a name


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
        return Provenance(data, [launch])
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
    return Provenance(data, [*kept, launch] if has_rounds_left else kept)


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
    each = map(BlueprintRegistry.blueprints, topologies_of(scenario.task.sites))
    parts: list[Any] = [blueprint for named in each for blueprint in named.values()]
    settings = flattened(scenario.config.to_dict())
    for registry in REGISTRIES:
        named = settings.get(registry.key) or []
        parts += [registry.get(name) for name in ([named] if isinstance(named, str) else named)]
    return parts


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
