"""This module is the registry of blueprints: the kinds of module that can be added to a model."""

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
    """This builds one kind of new module, in a version for each network type (CNN, MLP, ...)."""

    by_topology: Mapping[str, Blueprint]

    def __call__(self, width: int) -> nn.Module:
        return next(iter(self.by_topology.values()))(width)


@dataclass(frozen=True, eq=False)
class Configured:
    """This calls a user's function that creates an `nn.Module`, with preset keyword arguments."""

    blueprint: Blueprint
    kwargs: Mapping[str, Any]

    def __call__(self, width: int) -> nn.Module:
        return self.blueprint(width, **self.kwargs)


class BlueprintRegistry:
    """This registry lists the kinds of module (blueprints) that a policy can add to a model."""

    _blueprints: ClassVar[dict[str, Registry]] = {
        topology: Registry("blueprint", "blueprints.kwargs", arguments=1, parts=blueprints)
        for topology, blueprints in BUILT_IN.items()
    }

    @classmethod
    def register(cls, name: str, topology: str = "cnn") -> Callable[[B], B]:
        """Register your own kind of module (a blueprint), which a policy can then add to models.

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
        """Remove a kind of module (a blueprint) from those that a policy can add to models.

        Args:
            name: Its name.
            topology: As for `register`.
        """
        if name not in cls.blueprints(topology):
            raise ConfigError(f"No {topology} blueprint is named {name!r}.")
        del cls._blueprints[topology][name]

    @classmethod
    def blueprints(cls, topology: str = "cnn") -> dict[str, Blueprint]:
        """Return the kinds of module that can be added to one type of network, such as a CNN.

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
    """Return a constructor, by name, for each kind of module that suits any of the given layers."""
    return blueprints_of(topologies_of(sites))


def with_bars(site: SlotSite, blueprints: Mapping[str, Blueprint]) -> SlotSite:
    """Return a copy of a layer's record that bars adding modules meant for other network types."""
    foreign = (
        name
        for name, each in blueprints.items()
        if isinstance(each, BlueprintsByTopology) and site.topology not in each.by_topology
    )
    return replace(site, barred=tuple(dict.fromkeys((*site.barred, *foreign))))


def blueprints_of(topologies: Sequence[str]) -> dict[str, Blueprint]:
    """Return a constructor, by name, for each kind of module that these network types can gain."""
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
    """Return the `nn.Module` constructors with their keyword arguments preset from `settings`."""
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
    """Return the names of the built-in module types that mix information along a sequence."""
    return {
        name for name, build in BUILT_IN[topology].items() if isinstance(build(4), MixesPositions)
    }
