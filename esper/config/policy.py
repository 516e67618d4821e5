"""`policy.`: who decides. Each kind of policy brings its own settings and builder."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from esper.config.heuristic import HeuristicConfig
from esper.config.parts import Part
from esper.config.registry import refuse_kwargs
from esper.config.schema import Settings, setting
from esper.errors import ConfigError


@dataclass(frozen=True)
class PolicyKind:
    """Its builder is named and not imported, since settings are checked before torch loads."""

    builder: str  # of a policy, from the host and `PolicyConfig`; or, if it `learns`, of a learner
    learns: bool = False
    rewarded: bool = False  # it learns from rewards, and leaves a policy file
    needs: tuple[str, ...] = ()  # settings that it must be given
    takes: tuple[str, ...] = ()  # and those that it may be

    @property
    def settings(self) -> tuple[str, ...]:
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
    "scripted": PolicyKind("esper.tamiyo.scripted.build", needs=("recipe",)),
    "search": PolicyKind("esper.simic.learners.search.RecipeSearch", learns=True),
    "random": PolicyKind("esper.tamiyo.baselines.build_random"),
    "never": PolicyKind("esper.tamiyo.baselines.build_never"),
}
USERS_KIND = PolicyKind("esper.tamiyo.users.build")


@dataclass
class NetworkConfig(Part):
    prefix: ClassVar[str] = "policy.network."
    built_in: ClassVar[str] = "esper.ActorCritic"
    _target_: str | None = setting(built_in, "lstm: her network; yours is a subclass of it.")
    kwargs: dict[str, Any] = setting({}, "Your _target_: its keyword arguments.")


@dataclass
class PolicyConfig(Settings):
    prefix: ClassVar[str] = "policy."
    name: str = setting("lstm", f"{', '.join(POLICY_KINDS)}, or a policy of your own.")
    recipe: str | None = setting(None, "scripted: the YAML recipe to follow.", path=True)
    init_from: str | None = setting(None, "Start from this run's learned policy.", path=True)
    warm_start: str | None = setting(
        None,
        "First clone the heuristic or the best simple plans; or, for slotwise, fit to forks.",
        choices=("heuristic", "plans", "forks"),
    )
    warm_start_rounds: int = setting(2, "Rounds of hosts for that warm start.", within=(1, 1000))
    kwargs: dict[str, Any] = setting({}, "A policy of your own: its settings.")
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
        return POLICY_KINDS.get(self.name, USERS_KIND)

    @property
    def is_users(self) -> bool:
        return self.kind is USERS_KIND
