"""This module describes and orders slots: the places in a model where modules can be added."""

from collections.abc import Iterable
from dataclasses import dataclass

from esper.leyline.layouts import LAYOUTS

SLOT_ORDER = ("early", "mid", "late")


@dataclass(frozen=True)
class SlotSite:
    """A site names the submodule whose output a new module can attach to, and gives its shape."""

    submodule: str
    width: int
    layout: str = "2d"
    barred: tuple[str, ...] = ()  # the blueprints that may not grow here

    @property
    def topology(self) -> str:
        """This is the family of modules, such as `cnn`, that fits this submodule's output shape."""
        return LAYOUTS[self.layout].topology


Sites = dict[str, SlotSite]  # by slot


def topologies_of(sites: Sites) -> tuple[str, ...]:
    """Return the distinct kinds of layer, such as `cnn` or `mlp`, that modules can be added to."""
    return tuple(dict.fromkeys(site.topology for site in sites.values()))


def topology_of(sites: Sites) -> str:
    """Return one name, such as `cnn+mlp`, for the kinds of layer that modules can be added to."""
    return "+".join(topologies_of(sites))


def ordered_slots(names: Iterable[str]) -> tuple[str, ...]:
    """Return the names of the places to add modules, sorted: early, mid, late, then the rest."""
    given = list(names)
    return tuple(dict.fromkeys([*(name for name in SLOT_ORDER if name in given), *given]))
