"""This package defines every setting, with its default, its limits and its meaning.

Importing it loads neither torch nor Hydra. Only `composer` needs Hydra, to read the presets.
"""

from esper.config.commands import EvalConfig, GrowConfig
from esper.config.policy import POLICY_KINDS, HeuristicConfig, NetworkConfig, PolicyConfig
from esper.config.presets import flattened, overlay
from esper.config.sections import (
    MODES,
    CallbacksConfig,
    HardwareConfig,
    LearnerConfig,
    PPOConfig,
    RewardConfig,
    TelemetryConfig,
    TrainerConfig,
)
from esper.config.task import VISION_SETS, HostConfig, TaskConfig
from esper.config.training import TrainingConfig, preset

__all__ = [
    "MODES",
    "POLICY_KINDS",
    "VISION_SETS",
    "CallbacksConfig",
    "EvalConfig",
    "GrowConfig",
    "HardwareConfig",
    "HeuristicConfig",
    "HostConfig",
    "LearnerConfig",
    "NetworkConfig",
    "PPOConfig",
    "PolicyConfig",
    "RewardConfig",
    "TaskConfig",
    "TelemetryConfig",
    "TrainerConfig",
    "TrainingConfig",
    "flattened",
    "overlay",
    "preset",
]
