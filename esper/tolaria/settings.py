"""This module defines the settings of the inner loop, which trains and grows one host."""

from dataclasses import dataclass, field

from esper.leyline.rules import LifecycleRules, unseen_rate_under


@dataclass(frozen=True)
class EpisodeSettings:
    """These settings say how long an episode is, what may grow in it, and how it trains."""

    length: int  # in steps
    rules: LifecycleRules = field(default_factory=LifecycleRules)
    telemetry_stride: int = 16  # gradients are measured on every n-th batch of a step
    amp: str | None = None  # float16, bfloat16 or auto
    clip_grad_norm: float | None = None
    compile: bool = False
    deterministic: bool = True  # use deterministic kernels where the device has both kinds
    budget: str = "batches"  # or "compute": what is held equal between a host and its ungrown twin

    @property
    def rate_while_unseen(self) -> float:
        """This is the factor on a seed's learning rate in TRAINING, before it is blended in."""
        return unseen_rate_under(self.budget, self.rules.unseen_rate)
