"""All that the inner loop needs to be told."""

from dataclasses import dataclass, field

from esper.leyline.rules import LifecycleRules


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
        """An unseen seed never sees its own effect, so it repeats one correction at every batch.

        At the full rate it overshoots, and the host spends compute on recovering. The policies
        that were trained under `batches` are used to that.
        """
        usual = 0.02 if self.budget == "compute" else 1.0
        return usual if self.rules.unseen_rate is None else self.rules.unseen_rate
