"""The one order of slots, for features, masks and reports alike."""

from collections.abc import Iterable

SLOT_ORDER = ("early", "mid", "late")


def ordered_slots(names: Iterable[str]) -> tuple[str, ...]:
    """Early, mid, late, then any other names alphabetically."""
    given = set(names)
    return (*(name for name in SLOT_ORDER if name in given), *sorted(given - set(SLOT_ORDER)))
