"""Works out how long a run of `grow` is, from its epochs, minutes or batches."""

from dataclasses import dataclass, replace
from typing import Self

from esper.leyline.measures import counted
from esper.tasks.task import Task

USUAL_STEPS, USUAL_BATCHES_PER_STEP, USUAL_EPOCHS = 25, 32, 3
MOST_COUNTED = 5000  # batches; a loader with no length that has more is taken to have no end
VALIDATING = 0.2  # the largest share of a budget in minutes that is planned for validation


@dataclass(frozen=True)
class Length:
    """Describes how long to train: a limit in batches, in seconds, or whichever comes first.

    Attributes:
        steps: How many decisions and validations the budget is divided among.
        batches: The compute, as the number of batches that it buys the ungrown model.
        seconds: The wall time, with set-up and validation.
        epoch: The batches in one pass over the training data, if that is known.
        batch_size: The examples that count as one batch. With None, any batch counts as one.
    """

    steps: int
    batches: float | None
    seconds: float | None = None
    epoch: float | None = None
    batch_size: float | None = None

    def with_validations_of(self, seconds: float) -> Self:
        """Return a copy with few enough validation passes to take at most 20% of the time limit."""
        assert self.seconds
        affordable = int(VALIDATING * self.seconds / seconds)
        return replace(self, steps=max(min(self.steps, affordable), 1))

    def __str__(self) -> str:
        limits = []
        if self.batches and self.epoch:
            epochs = counted(self.batches / self.epoch, "epoch", "epochs")
            limits.append(f"{epochs} ({counted(self.batches, 'batch', 'batches')})")
        elif self.batches:
            batches = counted(self.batches, "batch", "batches")
            limits.append(f"{batches} of an epoch whose length is unknown")
        if self.seconds:
            limits.append(counted(self.seconds / 60, "minute", "minutes"))
        return " or ".join(limits)


def planned_length(
    task: Task,
    epochs: float | None,
    minutes: float | None,
    steps: int | None,
    batches_per_step: int | None,
) -> Length | None:
    """Return how long to train, from the user's options, or None if epochs are uncountable.

    Whatever the user left out is None.
    """
    seconds = minutes and 60 * minutes
    if minutes and not (epochs or batches_per_step):
        return Length(steps or USUAL_STEPS, None, seconds, task.count_epoch(0))
    if epochs:
        if not (epoch := task.count_epoch(None)):
            return None
        batches = max(epochs * epoch, 1)
        return Length(
            steps or min(USUAL_STEPS, int(batches)), batches, seconds, epoch, task.mean_batch_size
        )
    batches = (steps or USUAL_STEPS) * (batches_per_step or USUAL_BATCHES_PER_STEP)
    is_given = steps or batches_per_step
    epoch = task.count_epoch(batches if is_given else MOST_COUNTED)
    if epoch and not is_given and USUAL_EPOCHS * epoch > batches:
        return Length(USUAL_STEPS, USUAL_EPOCHS * epoch, seconds, epoch, task.mean_batch_size)
    return Length(steps or USUAL_STEPS, batches, seconds, epoch)
