"""Esper: networks that grow while they train. The names here are the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from esper.config import TrainingConfig
from esper.errors import ConfigError, EsperError

if TYPE_CHECKING:
    from esper.api.attaching import Controller, attach
    from esper.api.comparing import compare
    from esper.api.evaluation import evaluate
    from esper.api.growing import grow
    from esper.api.grown import GrowthResult, restore
    from esper.api.loading import RunTables, load
    from esper.api.reporting import report
    from esper.api.tables import table_inputs
    from esper.api.training import TrainingResult, resume, train
    from esper.evaluation.verdict import Comparison, Contender
    from esper.integrations.gymnasium import make_env
    from esper.kasmina.averages import match_seeds
    from esper.kasmina.grown import GrownModel
    from esper.kasmina.loading import load_state_dict
    from esper.kasmina.registry import BlueprintRegistry
    from esper.leyline.actions import FactoredAction, LifecycleOp, TamiyoDecision
    from esper.leyline.events import Anomaly, Notice, RoundFinished, RunFinished, RunStarted
    from esper.leyline.growth import StepRecord
    from esper.leyline.reports import SeedStateReport
    from esper.leyline.signals import TrainingSignals
    from esper.leyline.stages import SeedStage
    from esper.nissa.callbacks import StopRun, register_callback
    from esper.simic.buffer import RolloutBuffer
    from esper.simic.learners.users import register_learner
    from esper.simic.rewards import register_reward
    from esper.simic.trainer import Trainer
    from esper.tamiyo.masks import ActionMasks
    from esper.tamiyo.network import ActorCritic
    from esper.tamiyo.users import register_policy
    from esper.tamiyo.users_features import register_feature
    from esper.tasks.custom import CustomTask
    from esper.tasks.hosts import default_host
    from esper.tasks.registry import register_task

__all__ = [
    "ActionMasks",
    "ActorCritic",
    "Anomaly",
    "BlueprintRegistry",
    "Comparison",
    "ConfigError",
    "Contender",
    "Controller",
    "CustomTask",
    "EsperError",
    "FactoredAction",
    "GrownModel",
    "GrowthResult",
    "LifecycleOp",
    "Notice",
    "RolloutBuffer",
    "RoundFinished",
    "RunFinished",
    "RunStarted",
    "RunTables",
    "SeedStage",
    "SeedStateReport",
    "StepRecord",
    "StopRun",
    "TamiyoDecision",
    "Trainer",
    "TrainingConfig",
    "TrainingResult",
    "TrainingSignals",
    "attach",
    "compare",
    "default_host",
    "evaluate",
    "grow",
    "load",
    "load_state_dict",
    "make_env",
    "match_seeds",
    "register_callback",
    "register_feature",
    "register_learner",
    "register_policy",
    "register_reward",
    "register_task",
    "report",
    "restore",
    "resume",
    "table_inputs",
    "train",
]

# These need torch, which takes seconds to load, so they are imported when first used.
_LAZY = {
    "ActionMasks": "esper.tamiyo.masks",
    "ActorCritic": "esper.tamiyo.network",
    "Anomaly": "esper.leyline.events",
    "BlueprintRegistry": "esper.kasmina.registry",
    "Comparison": "esper.evaluation.verdict",
    "Contender": "esper.evaluation.verdict",
    "Controller": "esper.api.attaching",
    "CustomTask": "esper.tasks.custom",
    "FactoredAction": "esper.leyline.actions",
    "GrownModel": "esper.kasmina.grown",
    "GrowthResult": "esper.api.grown",
    "LifecycleOp": "esper.leyline.actions",
    "Notice": "esper.leyline.events",
    "RolloutBuffer": "esper.simic.buffer",
    "RoundFinished": "esper.leyline.events",
    "RunFinished": "esper.leyline.events",
    "RunStarted": "esper.leyline.events",
    "RunTables": "esper.api.loading",
    "SeedStage": "esper.leyline.stages",
    "SeedStateReport": "esper.leyline.reports",
    "StepRecord": "esper.leyline.growth",
    "StopRun": "esper.nissa.callbacks",
    "TamiyoDecision": "esper.leyline.actions",
    "Trainer": "esper.simic.trainer",
    "TrainingResult": "esper.api.training",
    "TrainingSignals": "esper.leyline.signals",
    "attach": "esper.api.attaching",
    "compare": "esper.api.comparing",
    "default_host": "esper.tasks.hosts",
    "evaluate": "esper.api.evaluation",
    "grow": "esper.api.growing",
    "load": "esper.api.loading",
    "load_state_dict": "esper.kasmina.loading",
    "make_env": "esper.integrations.gymnasium",
    "match_seeds": "esper.kasmina.averages",
    "register_callback": "esper.nissa.callbacks",
    "register_feature": "esper.tamiyo.users_features",
    "register_learner": "esper.simic.learners.users",
    "register_policy": "esper.tamiyo.users",
    "register_reward": "esper.simic.rewards",
    "register_task": "esper.tasks.registry",
    "report": "esper.api.reporting",
    "restore": "esper.api.grown",
    "resume": "esper.api.training",
    "table_inputs": "esper.api.tables",
    "train": "esper.api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'esper' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
