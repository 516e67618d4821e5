"""Hashes a task's examples, to tell whether two runs had the same data."""

import hashlib
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor

from esper.tasks.task import StoredTask
from esper.tasks.text.windows import Tokens


def fingerprint(task: StoredTask[Any]) -> str:
    """Return a hash of a task's training, validation and test examples, to identify its data."""
    digest = hashlib.sha256()
    for piece in _pieces([task.train, task.validation, task.test]):
        digest.update(piece)
    return digest.hexdigest()


def _pieces(value: Any) -> Iterator[bytes | memoryview]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield value.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
    elif isinstance(value, Tokens):
        yield value.ids.data
    elif is_dataclass(value):
        yield from _pieces([getattr(value, item.name) for item in fields(value)])
    elif isinstance(value, dict):
        yield from _pieces(list(value.items()))
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _pieces(each)
    else:
        yield repr(value).encode()
