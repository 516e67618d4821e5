"""Esper: networks that grow while they train. The names here are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from esper.config import TrainingConfig
from esper.errors import ConfigError, EsperError

if TYPE_CHECKING:
    from esper.api.evaluation import evaluate
    from esper.api.reporting import report
    from esper.api.training import TrainingResult, resume, train
    from esper.kasmina.registry import BlueprintRegistry

__all__ = [
    "BlueprintRegistry",
    "ConfigError",
    "EsperError",
    "TrainingConfig",
    "TrainingResult",
    "evaluate",
    "report",
    "resume",
    "train",
]

# These need torch, which takes seconds to load, so they are imported when first used.
_LAZY = {
    "BlueprintRegistry": "esper.kasmina.registry",
    "TrainingResult": "esper.api.training",
    "evaluate": "esper.api.evaluation",
    "report": "esper.api.reporting",
    "resume": "esper.api.training",
    "train": "esper.api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'esper' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
