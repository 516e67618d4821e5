"""A learned policy on disk: its weights and normaliser, and what it was made to read and choose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from esper.errors import ConfigError
from esper.kasmina.model import seeded
from esper.run_folder import POLICY_FILE
from esper.simic.tensor_files import load_tensors, save_tensors
from esper.simic.world import World
from esper.tamiyo.features import feature_names
from esper.tamiyo.network import FactoredRecurrentActorCritic
from esper.tamiyo.space import ActionSpace

POLICY_FORMAT = 1
PRETRAINED = Path(__file__).parents[1] / "pretrained"  # a policy for each topology


@dataclass(frozen=True)
class SavedPolicy:
    network: FactoredRecurrentActorCritic
    fit: dict[str, Any]
    path: Path


def new_network(fit: dict[str, Any], seed: int = 0) -> FactoredRecurrentActorCritic:
    space = ActionSpace(tuple(fit["slots"]), tuple(fit["blueprints"]))
    with seeded(seed):
        return FactoredRecurrentActorCritic(space, len(fit["features"]), fit["memory_size"])


def save_policy(network: FactoredRecurrentActorCritic, world: World, run_dir: Path) -> None:
    saved = {"format": POLICY_FORMAT, "fit": policy_fit(world), "network": network.state_dict()}
    save_tensors(saved, run_dir / POLICY_FILE)


def read_policy(source: Path) -> SavedPolicy:
    """From a run's folder, or from a policy or checkpoint file."""
    path = source if source.is_file() else source / POLICY_FILE
    if not path.is_file():
        raise ConfigError(
            f"There is no {path}. Name the folder of a run with policy=lstm that finished a round."
        )
    saved = load_tensors(path, POLICY_FORMAT)
    policy = saved.get("learner", saved)
    try:
        network = new_network(policy["fit"])
        network.load_state_dict(policy["network"])
    except (KeyError, TypeError, RuntimeError):
        raise ConfigError(f"{path} holds no learned policy.") from None
    return SavedPolicy(network, policy["fit"], path)


def load_policy(source: Path, world: World) -> FactoredRecurrentActorCritic:
    saved = read_policy(source)
    check_fit(saved.fit, world, str(saved.path))
    return saved.network


def check_fit(saved: dict[str, Any], world: World, source: str) -> None:
    for key, needed in policy_fit(world).items():
        if saved[key] != needed:
            raise ConfigError(f"The policy in {source} {_misfit(key, saved[key], needed)}")


def policy_fit(world: World) -> dict[str, Any]:
    config = world.config
    return {
        "topology": world.task.topology,
        "slots": list(world.space.slots),
        "blueprints": list(world.blueprints),
        "features": feature_names(config.use_telemetry),
        "memory_size": config.lstm_hidden_dim,
    }


def _misfit(key: str, saved: Any, needed: Any) -> str:
    if key == "features":
        return (
            f"reads {len(saved)} features, and this run has {len(needed)}. "
            "Set use_telemetry as it was in that run."
        )
    return f"was trained with {key}={saved}, and this run has {needed}. Make them the same."
