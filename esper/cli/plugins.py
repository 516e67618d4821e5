"""`plugins=`: the user's modules, whose tasks, policies and other parts then have names."""

import importlib
import sys
from pathlib import Path

from hydra.core.config_store import ConfigStore

from esper.config.registry import users_options
from esper.errors import ConfigError
from esper.files import full_path


def load_plugins(names: str | None) -> None:
    """Import modules or `.py` files, separated by commas. Never those that a run names."""
    if str(Path.cwd()) not in sys.path:  # an installed command lacks it, and users' hosts lie there
        sys.path.append(str(Path.cwd()))
    for name in _each(names):
        _import(name)
    if names:
        _offer_as_groups()


def portable(names: str) -> str:
    """The same plugins, from any folder."""
    return ",".join(str(full_path(n)) if n.endswith(".py") else n for n in _each(names))


def modules_of(names: str | None) -> list[str]:
    return [Path(name).stem if name.endswith(".py") else name for name in _each(names)]


def _each(names: str | None) -> list[str]:
    return [name.strip() for name in (names or "").split(",") if name.strip()]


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
    for group, options in users_options().items():
        for name, values in options.items():
            ConfigStore.instance().store(name, values, group=group)
