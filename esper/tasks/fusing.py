"""This module tells which tasks the fused CPU kernels serve, and switches a task to them."""

from dataclasses import replace

from torch import Tensor

from esper.kasmina.kernels import classifier
from esper.kasmina.kernels.layout import SMALLEST_BATCH
from esper.leyline.measures import Measure
from esper.tasks.images.task import ImageTask
from esper.tasks.objective import Objective
from esper.tasks.task import Task


class _FusedAccuracy(Objective):
    """This objective computes the cross-entropy and the accuracy with the fused kernels."""

    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        """Return a batch's mean cross-entropy, computed by the fused kernel."""
        return classifier.cross_entropy(output, targets)

    def tally(self, output: Tensor, targets: Tensor) -> Tensor:
        """Return a batch's summed loss, summed accuracy and size, from the fused kernel."""
        return classifier.tally(output, targets)


def can_fuse(task: Task) -> bool:
    """Tell whether the fused kernels can run a task's model on its batches."""
    return isinstance(task, ImageTask) and not task.own_host and task.batch_size >= SMALLEST_BATCH


def is_fused(task: Task) -> bool:
    """Tell whether a task has been switched to the fused kernels."""
    return isinstance(task, ImageTask) and task.fused


def with_kernels(task: Task, fused: bool) -> Task:
    """Switch an image task to the fused CPU kernels if `fused`; return any other unchanged."""
    if not (fused and isinstance(task, ImageTask)):
        return task
    return replace(task, fused=True, objective=_FusedAccuracy(Measure.ACCURACY))
