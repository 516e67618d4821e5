"""`rewards.`: what a step pays."""

from dataclasses import dataclass
from typing import Any, ClassVar

from esper.config.registry import refuse_kwargs
from esper.config.schema import Settings, setting

FAMILIES, MODES = ("gain", "contribution", "loss"), ("shaped", "sparse")


@dataclass
class RewardConfig(Settings):
    prefix: ClassVar[str] = "rewards."
    family: str = setting("gain", "gain, contribution, loss, or a reward of your own.")
    mode: str = setting("shaped", "Pay every step, or at the end.", choices=MODES)
    measure: str = setting(
        "loss", "gain: compare with the twin by this.", choices=("loss", "quality")
    )
    loss_scale: float | None = setting(
        None, "gain, loss: points for a nat; null is 35, or 100 for text.", within=(1e-6, 1e6)
    )
    upkeep: float = setting(0.002, "gain: points a step for each live seed.", within=(0, 100))
    stage_potential: float = setting(
        0.1, "contribution: points lent for each stage that a seed passes.", within=(0, 100)
    )
    max_fall: float = setting(10.0, "loss: the most that one step can earn.", within=(1e-6, 1e6))
    rollback_charge: float = setting(5.0, "Points lost when the host diverges.", within=(0, 1e6))
    kwargs: dict[str, Any] = setting({}, "A reward of your own: its settings.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.family in FAMILIES:
            refuse_kwargs("rewards", self.kwargs, self.family)
