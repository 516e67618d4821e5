"""Every setting, with its default, its limits and its meaning: a file for each group. No torch."""

from esper.config.commands import EvalConfig, GrowConfig
from esper.config.hardware import HardwareConfig
from esper.config.heuristic import HeuristicConfig
from esper.config.host import HostConfig
from esper.config.own_parts import CallbacksConfig, LearnerConfig
from esper.config.policy import POLICY_KINDS, NetworkConfig, PolicyConfig
from esper.config.ppo import PPOConfig
from esper.config.presets import overlay
from esper.config.rewards import MODES, RewardConfig
from esper.config.structured import register
from esper.config.task import VISION_SETS, TaskConfig
from esper.config.telemetry import TelemetryConfig
from esper.config.trainer import TrainerConfig
from esper.config.training import TrainingConfig, flattened, preset, with_key_names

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
    "with_key_names",
]

register()  # so that `hydra.compose` needs nothing but `import esper`
