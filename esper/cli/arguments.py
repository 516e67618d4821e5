"""Checks a command line before Hydra does, so that a mistake gets a short and useful answer."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, QuotedString, Quote
from hydra.errors import HydraException

from esper.config import FIELD_OF_KEY, KEY_OF_FIELD, TrainingConfig
from esper.errors import ConfigError
from esper.presets import GROUPS
from esper.schema import checked, leaves, nearest_key, spec_of, unknown_key

SETTINGS = {KEY_OF_FIELD.get(name, name): item for name, item in leaves(TrainingConfig).items()}
_SECTIONS = {key.rpartition(".")[0] for key in SETTINGS} - {""}
KEYS = {*SETTINGS, *_SECTIONS, *GROUPS, "preset", "config_json"}
PATH_KEYS = {"config_json", "hydra.run.dir", "hydra.sweep.dir"} | {
    key for key, item in SETTINGS.items() if spec_of(item).path
}
_HYDRA_FLAGS_WITH_VALUE = {
    *("--cfg", "--package", "--info", "--config-path", "--config-name", "--config-dir"),
    *("-c", "-p", "-i", "-cp", "-cn", "-cd"),
}


def prepare(arguments: Sequence[str]) -> list[str]:
    """Refuse what is wrong, and return the rest as Hydra's parser needs it."""
    sweeping = "-m" in arguments or "--multirun" in arguments
    flags, overrides = [], []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if argument.startswith("-"):
            refuse_dashed_key(argument, remaining, KEYS | set(KEY_OF_FIELD))
            flags.append(argument)
            if argument in _HYDRA_FLAGS_WITH_VALUE and remaining and "=" not in remaining[0]:
                flags.append(remaining.pop(0))
        else:
            overrides.append(_quote_path(argument, sweeping))
            _check(parse(overrides[-1]), sweeping)
    return overrides + flags


def refuse_dashed_key(flag: str, following: Sequence[str], keys: Collection[str]) -> None:
    name, _, value = flag.lstrip("-").partition("=")
    name = name.replace("-", "_")
    if name in keys:
        value = value or (following[0] if following and "=" not in following[0] else "VALUE")
        key = KEY_OF_FIELD.get(name, name)
        raise ConfigError(f"Settings take no dashes: write {key}={value} instead of {flag}.")


def parse(argument: str) -> Override:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        raise ConfigError(
            f"Cannot read {argument!r}. Write key=value, such as rounds=50 or 'slots=[early,late]'."
        ) from None


def _quote_path(argument: str, sweeping: bool) -> str:
    """Hydra's grammar refuses `~`, accents and `=` in a value unless it is quoted."""
    key, _, value = argument.partition("=")
    if key.lstrip("+") not in PATH_KEYS or value in ("", "null") or value[0] in "'\"":
        return argument
    paths = value.split(",") if sweeping and not key.startswith("hydra.") else [value]
    quoted = (QuotedString(str(Path(path).expanduser()), Quote.single) for path in paths)
    return f"{key}={','.join(path.with_quotes() for path in quoted)}"


def _check(override: Override, sweeping: bool) -> None:
    key = override.key_or_group
    if key.startswith("hydra") or override.is_delete():
        return
    if key not in KEYS:
        if override.is_add():  # a group of the user's own, perhaps; Hydra will know
            return
        raise unknown_key(key, KEY_OF_FIELD.get(key) or nearest_key(key, KEYS))
    if override.is_sweep_override() and not sweeping:
        raise ConfigError(f"{key} has several values. Add -m to sweep them, or write a list: [a,b].")
    if key in SETTINGS:
        prefix = key.removesuffix(SETTINGS[key].name) if key not in FIELD_OF_KEY else ""
        for value in _values(override):
            if "${" not in str(value):
                checked(SETTINGS[key], value, prefix)


def _values(override: Override) -> list[Any]:
    if override.is_discrete_sweep():
        return [parse(f"key={text}").value() for text in override.sweep_string_iterator()]
    return [] if override.is_sweep_override() else [override.value()]
