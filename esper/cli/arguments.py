"""Checks a command line before Hydra does, so that a mistake gets a short and useful answer."""

from collections.abc import Sequence
from dataclasses import Field, dataclass
from itertools import takewhile
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from esper.cli.experiments import offer_experiment
from esper.cli.structured import COMMAND_KEYS
from esper.cli.sweeps import require_plugin
from esper.config import KEY_OF_FIELD, EvalConfig, GrowConfig, TrainingConfig
from esper.errors import ConfigError
from esper.files import full_path
from esper.schema import checked, leaves, nearest_key, spec_of, unknown_key

SWEEP_GROUPS = ("experiment", "launcher", "sweeper")


@dataclass(frozen=True)
class Command:
    settings: dict[str, Field[Any]]  # by dotted command-line key
    other_keys: tuple[str, ...]
    takes_hydra_flags: bool

    @property
    def keys(self) -> set[str]:
        sections = {key.rpartition(".")[0] for key in self.settings} - {""}
        return {*self.settings, *sections, *self.other_keys}

    def is_path(self, key: str) -> bool:
        if key in self.settings:
            return spec_of(self.settings[key]).path
        return key in (*COMMAND_KEYS, "hydra.run.dir", "hydra.sweep.dir")


TRAIN = Command(
    {KEY_OF_FIELD.get(name, name): item for name, item in leaves(TrainingConfig).items()},
    ("preset", "plugins", *COMMAND_KEYS, *SWEEP_GROUPS),
    takes_hydra_flags=True,
)
EVAL = Command(leaves(EvalConfig), ("plugins",), takes_hydra_flags=False)
GROW = Command(leaves(GrowConfig), ("plugins",), takes_hydra_flags=False)

_HYDRA_FLAGS_WITH_VALUE = {
    *("--cfg", "--package", "--info", "--config-path", "--config-name", "--config-dir"),
    *("-c", "-p", "-i", "-cp", "-cn", "-cd"),
}


def prepare(arguments: Sequence[str], command: Command) -> list[str]:
    """Refuse what is wrong, and return the rest as Hydra's parser needs it."""
    sweeping = any(
        each in ("-m", "--multirun") or each.partition("=")[0] in (*SWEEP_GROUPS, "hydra.mode")
        for each in arguments
    )
    flags, overrides = [], []
    remaining = list(arguments)
    while remaining:
        argument = remaining.pop(0)
        if argument.startswith("-"):
            _check_flag(argument, remaining, command)
            flags.append(argument)
            if argument in _HYDRA_FLAGS_WITH_VALUE and remaining and "=" not in remaining[0]:
                flags.append(remaining.pop(0))
        elif argument.lstrip("+") in ("resume=", "resume=null"):
            raise ConfigError("resume must be the folder of a run.")
        elif argument.startswith("experiment=") and "experiment" in command.keys:
            overrides.append(f"experiment={offer_experiment(argument.partition('=')[2])}")
        elif argument.lstrip("+").startswith("task.host.kwargs"):  # its keys are the user's own
            overrides.append(f"++{argument.lstrip('+')}")
            _parse(overrides[-1])
        else:
            overrides.append(_quote_path(argument, command, sweeping))
            _check(_parse(overrides[-1]), command, sweeping)
    return overrides + flags


def unswept_keys(arguments: Sequence[str]) -> list[str]:
    overrides = (_parse(each) for each in takewhile(lambda each: each[0] != "-", arguments))
    latest = {each.key_or_group: each for each in overrides}
    return [key for key, each in latest.items() if not each.is_sweep_override()]


def _check_flag(flag: str, following: Sequence[str], command: Command) -> None:
    name, _, value = flag.lstrip("-").partition("=")
    name = name.replace("-", "_")
    key = KEY_OF_FIELD.get(name, name)
    if key in command.keys:
        value = value or (following[0] if following and "=" not in following[0] else "VALUE")
        raise ConfigError(f"Settings take no dashes: write {key}={value} instead of {flag}.")
    if not command.takes_hydra_flags:
        raise ConfigError(f"Unknown flag {flag}. See --help.")


def _parse(argument: str) -> Override:
    try:
        return OverridesParser.create().parse_override(argument)
    except HydraException:
        raise ConfigError(
            f"Cannot read {argument!r}. Write key=value, such as rounds=50 or 'slots=[early,late]'."
        ) from None


def _quote_path(argument: str, command: Command, sweeping: bool) -> str:
    """Hydra's grammar refuses `~`, accents and `=` in a value unless it is quoted."""
    key, _, value = argument.partition("=")
    if (
        not command.is_path(key.lstrip("+"))
        or value in ("", "null")
        or "${" in value
        or value[0] in "'\""
    ):
        return argument
    paths = value.split(",") if sweeping and not key.startswith("hydra.") else [value]
    quoted = (QuotedString(str(full_path(path)), Quote.single) for path in paths)
    return f"{key}={','.join(path.with_quotes() for path in quoted)}"


def _check(override: Override, command: Command, sweeping: bool) -> None:
    key = override.key_or_group
    if key.removeprefix("hydra/") in ("launcher", "sweeper") and not override.is_sweep_override():
        require_plugin(key, str(override.value()))
    if key.startswith("hydra") or override.is_delete():
        return
    if key not in command.keys:
        if override.is_add():  # a group of the user's own, perhaps; Hydra will know
            return
        raise unknown_key(key, KEY_OF_FIELD.get(key) or nearest_key(key, sorted(command.keys)))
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
