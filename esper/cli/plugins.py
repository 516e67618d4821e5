"""`plugins=`: the user's modules, whose tasks, blueprints and rewards then have names."""

import importlib
import sys
from collections.abc import Sequence
from pathlib import Path

from hydra.core.config_store import ConfigStore

from esper.errors import ConfigError
from esper.files import full_path


def load_plugins(names: str | None) -> None:
    """Import modules or `.py` files, separated by commas. They are never saved with a run."""
    if str(Path.cwd()) not in sys.path:  # an installed command lacks it, and users' hosts lie there
        sys.path.append(str(Path.cwd()))
    for name in filter(None, (each.strip() for each in (names or "").split(","))):
        _import(name)
    if names:
        _offer_as_groups()


def split_off(key: str, arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """The last value given for `key`, as it was typed, and the other arguments."""
    own = [each for each in arguments if each.lstrip("+").startswith(f"{key}=")]
    value = own[-1].partition("=")[2].strip("[]'\"") if own else None
    return value, [each for each in arguments if each not in own]


def _import(name: str) -> None:
    module = name
    if name.endswith(".py"):
        if not (path := full_path(name)).is_file():
            raise ConfigError(f"plugins names {path}, and there is no such file.")
        sys.path.insert(0, str(path.parent))  # workers get this search path too
        module = path.stem
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise ConfigError(f"Cannot import the plugin {name}: {error}.") from None
    if name.endswith(".py") and not path.samefile(found.__file__ or "."):
        raise ConfigError(f"The plugin {name} has the name of another module. Rename it.")


def _offer_as_groups() -> None:
    from esper.simic.rewards import USERS_REWARDS  # these load torch
    from esper.tasks.registry import USERS_TASKS

    for name in USERS_TASKS:
        ConfigStore.instance().store(name, {"dataset": name}, group="task")
    for name in USERS_REWARDS:
        ConfigStore.instance().store(name, {"family": name}, group="rewards")
