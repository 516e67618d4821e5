"""Features that users add to the observation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from esper.config.registry import FEATURES, SLOT_FEATURES, Maker
from esper.errors import ConfigError, users_code
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import SLOT_ORDER


def register_feature(name: str, *, per_slot: bool = False) -> Callable[[Maker], Maker]:
    """Add a feature of your own, for Tamiyo's network to read.

    Args:
        name: What `features.names` calls it.
        per_slot: Whether there is one value for each slot, and not one for the host.

    Returns:
        A decorator, for a function that gives a number. It takes the signals, and then every
        slot's report or, if `per_slot`, one slot's. It takes `features.kwargs.NAME` by name.
    """
    own, other = (SLOT_FEATURES, FEATURES) if per_slot else (FEATURES, SLOT_FEATURES)
    add = own.register(name)
    other.pop(name, None)
    return add


@dataclass(frozen=True)
class UsersFeature:
    """It carries its function, since a worker may not have imported what registers that."""

    name: str
    read: Callable[[TrainingSignals, Any], float]
    slot: str | None = None

    def __call__(self, signals: TrainingSignals, reports: Reports) -> float:
        if self.slot and self.slot not in reports:
            return 0.0
        with users_code(f"The feature {self.name} fails at step {signals.metrics.step}"):
            seen = reports[self.slot] if self.slot else reports
            value, again = (float(self.read(signals, seen)) for _ in range(2))
        # It is read once to act and again to learn, so one with a memory would teach falsehoods.
        if math.isfinite(value) and value != again:
            raise ConfigError(
                f"The feature {self.name} gave {value:g} and then {again:g} for the same step. "
                "It must depend on its arguments alone."
            )
        return value

    def __str__(self) -> str:
        return f"{self.slot}.{self.name}" if self.slot else self.name


def users_features(chosen: Mapping[str, Mapping[str, Any]]) -> list[UsersFeature]:
    """From the settings of each, by its name."""
    found = []
    for name, kwargs in chosen.items():
        if name in SLOT_FEATURES:
            read = SLOT_FEATURES.configured(name, kwargs)
            found += [UsersFeature(name, read, slot) for slot in SLOT_ORDER]
        else:
            found.append(UsersFeature(name, FEATURES.configured(name, kwargs, SLOT_FEATURES)))
    return found
