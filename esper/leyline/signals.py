"""This module defines the measurements of a model's training that a policy observes."""

from dataclasses import dataclass, field

from esper.leyline.measures import Units
from esper.leyline.reports import Rung


@dataclass(frozen=True, slots=True)
class StepMetrics:
    """These are a model's losses, quality, size and compute after `step` steps of training."""

    step: int
    episode_length: int
    train_loss: float
    val_loss: float
    val_quality: float
    params: int  # the host's awake ones, and those of every seed with alpha above 0
    host_params: int
    max_seeds: int
    train_flops: float = 0.0  # spent on training so far
    twin_flops: float = 0.0  # what the ungrown host spends on as many steps
    planned_flops: float = 0.0  # what it spends on the whole episode; 0 until that is known
    host_flops: float = 1.0  # to train the ungrown host on one example
    flops: float = 1.0  # the same, with every seed that runs
    val_metric: float | None = None  # the user's `metric`; it is recorded, but no policy uses it
    units: Units = field(default_factory=Units)
    rung: int = 0  # the index in `ladder` of the size that is awake
    ladder: tuple[Rung, ...] = ()  # from the whole model down to the size that the run began at
    epoch_examples: float = 0.0  # in one pass over the training data; 0 if that is not known

    @property
    def is_offer(self) -> bool:
        """Tell whether training has not begun, and the last size in `ladder` is on offer."""
        return 0 < len(self.ladder) == self.rung


@dataclass(frozen=True, slots=True)
class TrainingSignals:
    """These signals tell a policy how training is going: the latest metrics and their trend.

    Attributes:
        metrics: The latest `step`, `episode_length`, `train_loss`, `val_loss`, `val_quality`,
            `params`, `host_params`, `max_seeds`, `train_flops` and `twin_flops`. If the model
            started small, `ladder` has a `Rung` for each size, and `rung` is the current index.
        loss_history: The last few validation losses, ending with the latest.
        quality_history: The validation quality at the same steps, in points.
        initial_loss: The validation loss before any training.
        best_quality: The best validation quality so far.
        plateau_steps: The number of steps in a row in which quality has barely improved.
        is_stable: Whether the loss has stopped falling fast. Once true, it stays so.
        live_slots: The slots whose seed is neither fossilized nor pruned, most advanced first.
    """

    metrics: StepMetrics
    loss_history: tuple[float, ...]
    quality_history: tuple[float, ...]
    initial_loss: float
    best_quality: float
    plateau_steps: int
    is_stable: bool
    live_slots: tuple[str, ...]
