"""Blueprints by topology and name: the built-in ones, and those that users add."""

from collections.abc import Callable
from typing import ClassVar, TypeVar

from esper.errors import ConfigError
from esper.kasmina.cnn_blueprints import CNN_BLUEPRINTS
from esper.kasmina.layers import Blueprint
from esper.kasmina.transformer_blueprints import TRANSFORMER_BLUEPRINTS

B = TypeVar("B", bound=Blueprint)
BUILT_IN = {"cnn": CNN_BLUEPRINTS, "transformer": TRANSFORMER_BLUEPRINTS}


class BlueprintRegistry:
    _blueprints: ClassVar[dict[str, dict[str, Blueprint]]] = {
        topology: dict(blueprints) for topology, blueprints in BUILT_IN.items()
    }

    @classmethod
    def register(cls, name: str, topology: str = "cnn") -> Callable[[B], B]:
        """Decorate a function or class that takes a slot's width and returns a module."""

        def add(blueprint: B) -> B:
            if name in cls.blueprints(topology) and name in BUILT_IN[topology]:
                raise ConfigError(f"{name!r} is a built-in blueprint. Choose another name.")
            cls._blueprints[topology][name] = blueprint
            return blueprint

        return add

    @classmethod
    def unregister(cls, name: str, topology: str = "cnn") -> None:
        if name not in cls.blueprints(topology):
            raise ConfigError(f"No {topology} blueprint is named {name!r}.")
        del cls._blueprints[topology][name]

    @classmethod
    def blueprints(cls, topology: str = "cnn") -> dict[str, Blueprint]:
        """A topology's blueprints, in the order of Tamiyo's blueprint head."""
        if topology not in cls._blueprints:
            known = ", ".join(cls._blueprints)
            raise ConfigError(f"topology must be one of {known}; got {topology!r}.")
        return dict(cls._blueprints[topology])
