"""Every setting, with its default, its limits and its meaning. Free of Hydra and of torch."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from itertools import permutations
from typing import Any, ClassVar, Self

from esper.errors import ConfigError
from esper.files import full_path, read_json
from esper.leyline.actions import TEMPOS
from esper.leyline.slots import SLOT_ORDER
from esper.presets import expand_groups, read_option
from esper.schema import Settings, setting, spec_of

LEVELS = ("NORMAL", "DEBUG")
FAMILIES, MODES = ("gain", "contribution", "loss"), ("shaped", "sparse")
VISION_SETS = ("CIFAR100", "MNIST", "FashionMNIST", "SVHN")
DUALS = [f"{a}-vs-{b}" for kinds in (FAMILIES, MODES) for a, b in permutations(kinds, 2)]


@dataclass
class HostConfig(Settings):
    prefix: ClassVar[str] = "task.host."
    width: int | None = setting(
        None,
        "Of the first block; a CNN doubles it up to four times. null is 8, or 32 for text.",
        within=(1, 2048),
    )
    depth: int | None = setting(
        None, "Blocks; null is the length of the lists below, or 3.", within=(3, 64)
    )
    channels: list[int] | None = setting(
        None, "images: each block's width, instead of the doubling.", within=(1, 2048)
    )
    kernels: list[int] | None = setting(
        None, "images: each block's kernel size; null is 3.", choices=(1, 3, 5, 7)
    )
    pools: list[int] | None = setting(
        None, "images: each block's pooling, 1 for none; null halves down to 4.", choices=(1, 2)
    )
    norm: bool = setting(True, "images: put a batch norm in each block.")
    heads: int = setting(2, "text: attention heads in each block.", within=(1, 256))
    mlp_ratio: int = setting(4, "text: how much wider a block's MLP is; 0 is none.", within=(0, 64))
    _target_: str | None = setting(None, "A host of your own, such as my.module.Net.")
    kwargs: dict[str, Any] = setting({}, "_target_: its keyword arguments.")
    slots: list[str] | None = setting(None, "_target_: the submodules to grow on; null picks.")

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = {len(each) for each in (self.channels, self.kernels, self.pools) if each}
        if len(lengths | {self.blocks}) > 1 or not 3 <= self.blocks <= 64:
            raise ConfigError(
                "task.host.channels, task.host.kernels and task.host.pools must be equally long, "
                "with one entry for each of task.host.depth blocks, from 3 to 64."
            )
        if self.width and self.channels:
            raise ConfigError(
                "task.host.channels sets the widths, so task.host.width must be null."
            )
        if (self.kwargs or self.slots) and not self._target_:
            raise ConfigError("task.host.kwargs and task.host.slots need task.host._target_.")
        if self._target_ and not all(map(str.isidentifier, self._target_.split("."))):
            raise ConfigError(
                f"task.host._target_ must be a name such as my.module.Net; got {self._target_!r}."
            )

    @property
    def blocks(self) -> int:
        return self.depth or len(self.channels or self.kernels or self.pools or ()) or 3


@dataclass
class TaskConfig(Settings):
    prefix: ClassVar[str] = "task."
    dataset: str = setting(
        "cifar10", "cifar10, digits, images, torchvision, tinystories, text, or a task of your own."
    )
    data_dir: str | None = setting(
        None, "Where named data sets are; null means $ESPER_DATA, else a user cache.", path=True
    )
    path: str | None = setting(None, "task=images, task=text: your file or folder.", path=True)
    name: str | None = setting(None, "task=torchvision: the data set.", choices=VISION_SETS)
    host: HostConfig = field(default_factory=HostConfig)
    batch_size: int = setting(32, "Examples in a minibatch.", within=(2, 8192))
    batches_per_step: int | None = setting(
        32, "Minibatches between two decisions; null is a whole epoch.", within=(1, 100_000)
    )
    val_size: int | None = setting(
        5000, "Validation examples, which score an episode; null suits the set.", within=(1, 10**6)
    )
    step_val_size: int = setting(
        500, "How many of those are also scored after every step.", within=(1, 10**6)
    )
    image_size: int | None = setting(
        None, "images: resize to this square; null is the usual size, up to 64.", within=(1, 1024)
    )
    flip: bool = setting(True, "images: mirror half of them in training.")
    shift: int = setting(2, "images: move them by up to this many pixels.", within=(0, 64))
    vocab_size: int = setting(512, "text: the most tokens in the BPE.", within=(257, 65_535))
    context: int = setting(32, "text: tokens in an example.", within=(2, 8192))
    optimizer: str = setting("sgd", "For the host and its seeds.", choices=("sgd", "adamw"))
    lr: float = setting(0.05, "Its rate, which decays over the second half.", within=(1e-8, 1e6))
    momentum: float = setting(0.9, "SGD's momentum, or AdamW's first beta.", within=(0, 0.9999))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path and self.dataset in ("cifar10", "digits", "torchvision", "tinystories"):
            raise ConfigError("task.path needs task=images or task=text.")
        if self.name and self.dataset != "torchvision":
            raise ConfigError("task.name needs task=torchvision.")


@dataclass
class HeuristicConfig(Settings):
    prefix: ClassVar[str] = "policy.heuristic."
    blueprints: list[str] | None = setting(
        None, "What it grows, in turn; null is a list that suits the host."
    )
    tempo: int = setting(3, "Steps to blend a seed in.", choices=TEMPOS)
    stable_threshold: float = setting(
        0.3, "A step is calm if the loss falls, by less than this share.", within=(0, 1)
    )
    stable_steps: int = setting(1, "Calm steps in a row that make a host stable.", within=(1, 1000))
    plateau_threshold: float = setting(
        10.0, "A step that adds fewer points than this is on a plateau.", within=(0, 1000)
    )
    plateau_steps: int = setting(1, "Steps on a plateau before it germinates.", within=(1, 1000))
    last_germination: float = setting(
        0.5, "It germinates only in this first share of an episode.", within=(0, 1)
    )
    min_contribution: float = setting(
        -10.0, "A seed that contributes fewer points than this is pruned.", within=(-1000, 1000)
    )
    trend_decay: float = setting(
        0.5, "Each step is expected to add this share of what the last one did.", within=(0, 1)
    )
    ransomware_margin: float = setting(
        10.0, "Points short of that trend at which a seed is ransomware.", within=(0, 1000)
    )
    embargo_steps: int = setting(5, "Steps without germinating after a prune.", within=(0, 1000))
    penalty_decay: float = setting(
        0.9, "A prune adds 1 to a blueprint's penalty; a step leaves this share.", within=(0, 1)
    )
    penalty_limit: float = setting(
        0.3, "A blueprint is skipped while its penalty is this high.", within=(1e-6, 1000)
    )


@dataclass
class PolicyConfig(Settings):
    prefix: ClassVar[str] = "policy."
    name: str = setting(
        "lstm",
        "Who decides.",
        choices=("lstm", "heuristic", "scripted", "search", "random", "never"),
    )
    recipe: str | None = setting(None, "scripted: the YAML recipe to follow.", path=True)
    init_from: str | None = setting(None, "lstm: start from this run's policy.", path=True)
    warm_start: str | None = setting(
        None,
        "lstm: first clone the heuristic, or the best simple plans.",
        choices=("heuristic", "plans"),
    )
    warm_start_rounds: int = setting(2, "Rounds of hosts to clone them on.", within=(1, 1000))
    heuristic: HeuristicConfig = field(default_factory=HeuristicConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.name == "scripted") != (self.recipe is not None):
            raise ConfigError("policy=scripted and policy.recipe=FILE go together; give both.")
        if self.name != "lstm" and (self.init_from or self.warm_start):
            raise ConfigError("policy.init_from and policy.warm_start need policy=lstm.")


@dataclass
class RewardConfig(Settings):
    prefix: ClassVar[str] = "rewards."
    family: str = setting("gain", "gain, contribution, loss, or a reward of your own.")
    mode: str = setting("shaped", "Pay every step, or at the end.", choices=MODES)
    measure: str = setting(
        "loss", "gain: compare with the twin by this.", choices=("loss", "quality")
    )
    loss_scale: float | None = setting(
        None, "gain, loss: points for a nat; null is 35, or 100 for text.", within=(1e-6, 1e6)
    )
    upkeep: float = setting(0.002, "gain: points a step for each live seed.", within=(0, 100))
    stage_potential: float = setting(
        0.1, "contribution: points lent for each stage that a seed passes.", within=(0, 100)
    )
    max_fall: float = setting(10.0, "loss: the most that one step can earn.", within=(1e-6, 1e6))
    rollback_charge: float = setting(5.0, "Points lost when the host diverges.", within=(0, 1e6))


@dataclass
class HardwareConfig(Settings):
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
        "The low precision; auto is float16 on CUDA and bfloat16 on CPU.",
        choices=("auto", "float16", "bfloat16"),
    )
    compile: bool = setting(False, "Pass hosts and Tamiyo's network through torch.compile.")
    hang_seconds: float = setting(
        900.0, "A worker process that takes this long over a step is replaced.", within=(1, 1e6)
    )


@dataclass
class TelemetryConfig(Settings):
    prefix: ClassVar[str] = "telemetry."
    level: str = setting("NORMAL", "How much is recorded of an update.", choices=LEVELS)
    anomaly_level: str = setting("DEBUG", "The level after an anomaly.", choices=LEVELS)
    anomaly_rounds: int = setting(3, "Rounds for which that lasts.", within=(0, 100_000))


@dataclass
class PPOConfig(Settings):
    prefix: ClassVar[str] = "ppo."
    lr: float = setting(3e-4, "Adam's rate.", within=(1e-8, 1))
    bias_lr: float | None = setting(
        None, "Its rate for the policy heads' biases; null is the same.", within=(1e-8, 1)
    )
    momentum: float = setting(0.9, "Adam's first beta.", within=(0, 0.9999))
    clip_ratio: float = setting(0.2, "How far from 1 a ratio may pull.", within=(1e-6, 1))
    value_clip: float = setting(
        1.0, "How far a value may move, in spreads of the round's returns.", within=(1e-6, 1e6)
    )
    value_coef: float = setting(0.5, "Weight of the value loss.", within=(0, 1000))
    gamma: float = setting(0.995, "Discount.", within=(0, 1))
    gae_lambda: float = setting(0.98, "GAE's lambda.", within=(0, 1))
    target_kl: float | None = setting(
        0.03, "An update stops at 1.5 times this KL; null never stops.", within=(1e-12, 100)
    )
    max_ratio: float | None = setting(
        3.5, "It also stops once an action is this many times likelier.", within=(1, 1e6)
    )
    max_grad_norm: float = setting(0.5, "The gradient's norm is cut to this.", within=(1e-8, 1e6))
    entropy_coef: float = setting(0.05, "Weight of the entropy bonus at first.", within=(0, 100))
    entropy_coef_end: float = setting(0.005, "Its weight once annealed.", within=(0, 100))
    entropy_floor: float = setting(
        0.01, "The least weight that annealing leaves a collapsed policy.", within=(0, 100)
    )
    detail_entropy: float = setting(
        1.0, "Multiplies the bonus of the heads after op and slot.", within=(0, 1000)
    )


@dataclass
class TrainingConfig(Settings):
    """All that a training run depends on."""

    n_episodes: int = setting(
        100, "Rounds to run. Each ends in one PPO update.", within=(1, 100_000), key="rounds"
    )
    n_envs: int = setting(4, "Fresh hosts trained in each round.", within=(1, 4096), key="envs")
    max_epochs: int = setting(
        25, "Steps, and so decisions, in a host's life.", within=(1, 10_000), key="episode_length"
    )
    ppo_updates_per_batch: int = setting(
        1, "Passes of PPO over a round's transitions.", within=(1, 1000), key="ppo_epochs"
    )
    lstm_hidden_dim: int = setting(
        128, "Width of Tamiyo's LSTM.", within=(2, 4096), key="memory_size"
    )
    entropy_anneal_episodes: int = setting(
        0,
        "Rounds over which the entropy bonus shrinks; 0 means none.",
        within=(0, 100_000),
        key="entropy_anneal_rounds",
    )
    seed: int = setting(42, "Fixes every random choice of the run.", within=(0, 2**32 - 1))
    group_size: int = setting(
        8, "Environments that share weights, batches and an ungrown twin.", within=(1, 4096)
    )
    share_seed_weights: bool = setting(
        False, "In a group, a slot's first seeds start alike if their blueprint is the same."
    )
    vary_hosts: bool = setting(False, "Draw another host and task for each group.")
    slots: list[str] = setting(list(SLOT_ORDER), "Where seeds may grow.", choices=SLOT_ORDER)
    max_seeds: int | None = setting(
        None, "Most seeds in a host, fossils included; null is one a slot.", within=(1, 1000)
    )
    advance: str = setting(
        "auto", "Whether seeds pass gates by themselves or by ADVANCE.", choices=("auto", "manual")
    )
    gates: str = setting(
        "permissive",
        "Whether gates check structure only, or evidence too.",
        choices=("permissive", "strict"),
    )
    use_telemetry: bool = setting(True, "Show Tamiyo 10 more features for each slot.")
    gradient_telemetry_stride: int = setting(
        16, "Measure gradients on every n-th minibatch of a step.", within=(1, 100_000)
    )
    rent_weight: float = setting(
        0.5, "Points of score lost for each doubling of parameters.", within=(0, 1000)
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

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(set(self.slots)) < len(self.slots):
            raise ConfigError(f"slots must name each slot once; got {self.slots}.")
        if self.dual_ab and self.policy.name != "lstm":
            raise ConfigError("dual_ab compares rewards, and only policy=lstm learns from them.")
        transitions, task = self.n_envs * self.max_epochs, self.task
        examples = task.batch_size * (task.batches_per_step or 1)
        for name, size, limit in (
            ("envs × episode_length", transitions, 250_000),
            ("envs × episode_length × memory_size", transitions * self.lstm_hidden_dim, 10**8),
            ("task.batch_size × task.batches_per_step", examples, 10**7),
        ):
            if size > limit:
                raise ConfigError(f"{name} must be at most {limit:,}; got {size:,}.")

    @property
    def chunk_length(self) -> int:
        """Length of PPO's recurrent sequences: always a whole episode."""
        return self.max_epochs

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "chunk_length": self.chunk_length}

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build from field names. A group may be given by name, as in `"task": "digits"`."""
        values = with_alias_resolved(values)
        chunk_length = values.pop("chunk_length", None)
        config = cls.build(expand_groups(values))
        if chunk_length not in (None, config.max_epochs):
            raise ConfigError(
                f"chunk_length ({chunk_length}) must equal max_epochs ({config.max_epochs}), "
                "since PPO learns from whole episodes. Leave it out."
            )
        return config

    @classmethod
    def from_json_path(cls, path: str | os.PathLike[str]) -> Self:
        return cls.from_dict(read_config_json(path))

    @classmethod
    def for_cifar10(cls) -> Self:
        return cls._for_preset("cifar10")

    @classmethod
    def for_cifar10_stable(cls) -> Self:
        return cls._for_preset("cifar10_stable")

    @classmethod
    def for_cifar10_deep(cls) -> Self:
        return cls._for_preset("cifar10_deep")

    @classmethod
    def for_cifar10_blind(cls) -> Self:
        return cls._for_preset("cifar10_blind")

    @classmethod
    def for_digits(cls) -> Self:
        return cls._for_preset("digits")

    @classmethod
    def for_tinystories(cls) -> Self:
        return cls._for_preset("tinystories")

    @classmethod
    def for_generalist(cls) -> Self:
        return cls._for_preset("generalist")

    @classmethod
    def for_generalist_transformer(cls) -> Self:
        return cls._for_preset("generalist_transformer")

    @classmethod
    def _for_preset(cls, name: str) -> Self:
        return cls.from_dict(with_field_names(read_option("preset", name)))


@dataclass
class EvalConfig(Settings):
    run: str | None = setting(None, "The folder of the run whose policy is judged.", path=True)
    episodes: int = setting(30, "Fresh hosts that every policy grows.", within=(2, 10_000))
    seed: int = setting(
        0, "Fixes those hosts. None is ever a training host.", within=(0, 2**32 - 1)
    )
    deterministic: bool = setting(True, "Take the likeliest actions, and do not sample.")
    recipe: str | None = setting(None, "A recipe to add to the comparison.", path=True)
    task: TaskConfig = field(default_factory=TaskConfig)
    heuristic: HeuristicConfig = field(default_factory=HeuristicConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)


@dataclass
class GrowConfig(Settings):
    policy: str = setting(
        "pretrained", "pretrained, heuristic, random, never, a recipe or a run's folder."
    )
    episode_length: int = setting(25, "Steps, and so decisions.", within=(1, 10_000))
    seed: int = setting(0, "Fixes every random choice.", within=(0, 2**32 - 1))
    max_params: int | None = setting(
        None, "The most parameters that the grown model may have.", within=(1, 10**13)
    )
    out: str | None = setting(
        None, "The folder to write to; null is a new one under outputs/.", path=True
    )
    device: str | None = setting(None, "Where to train; null is a GPU if there is one.")
    task: TaskConfig = field(default_factory=TaskConfig)


# The name on the command line, for each top-level field.
KEY_OF_FIELD = {
    item.name: (item.metadata and spec_of(item).key) or item.name for item in fields(TrainingConfig)
}
FIELD_OF_KEY = {key: name for name, key in KEY_OF_FIELD.items()}


def with_field_names(values: Mapping[str, Any]) -> dict[str, Any]:
    return {FIELD_OF_KEY.get(key, key): value for key, value in values.items()}


def with_key_names(config: TrainingConfig) -> dict[str, Any]:
    return {KEY_OF_FIELD[name]: value for name, value in asdict(config).items()}


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        nested = isinstance(value, Mapping) and key != "kwargs"  # those are one setting
        flat |= flattened(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def with_alias_resolved(values: Any) -> dict[str, Any]:
    if not isinstance(values, Mapping):
        raise ConfigError('A config must be a mapping of settings, such as {"n_envs": 8}.')
    resolved, alias = dict(values), "entropy_anneal_rounds"
    if alias in resolved:
        if FIELD_OF_KEY[alias] in resolved:
            raise ConfigError(f"Cannot specify both {alias} and {FIELD_OF_KEY[alias]}.")
        resolved[FIELD_OF_KEY[alias]] = resolved.pop(alias)
    return resolved


def read_config_json(path: str | os.PathLike[str]) -> dict[str, Any]:
    return with_alias_resolved(read_json(full_path(path)))
