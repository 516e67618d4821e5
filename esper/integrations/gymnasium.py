"""This module defines `esper.make_env`, which imports Gymnasium only when it is called."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from esper.config import TrainingConfig
from esper.errors import EsperError

if TYPE_CHECKING:
    from esper.integrations.growth_env import GrowthEnv


def make_env(config: TrainingConfig) -> "GrowthEnv":
    """Make a Gymnasium environment in which an agent adds modules to a model while it trains.

    It needs the extra `gym`.

    Args:
        config: The task, the rules, the features and the reward, as for `train`.

    Returns:
        The environment. After `reset(seed=n)` it meets the hosts of a run with `seed=n`.
    """
    if find_spec("gymnasium") is None:
        raise EsperError('make_env needs an extra. In Esper\'s clone, run: pip install ".[gym]"')
    from esper.integrations.growth_env import GrowthEnv

    return GrowthEnv(config)
