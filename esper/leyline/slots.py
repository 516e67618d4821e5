"""This module says where slots sit in a model, and fixes the order in which they are listed."""

from collections.abc import Iterable
from dataclasses import dataclass

from esper.leyline.layouts import LAYOUTS

SLOT_ORDER = ("early", "mid", "late")


@dataclass(frozen=True)
class SlotSite:
    """A site is where a slot sits: on the output of `submodule`, which has `width` channels."""

    submodule: str
    width: int
    layout: str = "2d"
    barred: tuple[str, ...] = ()  # the blueprints that may not grow here

    @property
    def topology(self) -> str:
        """This is the family of blueprints that fit the site, such as `cnn`."""
        return LAYOUTS[self.layout].topology


Sites = dict[str, SlotSite]  # by slot


def topologies_of(sites: Sites) -> tuple[str, ...]:
    """Return the distinct topologies of the sites, in order."""
    return tuple(dict.fromkeys(site.topology for site in sites.values()))


def topology_of(sites: Sites) -> str:
    """Return one name for the sites' topologies, such as `cnn` or `cnn+mlp`."""
    return "+".join(topologies_of(sites))


def ordered_slots(names: Iterable[str]) -> tuple[str, ...]:
    """Sort slot names: early, mid and late come first, and any others keep their order."""
    given = list(names)
    return tuple(dict.fromkeys([*(name for name in SLOT_ORDER if name in given), *given]))
