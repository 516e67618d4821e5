"""A learned policy on disk: its weights and normaliser, and what it was made to read and choose."""

from pathlib import Path
from typing import Any

from esper.errors import ConfigError
from esper.leyline.slots import ordered_slots
from esper.run_folder import POLICY_FILE
from esper.simic.environment import World
from esper.simic.policies import new_network
from esper.simic.tensor_files import load_tensors, save_tensors
from esper.tamiyo.features import feature_names
from esper.tamiyo.network import FactoredRecurrentActorCritic

POLICY_FORMAT = 1


def save_policy(network: FactoredRecurrentActorCritic, world: World, run_dir: Path) -> None:
    saved = {"format": POLICY_FORMAT, "fit": policy_fit(world), "network": network.state_dict()}
    save_tensors(saved, run_dir / POLICY_FILE)


def load_policy(source: Path, world: World) -> FactoredRecurrentActorCritic:
    """From a run's folder, or from a policy or checkpoint file."""
    path = source if source.is_file() else source / POLICY_FILE
    if not path.is_file():
        raise ConfigError(
            f"There is no {path}. Name the folder of a run with policy=lstm that finished a round."
        )
    saved, network = load_tensors(path, POLICY_FORMAT), new_network(world)
    policy = saved.get("learner", saved)
    try:
        check_fit(policy["fit"], world, str(path))
        network.load_state_dict(policy["network"])
    except (KeyError, TypeError, RuntimeError):
        raise ConfigError(f"{path} holds no learned policy.") from None
    return network


def check_fit(saved: dict[str, Any], world: World, source: str) -> None:
    for key, needed in policy_fit(world).items():
        if saved[key] != needed:
            raise ConfigError(f"The policy in {source} {_misfit(key, saved[key], needed)}")


def policy_fit(world: World) -> dict[str, Any]:
    config = world.config
    return {
        "topology": world.task.topology,
        "slots": list(ordered_slots(config.slots)),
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
