"""Which tasks the fused CPU kernels serve, and how one is switched to them."""

from dataclasses import replace

from torch import Tensor

from esper.kasmina.kernels import loss
from esper.kasmina.kernels.layout import SMALLEST_BATCH
from esper.leyline.measures import Measure
from esper.tasks.images.task import ImageTask
from esper.tasks.objective import Objective
from esper.tasks.task import Task


class _FusedAccuracy(Objective):
    def loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return loss.cross_entropy(output, targets)

    def tally(self, output: Tensor, targets: Tensor) -> Tensor:
        return loss.tally(output, targets)


def can_fuse(task: Task) -> bool:
    return isinstance(task, ImageTask) and not task.own_host and task.batch_size >= SMALLEST_BATCH


def is_fused(task: Task) -> bool:
    return isinstance(task, ImageTask) and task.fused


def with_kernels(task: Task, fused: bool) -> Task:
    if not (fused and isinstance(task, ImageTask)):
        return task
    return replace(task, fused=True, objective=_FusedAccuracy(Measure.ACCURACY))
