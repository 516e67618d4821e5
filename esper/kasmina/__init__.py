"""Kasmina analyses a model, adds new modules (seeds) to it during training, and saves it.

A model that version 0.2.0 pickled names the modules that its classes were in then. Stand-ins for
those modules look each name up where it is now.
"""

import sys
from functools import partial
from importlib import import_module
from types import ModuleType

_MOVED = {
    "blending": "seeds.seed",
    "cnn_blueprints": "seeds.cnn_blueprints",
    "grown": "saving.grown",
    "layers": "hosts.layers",
    "loading": "saving.loading",
    "map_blueprints": "seeds.map_blueprints",
    "ownership": "seeds.ownership",
    "seed": "seeds.seed",
}


def _look_up(module: str, name: str) -> object:
    if name.startswith("__"):  # tools that scan `sys.modules` must not cause an import
        raise AttributeError(name)
    name = "MixingResidual" if name == "SightedResidual" else name
    return getattr(import_module(f"{__name__}.{module}"), name)


for _old, _new in _MOVED.items():
    _stand_in = sys.modules[f"{__name__}.{_old}"] = ModuleType(f"{__name__}.{_old}")
    vars(_stand_in)["__getattr__"] = partial(_look_up, _new)
