"""How a host's training is going, as a policy sees it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StepMetrics:
    """Raw measurements after `step` steps of training; step 0 is the untrained host."""

    step: int
    episode_length: int
    train_loss: float
    val_loss: float
    val_quality: float
    params: int  # the host's, and those of every seed with alpha above 0
    host_params: int
    max_seeds: int


@dataclass(frozen=True, slots=True)
class TrainingSignals:
    metrics: StepMetrics
    loss_history: tuple[float, ...]  # the last few validations, ending with this one
    quality_history: tuple[float, ...]
    initial_loss: float
    best_quality: float
    plateau_steps: int
    is_stable: bool
    live_slots: tuple[str, ...]  # the most advanced seed first
