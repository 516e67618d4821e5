"""Six settings have two names: the key that the docs use, and `TrainingConfig`'s field."""

from collections.abc import Collection, Mapping
from typing import Any

from esper.errors import ConfigError

FIELD_OF_KEY = {
    "rounds": "n_episodes",
    "envs": "n_envs",
    "episode_length": "max_epochs",
    "ppo_epochs": "ppo_updates_per_batch",
    "memory_size": "lstm_hidden_dim",
    "entropy_anneal_rounds": "entropy_anneal_episodes",
}
KEY_OF_FIELD = {name: key for key, name in FIELD_OF_KEY.items()}


class FieldAlias:
    """A key as an attribute, which reads and writes its field."""

    def __set_name__(self, owner: type, key: str) -> None:
        self.field = FIELD_OF_KEY[key]

    def __get__(self, config: object, owner: type) -> int:
        value: int = getattr(owner if config is None else config, self.field)
        return value

    def __set__(self, config: object, value: int) -> None:
        setattr(config, self.field, value)


def refuse_both(names: Collection[Any], advice: str = "Keep one.") -> None:
    for key, name in FIELD_OF_KEY.items():
        if key in names and name in names:
            raise ConfigError(f"Cannot specify both {key} and {name}: they are the same. {advice}")


def as_fields(values: Mapping[Any, Any]) -> dict[str, Any]:
    refuse_both(values)
    return {FIELD_OF_KEY.get(key, key): value for key, value in values.items()}


def as_keys(values: Mapping[Any, Any]) -> dict[str, Any]:
    refuse_both(values)
    return {KEY_OF_FIELD.get(name, name): value for name, value in values.items()}
