"""A learned policy on disk: its weights and normaliser, and what it was made to read and choose."""

import io
from pathlib import Path
from typing import Any

import torch

from esper.errors import ConfigError
from esper.files import check_format, write_atomically
from esper.leyline.slots import ordered_slots
from esper.simic.environment import World
from esper.simic.policies import new_network
from esper.tamiyo.features import feature_names
from esper.tamiyo.network import FactoredRecurrentActorCritic

POLICY_FILE = "policy.pt"
POLICY_FORMAT = 1


def save_policy(network: FactoredRecurrentActorCritic, world: World, run_dir: Path) -> None:
    content = io.BytesIO()
    torch.save({"format": POLICY_FORMAT, **_fit(world), "state": network.state_dict()}, content)
    write_atomically(run_dir / POLICY_FILE, content.getvalue())


def load_policy(run_dir: Path, world: World) -> FactoredRecurrentActorCritic:
    path = run_dir / POLICY_FILE
    if not path.is_file():
        raise ConfigError(
            f"There is no {path}. Name the folder of a run with policy=lstm that finished a round."
        )
    damaged = ConfigError(f"{path} is damaged or is not Esper's. Restore it, or train again.")
    try:
        saved = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception:  # a broken archive fails in many ways
        raise damaged from None
    check_format(saved.get("format"), POLICY_FORMAT, path)
    for key, needed in _fit(world).items():
        if saved.get(key) != needed:
            raise ConfigError(f"The policy in {run_dir} {_misfit(key, saved.get(key), needed)}")
    network = new_network(world)
    try:
        network.load_state_dict(saved["state"])
    except (KeyError, TypeError, RuntimeError):
        raise damaged from None
    return network


def _fit(world: World) -> dict[str, Any]:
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
            f"reads {len(saved or ())} features, and this run has {len(needed)}. "
            "Set use_telemetry as it was in that run."
        )
    return f"was trained with {key}={saved}, and this run has {needed}. Make them the same."
