"""Esper: networks that grow while they train. The names here are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from esper.config import TrainingConfig
from esper.errors import ConfigError, EsperError

if TYPE_CHECKING:
    from esper.api.attaching import Controller, attach
    from esper.api.evaluation import evaluate
    from esper.api.growing import grow
    from esper.api.grown import GrowthResult, restore
    from esper.api.reporting import report
    from esper.api.training import TrainingResult, resume, train
    from esper.kasmina.grown import GrownModel
    from esper.kasmina.registry import BlueprintRegistry
    from esper.leyline.growth import StepRecord
    from esper.simic.rewards import register_reward
    from esper.tasks.custom import CustomTask
    from esper.tasks.registry import register_task

__all__ = [
    "BlueprintRegistry",
    "ConfigError",
    "Controller",
    "CustomTask",
    "EsperError",
    "GrownModel",
    "GrowthResult",
    "StepRecord",
    "TrainingConfig",
    "TrainingResult",
    "attach",
    "evaluate",
    "grow",
    "register_reward",
    "register_task",
    "report",
    "restore",
    "resume",
    "train",
]

# These need torch, which takes seconds to load, so they are imported when first used.
_LAZY = {
    "BlueprintRegistry": "esper.kasmina.registry",
    "Controller": "esper.api.attaching",
    "CustomTask": "esper.tasks.custom",
    "GrownModel": "esper.kasmina.grown",
    "GrowthResult": "esper.api.grown",
    "StepRecord": "esper.leyline.growth",
    "TrainingResult": "esper.api.training",
    "attach": "esper.api.attaching",
    "evaluate": "esper.api.evaluation",
    "grow": "esper.api.growing",
    "register_reward": "esper.simic.rewards",
    "register_task": "esper.tasks.registry",
    "report": "esper.api.reporting",
    "restore": "esper.api.grown",
    "resume": "esper.api.training",
    "train": "esper.api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'esper' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
