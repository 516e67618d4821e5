"""All that the inner loop needs to be told."""

from dataclasses import dataclass, field

from esper.leyline.rules import LifecycleRules, unseen_rate_under


@dataclass(frozen=True)
class EpisodeSettings:
    length: int  # in steps
    rules: LifecycleRules = field(default_factory=LifecycleRules)
    telemetry_stride: int = 16  # gradients are measured on every n-th batch of a step
    amp: str | None = None  # float16, bfloat16 or auto
    clip_grad_norm: float | None = None
    compile: bool = False
    deterministic: bool = True  # kernels, on a device that has a choice
    budget: str = "batches"  # or "compute": what a grown host has the same amount of as its twin

    @property
    def rate_while_unseen(self) -> float:
        """The factor on a seed's learning rate while it trains unseen."""
        return unseen_rate_under(self.budget, self.rules.unseen_rate)
