"""The `policy.` settings configure the policy that decides which modules to add to a model."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from esper.config.registry import Part, refuse_kwargs
from esper.config.schema import Settings, setting
from esper.errors import ConfigError
from esper.leyline.actions import TEMPOS


@dataclass
class HeuristicConfig(Settings):
    """These settings are the thresholds at which the rule-based policy adds and removes modules."""

    prefix: ClassVar[str] = "policy.heuristic."
    blueprints: list[str] | None = setting(
        None, "The blueprints to grow, in turn; null chooses them to suit the host."
    )
    tempo: int = setting(3, "Steps to blend a seed in.", choices=TEMPOS)
    stable_threshold: float = setting(
        0.3, "A step is calm if the loss falls, but by less than this fraction.", within=(0, 1)
    )
    stable_steps: int = setting(1, "Calm steps in a row that make a host stable.", within=(1, 1000))
    plateau_threshold: float = setting(
        10.0, "A step that adds fewer points than this is on a plateau.", within=(0, 1000)
    )
    plateau_steps: int = setting(
        1, "Steps on a plateau before a seed is germinated.", within=(1, 1000)
    )
    last_germination: float = setting(
        0.5, "Seeds germinate only in this first fraction of an episode.", within=(0, 1)
    )
    min_contribution: float = setting(
        -10.0, "A seed that contributes fewer points than this is pruned.", within=(-1000, 1000)
    )
    trend_decay: float = setting(
        0.5, "Each step is expected to gain this fraction of the last step's gain.", within=(0, 1)
    )
    ransomware_margin: float = setting(
        10.0,
        "Points below that trend at which a seed counts as ransomware: the host depends on it, "
        "but is no better for it.",
        within=(0, 1000),
    )
    embargo_steps: int = setting(5, "Steps without germinating after a prune.", within=(0, 1000))
    penalty_decay: float = setting(
        0.9,
        "A prune adds 1 to a blueprint's penalty, and each step multiplies it by this.",
        within=(0, 1),
    )
    penalty_limit: float = setting(
        0.3, "A blueprint is skipped while its penalty is this high.", within=(1e-6, 1000)
    )
    data_per_parameter: float = setting(
        1.0,
        "A starting size must get this many times 0.8 examples, or 6 tokens, for each parameter.",
        within=(0, 1e6),
    )
    most_slowdown: float = setting(
        3.0,
        "No starting size is taken that needs this many times the whole model's time.",
        within=(1, 1e6),
    )


@dataclass(frozen=True)
class PolicyKind:
    """This class describes one type of policy: its constructor, its settings and if it learns.

    The builder is named and not imported, because settings are checked before torch loads.
    """

    builder: str  # the import path of what builds the policy or, if it `learns`, its learner
    learns: bool = False
    rewarded: bool = False  # it learns from rewards, and leaves a policy file
    needs: tuple[str, ...] = ()  # the settings that it requires
    takes: tuple[str, ...] = ()  # the settings that it accepts besides

    @property
    def settings(self) -> tuple[str, ...]:
        """Return the names of the `policy.` settings that apply to this kind of policy."""
        return (*self.needs, *self.takes)


POLICY_KINDS = {
    "lstm": PolicyKind(
        "esper.simic.learners.lstm.PPOLearner",
        learns=True,
        rewarded=True,
        takes=("init_from", "warm_start", "network"),
    ),
    "slotwise": PolicyKind(
        "esper.simic.learners.slotwise.SlotwiseLearner",
        learns=True,
        rewarded=True,
        takes=("init_from", "warm_start", "forks"),
    ),
    "heuristic": PolicyKind("esper.tamiyo.heuristic.build"),
    "scripted": PolicyKind("esper.tamiyo.recipes.build", needs=("recipe",)),
    "search": PolicyKind("esper.simic.learners.search.RecipeSearch", learns=True),
    "random": PolicyKind("esper.tamiyo.baselines.build_random"),
    "never": PolicyKind("esper.tamiyo.baselines.build_never"),
}
USERS_KIND = PolicyKind("esper.tamiyo.users.build")


@dataclass
class NetworkConfig(Part):
    """These settings choose the neural network class that the LSTM policy uses, by import path."""

    prefix: ClassVar[str] = "policy.network."
    built_in: ClassVar[str] = "esper.ActorCritic"
    _target_: str | None = setting(
        built_in, "lstm: the policy network's class, or your subclass of it."
    )
    kwargs: dict[str, Any] = setting({}, "Keyword arguments for your own _target_.")


@dataclass
class PolicyConfig(Settings):
    """These settings choose the policy that adds modules to models, and its initial weights."""

    prefix: ClassVar[str] = "policy."
    name: str = setting("lstm", f"{', '.join(POLICY_KINDS)}, or a policy of your own.")
    recipe: str | None = setting(None, "scripted: the YAML recipe to follow.", path=True)
    init_from: str | None = setting(None, "Start from this run's learned policy.", path=True)
    warm_start: str | None = setting(
        None,
        "slotwise: first fit the policy to forks.",
        choices=("forks",),
        retired=("plans", "heuristic"),
    )
    warm_start_rounds: int = setting(2, "Rounds of hosts for that warm start.", within=(1, 1000))
    kwargs: dict[str, Any] = setting({}, "Keyword arguments for a policy of your own.")
    heuristic: HeuristicConfig = field(default_factory=HeuristicConfig)
    network: NetworkConfig = field(default_factory=NetworkConfig)
    forks: str | None = setting(
        None, "The folder that keeps the forks; null is forks/ in the run's.", path=True
    )
    regression_hosts: int = setting(
        0, "Forks on task=assorted: this many regression hosts are added.", within=(0, 100_000)
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.is_users:
            refuse_kwargs("policy", self.kwargs, self.name)
        for key in self.kind.needs:
            if getattr(self, key) is None:
                raise ConfigError(f"policy={self.name} needs policy.{key}=FILE.")
        for name, kind in POLICY_KINDS.items():
            for key in (key for key in kind.settings if key not in self.kind.settings):
                if getattr(self, key) not in (None, NetworkConfig()):
                    raise ConfigError(f"policy.{key} needs policy={name}.")
        if self.warm_start == "forks" and self.name != "slotwise":
            raise ConfigError("policy.warm_start=forks needs policy=slotwise.")
        if self.forks and self.warm_start != "forks":
            raise ConfigError("policy.forks needs policy.warm_start=forks.")

    @property
    def kind(self) -> PolicyKind:
        """Return the constructor path and accepted settings of the policy type called `name`."""
        return POLICY_KINDS.get(self.name, USERS_KIND)

    @property
    def race_replaced_by(self) -> str | None:
        """Return the name of the setting that starts the policy in place of a race, if any does."""
        return next((key for key in ("init_from", "warm_start") if getattr(self, key)), None)

    @property
    def is_users(self) -> bool:
        """Say whether the chosen policy is a user's plugin, rather than one of Esper's own."""
        return self.kind is USERS_KIND
