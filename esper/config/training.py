"""`TrainingConfig` holds all the settings of a run that trains a policy."""

import math
import os
import sys
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import wraps
from itertools import permutations
from typing import Any, Self, TypeVar

from esper.config.policy import PolicyConfig
from esper.config.presets import expand_groups, plain, read_option
from esper.config.registry import Part
from esper.config.schema import Settings, setting
from esper.config.sections import (
    FAMILIES,
    MODES,
    BlueprintsConfig,
    CallbacksConfig,
    FeaturesConfig,
    HardwareConfig,
    LearnerConfig,
    PPOConfig,
    RewardConfig,
    TelemetryConfig,
    TrainerConfig,
    budget_setting,
)
from esper.config.spellings import ALIAS_OF, Alias, refuse_both, without_aliases
from esper.config.task import TaskConfig
from esper.errors import ConfigError
from esper.files import full_path, read_json
from esper.leyline.slots import SLOT_ORDER

DUALS = [f"{a}-vs-{b}" for kinds in (FAMILIES, MODES) for a, b in permutations(kinds, 2)]
# What `esper-train` takes besides the settings.
COMMAND_KEYS = ("config_json", "resume", "plugins")
_Config = TypeVar("_Config", bound=Settings)


def _accepting_aliases(cls: type[_Config]) -> type[_Config]:
    generated, names = cls.__init__, [item.name for item in fields(cls)]

    @wraps(generated)
    def __init__(self: _Config, *args: Any, **given: Any) -> None:
        if given.keys() >= set(names):  # `dataclasses.replace` passes every field, changed or not
            given = {key: value for key, value in given.items() if ALIAS_OF.get(key) not in given}
        refuse_both([*names[: len(args)], *given])
        generated(self, *args, **without_aliases(given))

    cls.__init__ = __init__  # type: ignore[assignment, method-assign]
    return cls


@_accepting_aliases
@dataclass
class TrainingConfig(Settings):
    """This class holds every setting of a policy's training run; see docs/configuration.md.

    Start from a preset, such as `for_digits()`, and set attributes; a name that is no setting
    raises `ConfigError`. The constructor gives the bare defaults, before any preset.

    Args:
        rounds: Rounds to run, each ending in one PPO update. Also `n_episodes`.
        envs: Fresh hosts trained in each round. Also `n_envs`.
        episode_length: Steps in an episode, each with one decision. Also `max_epochs`.
        ppo_epochs: Passes of PPO over a round. Also `ppo_updates_per_batch`.
        memory_size: Width of the policy's LSTM. Also `lstm_hidden_dim`.
        entropy_anneal_rounds: Rounds over which the entropy bonus shrinks. Also
            `entropy_anneal_episodes`.
        task, policy, rewards, hardware, ppo, telemetry, trainer, learner, features, blueprints,
            callbacks: Sections, each given as its settings object or as a mapping.
    """

    rounds: int = setting(100, "Rounds to run. Each ends in one PPO update.", within=(1, 100_000))
    envs: int = setting(4, "Fresh hosts trained in each round.", within=(1, 4096))
    episode_length: int = setting(
        25, "Steps in an episode, each with one decision by the policy.", within=(1, 10_000)
    )
    ppo_epochs: int = setting(1, "Passes of PPO over a round's transitions.", within=(1, 1000))
    memory_size: int = setting(128, "Width of the policy's LSTM.", within=(2, 4096))
    entropy_anneal_rounds: int = setting(
        0, "Rounds over which the entropy bonus shrinks; 0 means none.", within=(0, 100_000)
    )
    seed: int = setting(42, "The random seed of the run.", within=(0, 2**32 - 1))
    group_size: int = setting(
        8, "Environments that share weights, batches and an ungrown twin.", within=(1, 4096)
    )
    unseen_rate: float | None = setting(
        None,
        "A seed's learning rate before it blends in, as a fraction of the host's; null is 0.02 "
        "under budget=compute, or else 1.",
        within=(0, 1),
    )
    share_seed_weights: bool = setting(
        False, "In a group, a slot's first seeds start alike if their blueprint is the same."
    )
    vary_hosts: bool = setting(False, "task=assorted: draw a host and a task for each group.")
    slots: list[str] = setting(list(SLOT_ORDER), "Where seeds may grow.", choices=SLOT_ORDER)
    max_seeds: int | None = setting(
        None,
        "The most seeds in a host, fossilized ones included; null is one for each slot.",
        within=(1, 1000),
    )
    advance: str = setting(
        "auto", "Whether seeds pass gates by themselves or by ADVANCE.", choices=("auto", "manual")
    )
    gates: str = setting(
        "permissive",
        "Whether gates check structure only, or evidence too.",
        choices=("permissive", "strict"),
    )
    use_telemetry: bool = setting(True, "Show the policy 10 more features for each slot.")
    gradient_telemetry_stride: int = setting(
        16, "Measure gradients on every n-th minibatch of a step.", within=(1, 100_000)
    )
    rent_weight: float = setting(
        0.5,
        "The parameter penalty: points of score lost for each doubling of parameters.",
        within=(0, 1000),
    )
    dual_ab: str | None = setting(
        None, "Train two policies side by side, as in gain-vs-loss.", choices=DUALS
    )
    task: TaskConfig = field(default_factory=TaskConfig)
    policy: PolicyConfig = field(default_factory=PolicyConfig)
    rewards: RewardConfig = field(default_factory=RewardConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    ppo: PPOConfig = field(default_factory=PPOConfig)
    telemetry: TelemetryConfig = field(default_factory=TelemetryConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    budget: str = budget_setting()
    budget_range: list[float] | None = setting(
        None,
        "Draw each group's budget between two multiples of the usual one, as in [0.2, 2].",
        within=(1e-3, 1e3),
    )
    learner: LearnerConfig = field(default_factory=LearnerConfig)
    features: FeaturesConfig = field(default_factory=FeaturesConfig)
    blueprints: BlueprintsConfig = field(default_factory=BlueprintsConfig)
    callbacks: CallbacksConfig = field(default_factory=CallbacksConfig)
    logger: str | None = setting(
        None, "An experiment tracker that also gets each round.", choices=("wandb", "mlflow")
    )
    required_plugins: list[str] = setting(
        [], "Modules that must have been imported. A run adds its plugins.", may_be_empty=True
    )
    start_small: bool = setting(
        False, "Under budget=compute, a policy may start a host as a part of itself, and wake more."
    )
    offered_blueprints: list[str] | None = setting(
        None, "The blueprints that a policy may grow; null is all that suit the host."
    )

    n_episodes = Alias()
    n_envs = Alias()
    max_epochs = Alias()
    ppo_updates_per_batch = Alias()
    lstm_hidden_dim = Alias()
    entropy_anneal_episodes = Alias()

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.slots)) < len(self.slots):
            raise ConfigError(f"slots must name each slot once; got {self.slots}.")
        if self.budget_range and len(self.budget_range) != 2:
            raise ConfigError(f"budget_range must be two numbers; got {self.budget_range}.")
        if self.dual_ab and not self.policy.kind.rewarded:
            raise ConfigError(
                "dual_ab compares rewards, and only lstm and slotwise learn from them."
            )
        if not self.policy.kind.rewarded and (self.features.names or not self.learner.is_built_in):
            raise ConfigError("A feature or a learner of your own needs policy=lstm or slotwise.")
        if self.task.dataset == "assorted" and (self.policy.name == "lstm" or not self.vary_hosts):
            raise ConfigError(
                "task=assorted needs vary_hosts=true, and has more slots than policy=lstm handles. "
                "Use preset=slotwise."
            )
        transitions, task = self.envs * self.episode_length, self.task
        examples = task.batch_size * (task.batches_per_step or 1)
        for name, size, limit in (
            ("envs × episode_length", transitions, 250_000),
            ("envs × episode_length × memory_size", transitions * self.memory_size, 10**8),
            ("task.batch_size × task.batches_per_step", examples, 10**7),
        ):
            if size > limit:
                raise ConfigError(f"{name} must be at most {limit:,}; got {size:,}.")

    @property
    def chunk_length(self) -> int:
        """Return how many steps PPO's LSTM is unrolled over, which is always a whole episode."""
        return self.episode_length

    @property
    def hosts_are_drawn(self) -> bool:
        """Tell whether each group has a model of its own, and not the one that `task` describes."""
        return self.vary_hosts or self.task.dataset == "recorded"

    @property
    def hosts_differ(self) -> bool:
        """Tell whether each group draws a model, data or budget of its own."""
        return bool(self.hosts_are_drawn or self.budget_range or self.task.class_counts)

    @property
    def starts_small(self) -> bool:
        """Tell whether policies choose sizes. With a budget of batches, a part would gain none."""
        return self.start_small and self.budget == "compute"

    @property
    def race_rounds(self) -> int:
        """Return how many of the first rounds race simple plans, however many the run has."""
        has_race = self.policy.kind.rewarded and not self.policy.race_replaced_by
        return math.ceil(self.ppo.race_episodes / self.envs) if has_race else 0

    @property
    def parts(self) -> tuple[Part, ...]:
        """Return the settings that pick a class by import path: model, policy network, trainer."""
        return self.task.host, self.policy.network, self.trainer

    def check_trusted(self, trust: Collection[str]) -> None:
        """Raise if the settings name code to import that is neither Esper's nor listed in `trust`.

        Args:
            trust: Import paths that may be run.
        """
        for part in self.parts:
            part.check_trusted(trust)

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as a plain dict, in the form that a run's `config.json` has.

        Returns:
            Plain values, with `chunk_length`. A setting that has two names is under its
            second, such as `n_episodes`.
        """
        values = {ALIAS_OF.get(key, key): value for key, value in asdict(self).items()}
        return values | {"chunk_length": self.chunk_length}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build a validated config from a mapping, or from what `hydra.compose` returns.

        Args:
            values: Settings under either spelling. A group may be given by name, as in
                `"task": "digits"`. What is left out keeps its bare default.

        Returns:
            The checked config.
        """
        values = settings_in(values)
        for key in COMMAND_KEYS:
            if values.pop(key, None) is not None:
                raise ConfigError(f"{key} is no setting. Give it on esper-train's command line.")
        chunk_length = values.pop("chunk_length", None)
        config = cls.build(expand_groups(values))
        if chunk_length not in (None, config.episode_length):
            raise ConfigError(
                f"chunk_length ({chunk_length}) must equal max_epochs ({config.episode_length}), "
                "since PPO learns from whole episodes. Leave it out."
            )
        return config

    @classmethod
    def from_json_path(cls, path: str | os.PathLike[str]) -> Self:
        """Build a validated config from a JSON file, such as a run's `config.json`.

        Args:
            path: A file that holds what `from_dict` takes.

        Returns:
            The checked config.
        """
        return cls.from_dict(read_json(full_path(path)))

    @classmethod
    def for_cifar10(cls) -> Self:
        """Return the default config, which trains a policy to size and grow a CNN on CIFAR-10.

        Returns:
            What `esper-train preset=cifar10` runs.
        """
        return cls.from_dict(read_option("preset", "cifar10"))

    @classmethod
    def for_cifar10_stable(cls) -> Self:
        """Return the CIFAR-10 training config with smaller and more careful PPO updates.

        Returns:
            What `esper-train preset=cifar10_stable` runs.
        """
        return cls.from_dict(read_option("preset", "cifar10_stable"))

    @classmethod
    def for_cifar10_seeds(cls) -> Self:
        """Return the CIFAR-10 training config in which a small CNN trains whole, and gains seeds.

        Returns:
            What `esper-train preset=cifar10_seeds` runs.
        """
        return cls.from_dict(read_option("preset", "cifar10_seeds"))

    @classmethod
    def for_cifar10_deep(cls) -> Self:
        """Return the config that trains a policy to grow a five-block CNN on CIFAR-10.

        Returns:
            What `esper-train preset=cifar10_deep` runs.
        """
        return cls.from_dict(read_option("preset", "cifar10_deep"))

    @classmethod
    def for_cifar10_blind(cls) -> Self:
        """Return the CIFAR-10 training config for a CNN whose kernels see only one pixel each.

        Returns:
            What `esper-train preset=cifar10_blind` runs.
        """
        return cls.from_dict(read_option("preset", "cifar10_blind"))

    @classmethod
    def for_digits(cls) -> Self:
        """Return a one-minute training config on the 8×8 digits data, which needs no download.

        Returns:
            What `esper-train preset=digits` runs.
        """
        return cls.from_dict(read_option("preset", "digits"))

    @classmethod
    def for_digits_seeds(cls) -> Self:
        """Return the digits training config in which a small CNN trains whole, and gains seeds.

        Returns:
            What `esper-train preset=digits_seeds` runs.
        """
        return cls.from_dict(read_option("preset", "digits_seeds"))

    @classmethod
    def for_tinystories(cls) -> Self:
        """Return the config that trains a policy to grow a small transformer on TinyStories.

        Returns:
            What `esper-train preset=tinystories` runs.
        """
        return cls.from_dict(read_option("preset", "tinystories"))

    @classmethod
    def for_recorded(cls) -> Self:
        """Return the config that trains a policy for any model on recorded runs, with no data.

        Returns:
            What `esper-train preset=recorded` runs.
        """
        return cls.from_dict(read_option("preset", "recorded"))

    @classmethod
    def for_slotwise(cls) -> Self:
        """Return the config that trains one module-adding policy across varied models and tasks.

        Returns:
            What `esper-train preset=slotwise` runs.
        """
        return cls.from_dict(read_option("preset", "slotwise"))


def preset(name: str) -> TrainingConfig:
    """Return the config that `esper-train preset=NAME` runs."""
    return TrainingConfig.from_dict(read_option("preset", name))


def check_plugins(config: TrainingConfig) -> None:
    """Refuse a config whose required plugins have not been imported.

    Esper does not import them itself, because a stored config may come from anyone.
    """
    if missing := [name for name in config.required_plugins if name not in sys.modules]:
        raise ConfigError(
            f"These settings are of a run with the plugin {' and the plugin '.join(missing)}. "
            "Import it, or name that in plugins=. A new run can do without: required_plugins=[]."
        )


def settings_in(content: Any) -> dict[str, Any]:
    """Return a mapping or Hydra config as a plain dict of settings, with alias keys renamed."""
    if not isinstance(content, Mapping):
        raise ConfigError('A config must be a mapping of settings, such as {"envs": 8}.')
    return without_aliases(content if isinstance(content, dict) else plain(content))
