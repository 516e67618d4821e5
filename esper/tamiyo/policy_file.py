"""A learned policy on disk: its weights and normaliser, and what it was made to read and choose."""

from collections.abc import Collection
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from esper.config import NetworkConfig
from esper.errors import ConfigError, users_code
from esper.leyline.slots import SLOT_ORDER
from esper.run_folder import POLICY_FILE, newest_checkpoint
from esper.seeding import seeded, single_thread
from esper.tamiyo.features import Features, without_costs
from esper.tamiyo.network import ActorCritic
from esper.tamiyo.policy import HostSpec, under_any_budget
from esper.tamiyo.space import ActionSpace
from esper.tamiyo.users_features import users_features
from esper.tensor_files import DamagedFileError, load_tensors, save_tensors
from esper.terminal import note_once

POLICY_FORMAT = 2
PRETRAINED = Path(__file__).parents[1] / "pretrained"  # a policy for each topology


@dataclass(frozen=True)
class PolicyFit:
    """What a network is built for."""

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

    @property
    def observed(self) -> Features:
        return [*self.features, *users_features(self.users_features)]

    @single_thread()  # orthogonal weights round differently with each number of threads
    def new_network(self, rng_seed: int = 0) -> ActorCritic:
        space = ActionSpace(tuple(self.slots), tuple(self.blueprints))
        part = NetworkConfig.build(self.network)
        with seeded(rng_seed), users_code(f"{part} cannot be built"):
            network = part.builder()(space, len(self.observed), self.memory_size)
        if not isinstance(network, ActorCritic):
            raise ConfigError(f"{part} must be a subclass of esper.ActorCritic.")
        return network

    def check(self, source: str, host: HostSpec, to_train_as: "PolicyFit | None" = None) -> None:
        """To play, it needs only its blueprints and one of its slots. To learn, it must match."""
        if misfit := next(iter(self._misfits(host, to_train_as)), None):
            raise ConfigError(f"The policy in {source} {misfit}")

    def _misfits(self, host: HostSpec, other: "PolicyFit | None") -> list[str]:
        found = []
        if self.topology != host.topology:
            found.append(f"grows a {self.topology}, and this is a {host.topology}.")
        for name in (name for name in self.blueprints if name not in host.blueprints):
            found.append(f"needs the blueprint {name!r}. Register it, or name it in plugins=.")
        if not set(host.sites) <= set(SLOT_ORDER):
            found.append(
                f"tends three slots at most; got {len(host.sites)}. "
                'Name fewer, or use policy="heuristic".'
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
            if key == "blueprints":  # she keeps those that she was made with, under either budget
                own, needed = list(under_any_budget(own)), list(under_any_budget(needed))
            if key != "features" and own != needed:
                found.append(
                    f"was trained with {key}={own}, and this run has {needed}. Make them the same."
                )
        return found


@dataclass(frozen=True)
class SavedPolicy:
    network: ActorCritic
    fit: PolicyFit
    path: Path


def save_policy(network: ActorCritic, fit: PolicyFit, run_dir: Path) -> None:
    saved = {"format": POLICY_FORMAT, "fit": asdict(fit), "network": network.state_dict()}
    save_tensors(saved, run_dir / POLICY_FILE)


def read_policy(source: Path, trust: Collection[str] = ()) -> SavedPolicy:
    """From a run's folder, or from a policy or checkpoint file."""
    path = source if source.is_file() or source.suffix == ".pt" else source / POLICY_FILE
    if not path.is_file():
        raise ConfigError(
            f"There is no {path}. Name the folder of a run with policy=lstm that finished a round."
        )
    saved = _read_or_stand_in(path)
    policy = saved.get("learner", saved)
    try:
        fit = PolicyFit(**policy["fit"])
        NetworkConfig.build(fit.network).check_trusted(trust)
        network = fit.new_network()
        network.load_state_dict(policy["network"])
    except (KeyError, TypeError, RuntimeError):
        raise ConfigError(f"{path} holds no learned policy.") from None
    return SavedPolicy(network, fit, path)


def _read_or_stand_in(path: Path) -> dict[str, Any]:
    """A run's checkpoint holds its policy too."""
    try:
        return load_tensors(path, POLICY_FORMAT)
    except DamagedFileError:
        if path.name != POLICY_FILE or not (found := newest_checkpoint(path.parent)):
            raise
    note_once(f"warning: {path} is damaged, so {found[0].name} stands in.")
    return found[1]
