"""This module maps the aliases of six settings, such as `n_envs`, to their main names."""

from collections.abc import Collection, Mapping
from typing import Any

from esper.errors import ConfigError

ALIASES = {
    "n_episodes": "rounds",
    "n_envs": "envs",
    "max_epochs": "episode_length",
    "ppo_updates_per_batch": "ppo_epochs",
    "lstm_hidden_dim": "memory_size",
    "entropy_anneal_episodes": "entropy_anneal_rounds",
}
ALIAS_OF = {key: alias for alias, key in ALIASES.items()}


class Alias:
    """This descriptor makes a setting's alternative name read and write the setting itself."""

    def __set_name__(self, owner: type, alias: str) -> None:
        self.key = ALIASES[alias]

    def __get__(self, config: object, owner: type) -> int:
        value: int = getattr(owner if config is None else config, self.key)
        return value

    def __set__(self, config: object, value: int) -> None:
        setattr(config, self.key, value)


def refuse_both(names: Collection[Any]) -> None:
    """Raise `ConfigError` if `names` holds both a setting's key and its alias."""
    for alias, key in ALIASES.items():
        if key in names and alias in names:
            raise ConfigError(
                f"Cannot specify both {key} and {alias}: they are the same. Keep one."
            )


def without_aliases(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Return a copy of `values` in which each alias is renamed to its setting's key."""
    refuse_both(values)
    return {ALIASES.get(name, name): value for name, value in values.items()}
