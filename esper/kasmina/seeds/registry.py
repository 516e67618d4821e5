"""This module looks up blueprints by topology and name: the built-in ones, and those of users."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeVar

from torch import nn

from esper.config.registry import Registry, refuse_kwargs, with_settings
from esper.errors import ConfigError, not_registered
from esper.kasmina.hosts.layers import Blueprint, MixesPositions
from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.kasmina.seeds.dense_blueprints import MLP_BLUEPRINTS, TRANSFORMER_BLUEPRINTS
from esper.kasmina.seeds.map_blueprints import map_blueprints
from esper.leyline.slots import Sites, SlotSite, topologies_of
from esper.seeding import seeded

B = TypeVar("B", bound=Blueprint)
BUILT_IN = {
    "cnn": CNN_BLUEPRINTS,
    "transformer": TRANSFORMER_BLUEPRINTS,
    "mlp": MLP_BLUEPRINTS,
    "cnn1d": map_blueprints(1),
    "cnn3d": map_blueprints(3),
}


@dataclass(frozen=True, eq=False)
class BlueprintsByTopology:
    """This holds each topology's blueprint of one name, for a model that mixes topologies."""

    by_topology: Mapping[str, Blueprint]

    def __call__(self, width: int) -> nn.Module:
        return next(iter(self.by_topology.values()))(width)


@dataclass(frozen=True, eq=False)
class Configured:
    """This binds a user's blueprint to its settings, which its seeds then save with them."""

    blueprint: Blueprint
    kwargs: Mapping[str, Any]

    def __call__(self, width: int) -> nn.Module:
        return self.blueprint(width, **self.kwargs)


class BlueprintRegistry:
    """The kinds of seed that policies choose among."""

    _blueprints: ClassVar[dict[str, Registry]] = {
        topology: Registry("blueprint", "blueprints.kwargs", arguments=1, parts=blueprints)
        for topology, blueprints in BUILT_IN.items()
    }

    @classmethod
    def register(cls, name: str, topology: str = "cnn") -> Callable[[B], B]:
        """Add a blueprint of your own.

        Args:
            name: What recipes and settings call it.
            topology: What it takes: `"mlp"` for (batch, features); `"cnn1d"`, `"cnn"` or `"cnn3d"`
                for maps with their channels first; `"transformer"` for (batch, tokens, features).

        Returns:
            A decorator, for a function or class that takes a slot's width and returns a module.
            It takes `blueprints.kwargs.NAME` by name.
        """
        built_in = cls.blueprints(topology).keys() & BUILT_IN[topology]
        return cls._blueprints[topology].register(name, built_in)

    @classmethod
    def unregister(cls, name: str, topology: str = "cnn") -> None:
        """Remove a blueprint.

        Args:
            name: Its name.
            topology: As for `register`.
        """
        if name not in cls.blueprints(topology):
            raise ConfigError(f"No {topology} blueprint is named {name!r}.")
        del cls._blueprints[topology][name]

    @classmethod
    def blueprints(cls, topology: str = "cnn") -> dict[str, Blueprint]:
        """List a topology's blueprints.

        Args:
            topology: As for `register`.

        Returns:
            Each by its name, in the order of Tamiyo's blueprint head.
        """
        if topology not in cls._blueprints:
            known = ", ".join(cls._blueprints)
            raise ConfigError(f"topology must be one of {known}; got {topology!r}.")
        return dict(cls._blueprints[topology])


def blueprints_for(sites: Sites) -> dict[str, Blueprint]:
    """Return every blueprint that could grow in any of these sites, by name."""
    return blueprints_of(topologies_of(sites))


def with_bars(site: SlotSite, blueprints: Mapping[str, Blueprint]) -> SlotSite:
    """Return the site with the blueprints of other topologies added to those that it bars."""
    foreign = (
        name
        for name, each in blueprints.items()
        if isinstance(each, BlueprintsByTopology) and site.topology not in each.by_topology
    )
    return replace(site, barred=tuple(dict.fromkeys((*site.barred, *foreign))))


def blueprints_of(topologies: Sequence[str]) -> dict[str, Blueprint]:
    """Return the blueprints of these topologies, by name."""
    each = {topology: BlueprintRegistry.blueprints(topology) for topology in topologies}
    if len(each) == 1:
        return each.popitem()[1]
    names = (name for blueprints in each.values() for name in blueprints)
    return {
        name: BlueprintsByTopology({t: own[name] for t, own in each.items() if name in own})
        for name in names
    }


def configured(
    blueprints: Mapping[str, Blueprint], settings: Mapping[str, Mapping[str, Any]]
) -> dict[str, Blueprint]:
    """Bind each blueprint to the settings under its name, and refuse settings that do not fit."""
    if unknown := [name for name in settings if name not in blueprints]:
        raise not_registered("A name in blueprints.kwargs", unknown[0], list(blueprints))
    return {name: _configured(name, each, settings.get(name)) for name, each in blueprints.items()}


def _configured(name: str, blueprint: Blueprint, kwargs: Mapping[str, Any] | None) -> Blueprint:
    if not kwargs:
        return blueprint
    if isinstance(blueprint, BlueprintsByTopology):
        own = blueprint.by_topology
        return BlueprintsByTopology(
            {topology: _configured(name, own[topology], kwargs) for topology in own}
        )
    if any(blueprint is built_in.get(name) for built_in in BUILT_IN.values()):
        refuse_kwargs("blueprints", kwargs, name)
    with_settings(f"The blueprint {name}", blueprint, kwargs, arguments=1)
    return Configured(blueprint, kwargs)


@seeded(0)
def mixing_blueprints(topology: str) -> set[str]:
    """Name the built-in blueprints in which one position of a sequence reads others."""
    return {
        name for name, build in BUILT_IN[topology].items() if isinstance(build(4), MixesPositions)
    }
