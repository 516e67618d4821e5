"""Builds the policy that a config names, and stores a learned one."""

import io
from functools import partial
from pathlib import Path

import torch

from esper.config import TrainingConfig
from esper.files import write_atomically
from esper.kasmina.model import seeded
from esper.leyline.slots import ordered_slots
from esper.simic.environment import World
from esper.simic.seeding import Stream, derive
from esper.tamiyo.features import feature_names
from esper.tamiyo.network import FactoredRecurrentActorCritic
from esper.tamiyo.policy import NeverTamiyo, PolicyFactory, RandomTamiyo
from esper.tamiyo.space import ActionSpace

POLICY_FILE = "policy.pt"
POLICY_FORMAT = 1


def action_space(world: World) -> ActionSpace:
    return ActionSpace(ordered_slots(world.config.slots), tuple(world.blueprints))


def fixed_policy(name: str, world: World) -> PolicyFactory:
    return NeverTamiyo if name == "never" else partial(RandomTamiyo, action_space(world))


def new_network(world: World) -> FactoredRecurrentActorCritic:
    config = world.config
    with seeded(derive(config.seed, Stream.NETWORK)):
        size = len(feature_names(config.use_telemetry))
        return FactoredRecurrentActorCritic(action_space(world), size, config.lstm_hidden_dim)


def save_policy(network: FactoredRecurrentActorCritic, world: World, run_dir: Path) -> None:
    """The weights and the normaliser, with all that is needed to rebuild the network."""
    content = io.BytesIO()
    saved = {"format": POLICY_FORMAT, **_interface(world), "state": network.state_dict()}
    torch.save(saved, content)
    write_atomically(run_dir / POLICY_FILE, content.getvalue())


def _interface(world: World) -> dict[str, object]:
    config: TrainingConfig = world.config
    return {
        "topology": world.task.topology,
        "slots": list(ordered_slots(config.slots)),
        "blueprints": list(world.blueprints),
        "features": feature_names(config.use_telemetry),
        "memory_size": config.lstm_hidden_dim,
    }
