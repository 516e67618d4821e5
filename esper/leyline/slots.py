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
        """This is the family of modules, such as `cnn`, that suits the tensor layout here."""
        return LAYOUTS[self.layout].topology


Sites = dict[str, SlotSite]  # by slot


def topologies_of(sites: Sites) -> tuple[str, ...]:
    """Return the distinct layer families, such as `cnn` and `mlp`, of the attachment points."""
    return tuple(dict.fromkeys(site.topology for site in sites.values()))


def topology_of(sites: Sites) -> str:
    """Join the attachment points' layer families into one name, such as `cnn+mlp`."""
    return "+".join(topologies_of(sites))


def ordered_slots(names: Iterable[str]) -> tuple[str, ...]:
    """Sort attachment points' names: early, mid and late first, then the others as given."""
    given = list(names)
    return tuple(dict.fromkeys([*(name for name in SLOT_ORDER if name in given), *given]))
