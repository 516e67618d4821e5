"""How a host's training is going, as a policy sees it."""

from dataclasses import dataclass, field

from esper.leyline.measures import Units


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
    train_flops: float = 0.0  # spent on training so far
    twin_flops: float = 0.0  # what the ungrown host spends on as many steps
    planned_flops: float = 0.0  # and on the whole episode; 0 until that is known
    host_flops: float = 1.0  # to train the ungrown host on one example
    flops: float = 1.0  # the same, with every seed that runs
    val_metric: float | None = None  # the user's own; it is recorded, and no policy goes by it
    units: Units = field(default_factory=Units)


@dataclass(frozen=True, slots=True)
class TrainingSignals:
    """How a host's training is going.

    Attributes:
        metrics: The latest `step`, `episode_length`, `train_loss`, `val_loss`, `val_quality`,
            `params`, `host_params`, `max_seeds`, `train_flops` and `twin_flops`.
        loss_history: The last few validations, ending with this one.
        quality_history: The same, in points.
        initial_loss: On validation, before any training.
        best_quality: So far.
        plateau_steps: Steps in a row that have added little.
        is_stable: Whether the loss has stopped falling fast. Once true, it stays so.
        live_slots: Those with a seed that is neither a fossil nor pruned, the most advanced first.
    """

    metrics: StepMetrics
    loss_history: tuple[float, ...]
    quality_history: tuple[float, ...]
    initial_loss: float
    best_quality: float
    plateau_steps: int
    is_stable: bool
    live_slots: tuple[str, ...]
