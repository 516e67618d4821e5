"""This module specifies the LSTM policy's input features and actions, and builds its network."""

from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from esper.config import NetworkConfig
from esper.errors import ConfigError, users_code
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.leyline.slots import SLOT_ORDER
from esper.seeding import seeded, single_thread
from esper.tamiyo.features import Features, observe, reads_sizes, without_costs
from esper.tamiyo.heads import PolicyNetwork
from esper.tamiyo.learned import LearnedTamiyo
from esper.tamiyo.masks import ActionMasks
from esper.tamiyo.network import ActorCritic
from esper.tamiyo.policy import HostSpec, PolicyFactory
from esper.tamiyo.space import ActionSpace
from esper.tamiyo.users import users_features


@dataclass(frozen=True)
class FixedView:
    """This adapter gives the LSTM policy a fixed observation and action space on every model."""

    features: Features
    choices: ActionSpace

    @property
    def wakes(self) -> bool:
        """This tells whether the network chooses a starting size and wakes dormant parts."""
        return self.choices.wakes

    def observe(self, signals: TrainingSignals, reports: Reports) -> list[float]:
        """Return the policy's input vector, computed from the model's training metrics."""
        return observe(signals, reports, self.features)

    def space(self, reports: Reports) -> ActionSpace:
        """Return the fixed action space, whichever model is being trained."""
        return self.choices

    def offered(
        self, masks: ActionMasks, signals: TrainingSignals, reports: Reports
    ) -> ActionMasks:
        """Return the masks unchanged, since this network may take any legal action."""
        return masks


@dataclass(frozen=True)
class PolicyFit:
    """This saved specification builds an LSTM policy's network, input features and actions."""

    topology: str
    slots: list[str]
    blueprints: list[str]
    features: list[str]
    memory_size: int
    # Format 1 has no such key, and always the built-in network.
    network: dict[str, Any] = field(default_factory=lambda: asdict(NetworkConfig()))
    # The settings of users' parts, by name.
    users_features: dict[str, dict[str, Any]] = field(default_factory=dict)
    blueprint_kwargs: dict[str, dict[str, Any]] = field(default_factory=dict)
    unseen_rate: float | None = None  # the value it was trained with; None before format 3
    kind: str = "lstm"

    @property
    def view(self) -> FixedView:
        """This is the adapter that turns a model's training state into the network's inputs."""
        features: Features = [*self.features, *users_features(self.users_features)]
        space = ActionSpace(tuple(self.slots), tuple(self.blueprints), reads_sizes(features))
        return FixedView(features, space)

    @single_thread()  # orthogonal weights round differently with each number of threads
    def new_network(self, rng_seed: int = 0) -> ActorCritic:
        """Return an untrained policy network, initialised from the random seed `rng_seed`."""
        view, part = self.view, NetworkConfig.build(self.network)
        with seeded(rng_seed), users_code(f"{part} cannot be built"):
            network = part.builder()(view.choices, len(view.features), self.memory_size)
        if not isinstance(network, ActorCritic):
            raise ConfigError(f"{part} must be a subclass of esper.ActorCritic.")
        return network

    def player(self, network: PolicyNetwork, deterministic: bool = False) -> PolicyFactory:
        """Return a function that builds a policy, which chooses its actions with `network`."""
        return partial(LearnedTamiyo, network, self.view, deterministic=deterministic)

    def check(self, source: str, host: HostSpec, to_train_as: Any = None) -> None:
        """Raise `ConfigError` if this policy does not suit the model, or the run's settings.

        To act, it needs only its blueprints and one of its slots. To train, the two must match.
        """
        if mismatch := next(iter(self._mismatches(host, to_train_as)), None):
            raise ConfigError(f"The policy in {source} {mismatch}")

    def _mismatches(self, host: HostSpec, other: "PolicyFit | None") -> list[str]:
        found = []
        if self.topology != host.topology:
            found.append(f"grows a {self.topology}, and this is a {host.topology}.")
        for name in (name for name in self.blueprints if name not in host.blueprints):
            found.append(f"needs the blueprint {name!r}. Register it, or name it in plugins=.")
        if not set(host.sites) <= set(SLOT_ORDER):
            found.append(
                f"handles at most three slots; got {len(host.sites)}. "
                'Name fewer, or use policy="pretrained".'
            )
        if not set(host.sites) & set(self.slots):
            found.append(f"grows in {self.slots}, which this model lacks.")
        if other and without_costs(self.features) != without_costs(other.features):
            found.append(
                f"reads {len(self.features)} features, and this run has {len(other.features)}. "
                "Set use_telemetry as it was in that run."
            )
        for key, needed in asdict(other).items() if other else ():
            own = getattr(self, key)
            if key == "blueprints" and "grid_dense" not in own:
                # Files of 0.1.0 lack this blueprint, as do those of 0.2.0 under budget=batches.
                needed = [name for name in needed if name != "grid_dense"]
            if key not in ("features", "unseen_rate") and own != needed:
                found.append(
                    f"was trained with {key}={own}, and this run has {needed}. Make them the same."
                )
        return found
