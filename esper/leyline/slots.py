"""Where slots sit, and their one order, for features, masks and reports alike."""

from collections.abc import Iterable
from dataclasses import dataclass

from esper.leyline.layouts import LAYOUTS

SLOT_ORDER = ("early", "mid", "late")


@dataclass(frozen=True)
class SlotSite:
    """Where a slot sits: on the output of this submodule, which has this many channels."""

    submodule: str
    width: int
    layout: str = "2d"
    barred: tuple[str, ...] = ()  # those of the model's blueprints that may not grow here

    @property
    def topology(self) -> str:
        return LAYOUTS[self.layout].topology


Sites = dict[str, SlotSite]  # by slot


def topologies_of(sites: Sites) -> tuple[str, ...]:
    return tuple(dict.fromkeys(site.topology for site in sites.values()))


def topology_of(sites: Sites) -> str:
    """Such as `cnn` or, for a model that mixes them, `cnn+mlp`."""
    return "+".join(topologies_of(sites))


def ordered_slots(names: Iterable[str]) -> tuple[str, ...]:
    """Early, mid, late, then any other names as they are given: in the order in which they run."""
    given = list(names)
    return tuple(dict.fromkeys([*(name for name in SLOT_ORDER if name in given), *given]))
