"""Dataclasses as the plain values that JSON and `weights_only=True` take, and back."""

from enum import IntEnum, StrEnum
from operator import attrgetter

import cattrs

PLAIN = cattrs.Converter()
PLAIN.register_unstructure_hook(StrEnum, attrgetter("value"))
PLAIN.register_unstructure_hook(IntEnum, attrgetter("value"))
