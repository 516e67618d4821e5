"""Defines the settings of the inner loop, which trains one model while modules are added to it."""

from dataclasses import dataclass, field

from esper.leyline.rules import LifecycleRules, unseen_rate_under


@dataclass(frozen=True)
class EpisodeSettings:
    """Configures one model's training run: its length, its growth rules and its precision."""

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
        """Return the learning rate factor for a new module that does not yet affect the output."""
        return unseen_rate_under(self.budget, self.rules.unseen_rate)
