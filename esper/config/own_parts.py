"""`learner.`, `features.`, `callbacks.` and `blueprints.`: the settings of users' own parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from esper.config.registry import refuse_kwargs
from esper.config.schema import Settings, setting
from esper.errors import ConfigError

BY_NAME = "Their settings, each as NAME.SETTING."


@dataclass
class LearnerConfig(Settings):
    prefix: ClassVar[str] = "learner."
    name: str = setting("ppo", "lstm: what teaches her; ppo, or a learner of your own.")
    kwargs: dict[str, Any] = setting({}, "A learner of your own: its settings.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_built_in:
            refuse_kwargs("learner", self.kwargs, self.name)

    @property
    def is_built_in(self) -> bool:
        return self.name == "ppo"


class PartList(Settings):
    """A subclass declares `names` and `kwargs` as settings."""

    names: list[str]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.names)) < len(self.names):
            raise ConfigError(f"{self.prefix}names must name each once; got {self.names}.")
        _check_by_name(self.prefix, self.kwargs)
        if unused := [name for name in self.kwargs if name not in self.names]:
            raise ConfigError(f"{self.prefix}kwargs.{unused[0]} needs it in {self.prefix}names.")

    @property
    def chosen(self) -> dict[str, dict[str, Any]]:
        """The settings of each, by its name."""
        return {name: self.kwargs.get(name, {}) for name in self.names}


@dataclass
class FeaturesConfig(PartList):
    prefix: ClassVar[str] = "features."
    names: list[str] = setting([], "Features of your own, to add.", may_be_empty=True)
    kwargs: dict[str, Any] = setting({}, BY_NAME)


@dataclass
class CallbacksConfig(PartList):
    prefix: ClassVar[str] = "callbacks."
    names: list[str] = setting([], "Callbacks of your own, for each event.", may_be_empty=True)
    kwargs: dict[str, Any] = setting({}, BY_NAME)


@dataclass
class BlueprintsConfig(Settings):
    prefix: ClassVar[str] = "blueprints."
    kwargs: dict[str, Any] = setting({}, f"Blueprints of your own. {BY_NAME}")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_by_name(self.prefix, self.kwargs)


def _check_by_name(prefix: str, kwargs: Mapping[str, Any]) -> None:
    for name, settings in kwargs.items():
        if not isinstance(settings, Mapping):
            raise ConfigError(f"Write {prefix}kwargs.NAME.{name}, with the name of its part.")
