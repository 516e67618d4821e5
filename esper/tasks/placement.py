"""This module moves a model's inputs to its device, except those that it needs on the CPU."""

import re
from collections.abc import Collection
from itertools import chain, combinations, islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import KeyPath

from esper.kasmina.calls import Inputs, call, map_with_paths, with_batch_size
from esper.tasks.batches import send

MOST_TRIES = 128  # forward passes, which is enough for any choice among seven tensors
ABOUT_DEVICES = re.compile(r"cpu|cuda|device", re.IGNORECASE)


def moved(inputs: Inputs, device: torch.device, staying: Collection[KeyPath]) -> Inputs:
    """Return the inputs on a device, except for the tensors at the paths in `staying`."""

    def placed(path: KeyPath, part: Tensor | PackedSequence) -> Tensor | PackedSequence:
        if isinstance(part, PackedSequence):  # its batch sizes stay on the CPU
            return part.to(device)  # type: ignore[arg-type]
        return part if path in staying else send(part, device)

    return map_with_paths(placed, inputs)


def first_call(
    model: nn.Module, inputs: Inputs, device: torch.device
) -> tuple[Any, frozenset[KeyPath]]:
    """Run a model on a batch, and return its output and which inputs must stay on the CPU.

    A name does not tell: one model packs its sequences by `lengths`, which PyTorch takes only on
    the CPU, and another builds a mask from them on its device. So the model is tried with all its
    inputs moved and then, if it fails over a device, with as few as possible left behind.
    """

    def tried(staying: frozenset[KeyPath]) -> tuple[Any, frozenset[KeyPath]]:
        copied = with_batch_size(inputs, None)  # the model may change them before it fails
        return call(model, moved(copied, device, staying)), staying

    try:
        return tried(frozenset())
    except Exception as error:
        if device.type == "cpu" or not ABOUT_DEVICES.search(str(error)):
            raise
        failure = error
    paths = _candidates(inputs)
    choices = (combinations(paths, size + 1) for size in range(len(paths)))
    for choice in islice(chain.from_iterable(choices), MOST_TRIES):
        try:
            return tried(frozenset(choice))
        except Exception as error:
            if not ABOUT_DEVICES.search(str(error)):  # it got past the devices, to another fault
                failure = error
    raise failure


def _candidates(inputs: Inputs) -> list[KeyPath]:
    """List the paths of the input tensors on the CPU, with likely sequence lengths first."""
    found: dict[KeyPath, Any] = {}
    map_with_paths(found.setdefault, inputs)
    on_cpu = (at for at, each in found.items() if isinstance(each, Tensor) and each.is_cpu)
    return sorted(on_cpu, key=lambda at: (found[at].is_floating_point(), found[at].dim()))
