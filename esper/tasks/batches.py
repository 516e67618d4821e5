"""One stream of training batches, gathered once for all the hosts that share it."""

from collections.abc import Iterator

import torch
from torch import Tensor

from esper.tasks.images import Batch
from esper.tasks.task import Task


class SharedBatchIterator:
    """Walks the training split in shuffled epochs. The same seed gives the same batches."""

    def __init__(self, task: Task, seed: int) -> None:
        self._task = task
        self._stream = torch.Generator().manual_seed(seed)
        self._unseen = torch.empty(0, dtype=torch.int64)

    def next_step(self) -> Iterator[Batch]:
        task = self._task
        index = self._take(task.batches_per_step * task.batch_size).view(-1, task.batch_size)
        return task.training_batches(index, self._stream)

    def _take(self, count: int) -> Tensor:
        size = len(self._task.train)
        epochs = range(len(self._unseen), count, size)
        fresh = [torch.randperm(size, generator=self._stream) for _ in epochs]
        order = torch.cat([self._unseen, *fresh])
        self._unseen = order[count:]
        return order[:count]
