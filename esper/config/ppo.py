"""`ppo.`: how Tamiyo learns from a round."""

from dataclasses import dataclass
from typing import ClassVar

from esper.config.schema import Settings, setting


@dataclass
class PPOConfig(Settings):
    prefix: ClassVar[str] = "ppo."
    lr: float = setting(3e-4, "Adam's rate.", within=(1e-8, 1))
    bias_lr: float | None = setting(
        None, "Its rate for the policy heads' biases; null is the same.", within=(1e-8, 1)
    )
    momentum: float = setting(0.9, "Adam's first beta.", within=(0, 0.9999))
    clip_ratio: float = setting(0.2, "How far from 1 a ratio may pull.", within=(1e-6, 1))
    value_clip: float = setting(
        1.0, "How far a value may move, in spreads of the round's returns.", within=(1e-6, 1e6)
    )
    value_coef: float = setting(0.5, "Weight of the value loss.", within=(0, 1000))
    gamma: float = setting(0.995, "Discount.", within=(0, 1))
    gae_lambda: float = setting(0.98, "GAE's lambda.", within=(0, 1))
    target_kl: float | None = setting(
        0.03, "An update stops at 1.5 times this KL; null never stops.", within=(1e-12, 100)
    )
    max_ratio: float | None = setting(
        3.5, "It also stops once an action is this many times likelier.", within=(1, 1e6)
    )
    max_grad_norm: float = setting(0.5, "The gradient's norm is cut to this.", within=(1e-8, 1e6))
    entropy_coef: float = setting(0.05, "Weight of the entropy bonus at first.", within=(0, 100))
    entropy_coef_end: float = setting(0.005, "Its weight once annealed.", within=(0, 100))
    entropy_floor: float = setting(
        0.01, "The least weight that annealing leaves a collapsed policy.", within=(0, 100)
    )
    detail_entropy: float = setting(
        1.0, "Multiplies the bonus of the heads after op and slot.", within=(0, 1000)
    )
    race_episodes: int = setting(
        0,
        "The first episodes race plain plans, and she clones the winner. They take at most half "
        "of a run, and are skipped if that leaves a seed untried, or after another warm start.",
        within=(0, 100_000),
    )
