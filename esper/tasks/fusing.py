"""This module switches image tasks to faster, fused CPU kernels, where those can be used."""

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
    """Tell whether a task's model and batch size allow the use of the faster, fused CPU kernels."""
    return isinstance(task, ImageTask) and not task.own_host and task.batch_size >= SMALLEST_BATCH


def is_fused(task: Task) -> bool:
    """Tell whether a task is set to run its CNN with the faster, fused CPU kernels."""
    return isinstance(task, ImageTask) and task.fused


def with_kernels(task: Task, fused: bool) -> Task:
    """Return a copy of an image task that uses fused CPU kernels if `fused`, or else the task."""
    if not (fused and isinstance(task, ImageTask)):
        return task
    return replace(task, fused=True, objective=_FusedAccuracy(Measure.ACCURACY))
