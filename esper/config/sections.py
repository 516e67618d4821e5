"""This module defines the settings for hardware, PPO, rewards, logging and user extensions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from esper.config.registry import Part, refuse_kwargs
from esper.config.schema import Settings, setting
from esper.errors import ConfigError

FAMILIES, MODES = ("gain", "contribution", "loss"), ("shaped", "sparse")
LEVELS = ("NORMAL", "DEBUG")
BY_NAME = "Their keyword arguments, each as NAME.SETTING."


def kernels_setting() -> Any:
    """Declare the setting for whether a CNN runs on the fused CPU kernels."""
    about = "Esper's fused CPU kernels, or PyTorch's; auto is fused where they are available."
    return setting("auto", about, choices=("auto", "fused", "torch"))


@dataclass
class HardwareConfig(Settings):
    """These settings say on which devices models are trained, with which precision and kernels."""

    prefix: ClassVar[str] = "hardware."
    backend: str = setting(
        "auto", "Where environments run.", choices=("auto", "cpu", "cuda", "multi_gpu", "ray")
    )
    workers: int | None = setting(
        None, "Worker processes; null is one for each usable core, or GPU.", within=(1, 1024)
    )
    devices: list[str] | None = setting(None, "Devices to spread the environments over.")
    address: str | None = setting(None, "ray: the cluster to join; null starts a local one.")
    amp: bool = setting(False, "Train hosts in mixed precision.")
    amp_dtype: str = setting(
        "auto",
        "The low precision; auto is bfloat16, or float16 on a GPU without it.",
        choices=("auto", "float16", "bfloat16"),
    )
    compile: bool = setting(False, "Pass hosts and the policy network through torch.compile.")
    hang_seconds: float = setting(
        900.0, "A worker process that takes this long over a step is replaced.", within=(1, 1e6)
    )
    kernels: str = kernels_setting()
    deterministic: bool = setting(
        True, "On a GPU, use only deterministic kernels, so that a host and its twin match."
    )


@dataclass
class PPOConfig(Settings):
    """These settings are the hyperparameters of PPO, which trains the policy that adds modules."""

    prefix: ClassVar[str] = "ppo."
    lr: float = setting(3e-4, "Adam's learning rate.", within=(1e-8, 1))
    bias_lr: float | None = setting(
        None, "The learning rate of the policy heads' biases; null is ppo.lr.", within=(1e-8, 1)
    )
    momentum: float = setting(0.9, "Adam's first beta.", within=(0, 0.9999))
    clip_ratio: float = setting(
        0.2, "The probability ratio is clipped to within this distance of 1.", within=(1e-6, 1)
    )
    value_clip: float = setting(
        1.0,
        "The value function's clip range, in standard deviations of the round's returns.",
        within=(1e-6, 1e6),
    )
    value_coef: float = setting(0.5, "Weight of the value loss.", within=(0, 1000))
    gamma: float = setting(0.995, "The discount factor.", within=(0, 1))
    gae_lambda: float = setting(0.98, "GAE's lambda.", within=(0, 1))
    target_kl: float | None = setting(
        0.03, "An update stops at 1.5 times this KL; null never stops.", within=(1e-12, 100)
    )
    max_ratio: float | None = setting(
        3.5, "An update also stops once an action is this many times likelier.", within=(1, 1e6)
    )
    max_grad_norm: float = setting(
        0.5, "The gradient's norm is clipped to this.", within=(1e-8, 1e6)
    )
    entropy_coef: float = setting(0.05, "Weight of the entropy bonus at first.", within=(0, 100))
    entropy_coef_end: float = setting(
        0.005, "Weight of the entropy bonus after annealing.", within=(0, 100)
    )
    entropy_floor: float = setting(
        0.01,
        "The least weight of the entropy bonus while the policy's entropy has collapsed.",
        within=(0, 100),
    )
    detail_entropy: float = setting(
        1.0, "A factor on the entropy bonus of every head but op and slot.", within=(0, 1000)
    )
    race_episodes: int = setting(
        0,
        "The first episodes compare simple growth plans, and the policy imitates the best. "
        "They are rounded up to whole rounds. policy.init_from or a warm start replaces them.",
        within=(0, 100_000),
    )


@dataclass
class RewardConfig(Settings):
    """These settings choose the reward function and its coefficients."""

    prefix: ClassVar[str] = "rewards."
    family: str = setting("gain", "gain, contribution, loss, or a reward of your own.")
    mode: str = setting(
        "shaped", "Whether the reward comes at every step, or only at the end.", choices=MODES
    )
    measure: str = setting(
        "loss",
        "gain: the metric by which a host is compared with its ungrown twin.",
        choices=("loss", "quality"),
    )
    loss_scale: float | None = setting(
        None,
        "gain, loss: points of reward for one nat of loss; null is 35, or 100 for text.",
        within=(1e-6, 1e6),
    )
    upkeep: float = setting(
        0.002, "gain: the penalty for each live seed, in points per step.", within=(0, 100)
    )
    stage_potential: float = setting(
        0.1,
        "contribution: potential-based shaping, in points for each stage that a seed passes.",
        within=(0, 100),
    )
    max_fall: float | None = setting(
        None,
        "loss: the most that one step can earn. A limit ranks fast learners below slow ones.",
        within=(1e-6, 1e6),
    )
    rollback_charge: float = setting(5.0, "Points lost when the host diverges.", within=(0, 1e6))
    kwargs: dict[str, Any] = setting({}, "Keyword arguments for a reward of your own.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.family in FAMILIES:
            refuse_kwargs("rewards", self.kwargs, self.family)


@dataclass
class TelemetryConfig(Settings):
    """These settings say how much is logged about each PPO update."""

    prefix: ClassVar[str] = "telemetry."
    level: str = setting("NORMAL", "How much detail is logged about a PPO update.", choices=LEVELS)
    anomaly_level: str = setting("DEBUG", "The level after an anomaly.", choices=LEVELS)
    anomaly_rounds: int = setting(3, "Rounds for which anomaly_level lasts.", within=(0, 100_000))


@dataclass
class TrainerConfig(Part):
    """These settings name the trainer class, which runs the policy's training loop."""

    prefix: ClassVar[str] = "trainer."
    built_in: ClassVar[str] = "esper.Trainer"
    _target_: str | None = setting(
        built_in, "The class that runs the rounds, or your subclass of it."
    )
    kwargs: dict[str, Any] = setting({}, "Keyword arguments for your own _target_.")


@dataclass
class LearnerConfig(Settings):
    """These settings choose the algorithm that trains the LSTM policy."""

    prefix: ClassVar[str] = "learner."
    name: str = setting("ppo", "lstm: what trains the policy; ppo, or a learner of your own.")
    kwargs: dict[str, Any] = setting({}, "Keyword arguments for a learner of your own.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.is_built_in:
            refuse_kwargs("learner", self.kwargs, self.name)

    @property
    def is_built_in(self) -> bool:
        """Say whether the learner is Esper's PPO."""
        return self.name == "ppo"


class PartList(Settings):
    """This base class is for settings that list user-written extensions, with `kwargs` for each."""

    names: list[str]
    kwargs: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.names)) < len(self.names):
            raise ConfigError(f"{self.prefix}names must name each once; got {self.names}.")
        _check_by_name(self.prefix, self.kwargs)
        if unused := [name for name in self.kwargs if name not in self.names]:
            raise ConfigError(f"{self.prefix}kwargs.{unused[0]} needs it in {self.prefix}names.")

    @property
    def chosen(self) -> dict[str, dict[str, Any]]:
        """Return the keyword arguments of each listed extension, by its name."""
        return {name: self.kwargs.get(name, {}) for name in self.names}


@dataclass
class FeaturesConfig(PartList):
    """These settings list user-written functions that add inputs to the policy's observation."""

    prefix: ClassVar[str] = "features."
    names: list[str] = setting(
        [], "Features of your own, to add to the policy's observation.", may_be_empty=True
    )
    kwargs: dict[str, Any] = setting({}, BY_NAME)


@dataclass
class CallbacksConfig(PartList):
    """These settings list the user-written callbacks that receive a training run's events."""

    prefix: ClassVar[str] = "callbacks."
    names: list[str] = setting(
        [], "Callbacks of your own, which are called with each event.", may_be_empty=True
    )
    kwargs: dict[str, Any] = setting({}, BY_NAME)


@dataclass
class BlueprintsConfig(Settings):
    """These settings configure the user's own blueprints: layer types that a policy can add."""

    prefix: ClassVar[str] = "blueprints."
    kwargs: dict[str, Any] = setting({}, f"Blueprints of your own. {BY_NAME}")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_by_name(self.prefix, self.kwargs)


def _check_by_name(prefix: str, kwargs: Mapping[str, Any]) -> None:
    for name, settings in kwargs.items():
        if not isinstance(settings, Mapping):
            raise ConfigError(f"Write {prefix}kwargs.NAME.{name}, with the name of its part.")


def budget_setting(default: str | None = "batches") -> Any:
    """Declare the setting for whether compared models train for equal FLOPs or equal batches."""
    about = "Whether a grown host and its ungrown twin get equal compute, or equal batches."
    about += "" if default else " null is the run's own."
    return setting(default, about, choices=("compute", "batches"))
