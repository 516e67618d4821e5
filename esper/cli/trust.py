"""The import paths that a command names, and that stored settings may therefore run."""

from collections.abc import Mapping, Sequence
from typing import Any

from esper.cli.arguments import TRAIN, Command, split_off
from esper.config import flattened

TARGET_KEYS = [key for key in TRAIN.settings if key.endswith("._target_")]


def split_off_trust(arguments: Sequence[str], command: Command) -> tuple[list[str], list[str]]:
    """What `trust=` lists, and the other arguments.

    A `_target_` that is no setting of this command can only repeat a run's, so it counts too.
    """
    trust, remaining = [], list(arguments)
    for key in ("trust", *(key for key in TARGET_KEYS if key not in command.settings)):
        names, remaining = split_off(key, remaining)
        trust += [name.strip(" '\"") for name in (names or "").split(",")]
    return [name for name in trust if name], remaining


def named_targets(composed: Mapping[str, Any]) -> list[str]:
    """Those of the command line and of the user's own YAML. `config_json` is not yet laid over."""
    values = flattened(composed)
    return [values[key] for key in TARGET_KEYS if values.get(key)]
