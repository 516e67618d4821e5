"""This module copies a model's tensors so that they can be put back later."""

import mmap
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, nn

from esper.files import cache_folder

MOST_IN_MEMORY = 2**28  # bytes; a larger snapshot of tensors on the CPU goes to a file
SMALLEST_ON_DISK = 2**16  # bytes of one tensor
ALIGNMENT = 64


def snapshot(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return a copy of each tensor. Large copies take no memory until they are read.

    Those are backed by a temporary file, which goes when they do. If it cannot be written, they
    are kept in memory like the others.
    """
    large = list(filter(_suits_a_file, tensors))
    stored: dict[Tensor, Tensor] = {}
    if sum(each.nbytes for each in large) > MOST_IN_MEMORY:
        with suppress(OSError):
            stored = dict(zip(large, _in_a_file(large), strict=True))
    return [stored[each] if each in stored else each.detach().clone() for each in tensors]


def _suits_a_file(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    is_plain &= tensor.is_cpu and not (tensor.is_quantized or tensor.is_conj())
    return is_plain and tensor.nbytes >= SMALLEST_ON_DISK


def _in_a_file(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Write tensors to a nameless file, and return copies that map it."""
    # The usual folder for temporary files is often in memory itself.
    (folder := cache_folder()).mkdir(parents=True, exist_ok=True)
    offsets = []
    with tempfile.TemporaryFile(dir=folder) as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % ALIGNMENT))
            offsets.append(file.tell())
            file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return [
        torch.frombuffer(mapped, dtype=each.dtype, count=each.numel(), offset=at).view(each.shape)
        for each, at in zip(tensors, offsets, strict=True)
    ]


@contextmanager
def restoring(model: nn.Module, weights: Sequence[Tensor] = ()) -> Iterator[None]:
    """Restore a model's buffers after the block, and the given weights with their gradients.

    The random state is restored too, on the CPU and on the GPUs of those weights.
    """
    gradients, tensors = [each.grad for each in weights], [*weights, *model.buffers()]
    on_cpu = iter(snapshot([each for each in tensors if each.is_cpu]))
    copies = [next(on_cpu) if each.is_cpu else each.detach().cpu() for each in tensors]
    buffers = [(each, dict(each._buffers)) for each in model.modules()]  # a pass may replace one
    try:
        with torch.random.fork_rng({each.get_device() for each in weights if each.is_cuda}):
            yield
    finally:
        with torch.no_grad():
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.copy_(copy)
        for module, own in buffers:
            for name, buffer in own.items():
                module._buffers[name] = buffer
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
