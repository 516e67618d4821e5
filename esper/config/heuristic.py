"""`policy.heuristic.`: the thresholds of the policy of fixed rules."""

from dataclasses import dataclass
from typing import ClassVar

from esper.config.schema import Settings, setting
from esper.leyline.actions import TEMPOS


@dataclass
class HeuristicConfig(Settings):
    prefix: ClassVar[str] = "policy.heuristic."
    blueprints: list[str] | None = setting(
        None, "What it grows, in turn; null is a list that suits the host."
    )
    tempo: int = setting(3, "Steps to blend a seed in.", choices=TEMPOS)
    stable_threshold: float = setting(
        0.3, "A step is calm if the loss falls, by less than this share.", within=(0, 1)
    )
    stable_steps: int = setting(1, "Calm steps in a row that make a host stable.", within=(1, 1000))
    plateau_threshold: float = setting(
        10.0, "A step that adds fewer points than this is on a plateau.", within=(0, 1000)
    )
    plateau_steps: int = setting(1, "Steps on a plateau before it germinates.", within=(1, 1000))
    last_germination: float = setting(
        0.5, "It germinates only in this first share of an episode.", within=(0, 1)
    )
    min_contribution: float = setting(
        -10.0, "A seed that contributes fewer points than this is pruned.", within=(-1000, 1000)
    )
    trend_decay: float = setting(
        0.5, "Each step is expected to add this share of what the last one did.", within=(0, 1)
    )
    ransomware_margin: float = setting(
        10.0, "Points short of that trend at which a seed is ransomware.", within=(0, 1000)
    )
    embargo_steps: int = setting(5, "Steps without germinating after a prune.", within=(0, 1000))
    penalty_decay: float = setting(
        0.9, "A prune adds 1 to a blueprint's penalty; a step leaves this share.", within=(0, 1)
    )
    penalty_limit: float = setting(
        0.3, "A blueprint is skipped while its penalty is this high.", within=(1e-6, 1000)
    )
