"""This module lets a user's learning rule take PPO's place."""

import io
from collections.abc import Callable
from typing import Any

import torch

from esper.config import LearnerConfig
from esper.config.registry import LEARNERS, Maker
from esper.errors import ConfigError, users_code
from esper.leyline.events import Update
from esper.seeding import Stream, derive, seeded
from esper.simic.buffer import RolloutBuffer
from esper.tamiyo.heads import PolicyNetwork

BUILT_IN = ("ppo",)
METHODS = ("update", "state_dict", "load_state_dict")


def register_learner(name: str) -> Callable[[Maker], Maker]:
    """Add a learner of your own, to train the policy network in PPO's place.

    Args:
        name: What `learner=` calls it.

    Returns:
        A decorator, for a class that takes the network, and `learner.kwargs` by name. It has
        `update(buffer)`, which may return figures to log, `state_dict` and `load_state_dict`.
    """
    return LEARNERS.register(name, BUILT_IN)


class UsersAgent:
    """This agent trains the policy network with a user's own RL algorithm in place of PPO."""

    usual_total = 0.0

    def __init__(self, network: PolicyNetwork, config: LearnerConfig, rng_seed: int) -> None:
        self._network, self._rng_seed, self._rounds_done = network, rng_seed, 0
        self._title = f"The learner {config.name}"
        new = LEARNERS.configured(config.name, config.kwargs, BUILT_IN)
        with seeded(self._round_rng_seed), users_code(f"{self._title} cannot be built"):
            self._rule = new(network)
        if missing := [name for name in METHODS if not hasattr(self._rule, name)]:
            raise ConfigError(f"{self._title} needs a method {missing[0]}.")

    def update(self, buffer: RolloutBuffer, debug: bool = False) -> Update:
        """Train the policy on a rollout buffer with the user's algorithm; return its statistics."""
        self._rounds_done += 1
        with seeded(self._round_rng_seed):
            figures = self._rule.update(buffer)
        if not all(tensor.isfinite().all() for tensor in self._network.state_dict().values()):
            raise ConfigError(f"{self._title} has put NaN or infinity in the network's weights.")
        self._network.adjust_scale(buffer.observations[:, :-1][buffer.valid])
        with users_code(f"{self._title} must return a mapping of numbers from update, or None"):
            return Update({str(k): torch.as_tensor(v).item() for k, v in (figures or {}).items()})

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the network and the user's algorithm, checking it can be loaded."""
        own, file = self._rule.state_dict(), io.BytesIO()
        try:  # or the checkpoint would be found damaged only when it is needed
            torch.save(own, file)
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except Exception:
            raise ConfigError(
                f"{self._title} may have only tensors and plain values in its state_dict."
            ) from None
        return {"network": self._network.state_dict(), "rule": own, "rounds": self._rounds_done}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self._network.load_state_dict(state["network"])
        self._rule.load_state_dict(state["rule"])
        self._rounds_done = state["rounds"]

    @property
    def _round_rng_seed(self) -> int:
        return derive(self._rng_seed, Stream.NETWORK, self._rounds_done)
