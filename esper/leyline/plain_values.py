"""This module converts dataclasses to and from values that JSON and `weights_only` accept."""

from enum import IntEnum, StrEnum
from operator import attrgetter
from typing import Any

import cattrs
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

from esper.leyline.reports import Candidate

PLAIN = cattrs.Converter()
PLAIN.register_unstructure_hook(StrEnum, attrgetter("value"))
PLAIN.register_unstructure_hook(IntEnum, attrgetter("value"))


def store_under(kind: type, **keys: str) -> None:
    """Make a dataclass's fields serialise under other key names, to keep old files readable."""
    renamed: dict[str, Any] = {name: override(rename=key) for name, key in keys.items()}
    PLAIN.register_unstructure_hook(kind, make_dict_unstructure_fn(kind, PLAIN, **renamed))
    PLAIN.register_structure_hook(kind, make_dict_structure_fn(kind, PLAIN, **renamed))


store_under(Candidate, initial_change="jolt")
