"""This module checks a command line before Hydra does, to give mistakes a clear message."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from esper.config import EvalConfig, GrowConfig, TrainingConfig, flattened
from esper.config.schema import checked, leaves, nearest_key, spec_of, unknown_key
from esper.config.spellings import ALIASES, refuse_both
from esper.config.training import COMMAND_KEYS
from esper.errors import ConfigError
from esper.files import full_path

SWEEP_GROUPS = ("experiment", "launcher", "sweeper")
CONFIG_DIR_FLAGS = ("--config-dir", "-cd")
_FLAGS_WITH_A_PATH = ("--config-path", "-cp", "--config-name", "-cn", *CONFIG_DIR_FLAGS)
_FLAGS_WITH_A_WORD = ("--cfg", "-c", "--package", "-p", "--info", "-i")
# The first word of a launcher's or sweeper's name, to its Hydra plugin and Esper's extra for it.
_PLUGINS = {
    "joblib": ("hydra_joblib_launcher", "joblib"),
    "slurm": ("hydra_submitit_launcher", "slurm"),
    "submitit": ("hydra_submitit_launcher", "slurm"),
    "optuna": ("hydra_optuna_sweeper", "optuna"),
}


@dataclass(frozen=True)
class Command:
    """This class lists the keys and flags that an `esper-*` command accepts, to check its input."""

    settings: dict[str, Field[Any]]  # by dotted command-line key
    other_keys: tuple[str, ...]
    takes_hydra_flags: bool

    @property
    def keys(self) -> set[str]:
        """Return every `key=value` key that the command accepts, section names included."""
        sections = {key.rpartition(".")[0] for key in self.settings} - {""}
        return {*self.settings, *sections, *self.other_keys}

    def is_in_kwargs(self, key: str) -> bool:
        """Say whether `key` lies under a `kwargs` setting, where any name is allowed."""
        part, found, _ = f"{key}.".partition("kwargs.")
        return bool(found) and f"{part}kwargs" in self.settings

    def is_path(self, key: str) -> bool:
        """Say whether the value of `key` is a file or a folder."""
        if key in self.settings:
            return spec_of(self.settings[key]).path
        return key in ("config_json", "resume", "hydra.run.dir", "hydra.sweep.dir")


TRAIN = Command(
    leaves(TrainingConfig),
    ("preset", "trust", *COMMAND_KEYS, *SWEEP_GROUPS),
    takes_hydra_flags=True,
)
EVAL = Command(leaves(EvalConfig), ("plugins", "trust"), takes_hydra_flags=False)
GROW = Command(leaves(GrowConfig), ("plugins", "resume"), takes_hydra_flags=False)


def split_off(key: str, arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Return the last value of `key=` on a command line, unparsed, and the other arguments."""
    own = [each for each in arguments if each.lstrip("+").startswith(f"{key}=")]
    value = own[-1].partition("=")[2].strip("[]'\"") if own else None
    return value, [each for each in arguments if each not in own]


def prepare(arguments: Sequence[str], command: Command) -> tuple[list[str], list[str]]:
    """Check a command line, and return its overrides and its flags in the form Hydra needs."""
    settings, flags = _split_flags(arguments, command)
    keys = [each.partition("=")[0] for each in settings]
    refuse_both([key.lstrip("+") for key in keys])
    sweeping = bool({"-m", "--multirun", "hydra.mode", *SWEEP_GROUPS} & {*flags, *keys})
    overrides = []
    for argument in (_renamed(each, command) for each in settings):
        key = argument.partition("=")[0]
        if argument.lstrip("+") in ("resume=", "resume=null"):
            raise ConfigError("resume must be the folder of a run or a sweep.")
        if key == "experiment" and key in command.keys:
            overrides.append(argument)  # it may be a path, which `request_for` resolves
        elif command.is_in_kwargs(key.lstrip("+")):
            overrides.append(f"++{argument.lstrip('+')}")
            _parse(overrides[-1])
        else:
            overrides.append(_quote_path(argument, command, sweeping))
            _check(_parse(overrides[-1]), command, sweeping)
    return overrides, flags


def unswept_keys(overrides: Sequence[str]) -> list[str]:
    """Return the keys that the command line sets to a single value, and so does not sweep."""
    latest = {each.key_or_group: each for each in map(_parse, overrides)}
    return [key for key, each in latest.items() if not each.is_sweep_override()]


def _split_flags(arguments: Sequence[str], command: Command) -> tuple[list[str], list[str]]:
    settings, flags, remaining = [], [], list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if not argument.startswith("-"):
            settings.append(argument)
            continue
        _check_flag(argument, remaining, command)
        flags.append(argument)
        if remaining and (
            argument in _FLAGS_WITH_A_PATH  # a run's folder has = in its name
            or (argument in _FLAGS_WITH_A_WORD and "=" not in remaining[0])
        ):
            flags.append(remaining.pop(0))
    return settings, flags


def _renamed(argument: str, command: Command) -> str:
    """Return a `key=value` argument with an alias key replaced by the setting's main name."""
    if command is GROW:  # its `policy` is a single name, and not a section
        argument = re.sub(r"^\+*policy\.kwargs", "policy_kwargs", argument)
    found = re.match(r"([+~]*(?:hydra\.sweeper\.params\.)?)(\w+)(=.*)", argument)
    if found and (key := ALIASES.get(found[2])) in command.settings:
        return f"{found[1]}{key}{found[3]}"
    return argument


def _check_flag(flag: str, following: Sequence[str], command: Command) -> None:
    name, _, value = flag.lstrip("-").partition("=")
    name = name.replace("-", "_")
    key = ALIASES.get(name, name)
    if key in command.keys:
        value = value or (following[0] if following and "=" not in following[0] else "VALUE")
        raise ConfigError(f"Settings take no dashes: write {key}={value} instead of {flag}.")
    if not command.takes_hydra_flags and flag.partition("=")[0] not in CONFIG_DIR_FLAGS:
        raise ConfigError(f"Unknown flag {flag}. See --help.")


def _parse(argument: str) -> Override:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        raise ConfigError(
            f'Cannot read {argument!r}. Write key=value, such as rounds=50 or "slots=[early,late]".'
        ) from None


def _quote_path(argument: str, command: Command, sweeping: bool) -> str:
    """Quote a path, since Hydra's grammar refuses `~`, accents and `=` in a bare value."""
    key, _, value = argument.partition("=")
    if (
        not command.is_path(key.lstrip("+"))
        or value in ("", "null")
        or "${" in value
        or value[0] in "'\""
    ):
        return argument
    paths = value.split(",") if sweeping and not key.startswith(("hydra.", "resume")) else [value]
    item = command.settings.get(key.lstrip("+"))
    quote = quoted if item and spec_of(item).relative else lambda path: quoted(full_path(path))
    return f"{key}={','.join(map(quote, paths))}"


def quoted(path: str | Path) -> str:
    """Quote a path for use as a value in a Hydra override."""
    return QuotedString(str(path), Quote.single).with_quotes()


def _check(override: Override, command: Command, sweeping: bool) -> None:
    key = override.key_or_group
    if key.removeprefix("hydra/") in ("launcher", "sweeper") and not override.is_sweep_override():
        require_plugin(key, str(override.value()))
    if key.startswith("hydra") or override.is_delete():
        return
    if key not in command.keys:
        if override.is_add():  # it may be a group of the user's own, so leave it to Hydra
            return
        raise unknown_key(key, nearest_key(key, sorted(command.keys)))
    if override.is_sweep_override() and not sweeping:
        raise ConfigError(
            f"{key} has several values. Add -m to sweep them, or write a list: [a,b]."
        )
    if key in command.settings:
        prefix = key[: key.rfind(".") + 1]
        for value in _values(override):
            if "${" not in str(value):
                checked(command.settings[key], value, prefix)


def _values(override: Override) -> list[Any]:
    if override.is_discrete_sweep():
        return [_parse(f"key={text}").value() for text in override.sweep_string_iterator()]
    return [] if override.is_sweep_override() else [override.value()]


TARGET_KEYS = [key for key in TRAIN.settings if key.endswith("._target_")]


def split_off_trust(arguments: Sequence[str], command: Command) -> tuple[list[str], list[str]]:
    """Return the import paths that `trust=` allows to run, and the other command-line arguments.

    A `_target_` key that this command has no setting for can only repeat a stored run's, so its
    value counts as trusted too.
    """
    trust, remaining = [], list(arguments)
    for key in ("trust", *(key for key in TARGET_KEYS if key not in command.settings)):
        names, remaining = split_off(key, remaining)
        trust += [name.strip(" '\"") for name in (names or "").split(",")]
    return [name for name in trust if name], remaining


def named_targets(composed: Mapping[str, Any]) -> list[str]:
    """Return the `_target_` import paths in the user's own Hydra config, which count as trusted."""
    values = flattened(composed)
    return [values[key] for key in TARGET_KEYS if values.get(key)]


def require_plugin(key: str, choice: str) -> None:
    """Refuse a launcher or sweeper whose Hydra plugin is not installed."""
    plugin, extra = _PLUGINS.get(choice.partition("_")[0], ("", ""))
    if plugin and not (find_spec("hydra_plugins") and find_spec(f"hydra_plugins.{plugin}")):
        raise ConfigError(
            f'{key}={choice} needs an extra. In Esper\'s clone, run: pip install ".[{extra}]"'
        )
