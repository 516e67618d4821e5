"""This module defines `esper.make_env`. Importing it registers Esper's Gymnasium environments."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from esper.config import TrainingConfig, preset
from esper.errors import ConfigError, EsperError

if TYPE_CHECKING:
    from esper.integrations.growth_env import BaseEnv, RecordedGrowthEnv


def make_env(config: TrainingConfig | None = None) -> "BaseEnv[Any]":
    """Make a Gymnasium environment in which an agent sizes and grows a model while it trains.

    It needs the extra `gym`.

    Args:
        config: The task, the rules, the features and the reward, as for `train`; by default those
            of `preset=digits`.

    Returns:
        The environment. After `reset(seed=n)` it meets the hosts of a run with `seed=n`.
    """
    if find_spec("gymnasium") is None:
        raise EsperError('make_env needs an extra. In Esper\'s clone, run: pip install ".[gym]"')
    from esper.integrations.growth_env import GrowthEnv, RecordedGrowthEnv

    config = config or preset("digits")
    if not isinstance(config, TrainingConfig):
        raise ConfigError(
            f"config must be a TrainingConfig, such as TrainingConfig.for_digits(); got {config!r}."
        )
    return (RecordedGrowthEnv if config.task.dataset == "recorded" else GrowthEnv)(config)


def make_recorded_env(split: str = "train") -> "RecordedGrowthEnv":
    """Make the environment of the recorded runs that come with Esper, on one split of the hosts."""
    from esper.integrations.growth_env import RecordedGrowthEnv

    return RecordedGrowthEnv(preset("recorded"), split)


def _unrendered(make: Callable[..., Any], render_mode: str | None = None, **settings: Any) -> Any:
    """Make an environment for `gymnasium.make`, to which many trainers pass `render_mode=None`."""
    if render_mode:
        raise ConfigError(f"Esper's environments draw nothing; got render_mode={render_mode!r}.")
    return make(**settings)


if find_spec("gymnasium"):
    import gymnasium

    gymnasium.register("esper/Growth-v0", partial(_unrendered, make_env))
    gymnasium.register("esper/RecordedGrowth-v0", partial(_unrendered, make_recorded_env))
