"""This module moves a model's inputs to its device, except those that it needs on the CPU."""

import re
from collections.abc import Collection
from itertools import chain, combinations, islice
from typing import Any

import torch
from torch import Tensor, nn

from esper.kasmina.calls import (
    PACKED_SIZES,
    Inputs,
    TensorPath,
    call,
    map_with_paths,
    with_batch_size,
)
from esper.tasks.batches import send

MOST_TRIES = 128  # forward passes, which is enough for any choice among seven tensors
ABOUT_DEVICES = re.compile(r"cpu|cuda|device", re.IGNORECASE)


def moved(inputs: Inputs, device: torch.device, staying: Collection[TensorPath]) -> Inputs:
    """Return inputs on a device, but for those at the paths in `staying` and packed batch sizes."""

    def placed(path: TensorPath, tensor: Tensor) -> Tensor:
        return tensor if path in staying or PACKED_SIZES in path else send(tensor, device)

    return map_with_paths(placed, inputs)


def first_call(
    model: nn.Module, inputs: Inputs, device: torch.device
) -> tuple[Any, frozenset[TensorPath]]:
    """Return a model's output for a loader's inputs, and the paths of those that must not move.

    A name does not tell: one model packs its sequences by `lengths`, which PyTorch takes only on
    the CPU, and another builds a mask from them on its device. So the model is tried with all its
    inputs moved and then, if it fails over a device, with as few as possible left behind.
    """

    def tried(staying: frozenset[TensorPath]) -> tuple[Any, frozenset[TensorPath]]:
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


def _candidates(inputs: Inputs) -> list[TensorPath]:
    """Return the paths of the tensors on the CPU, those first that look most like lengths."""
    found: dict[TensorPath, Tensor] = {}
    map_with_paths(found.setdefault, inputs)
    on_cpu = (at for at, each in found.items() if each.is_cpu and PACKED_SIZES not in at)
    return sorted(on_cpu, key=lambda at: (found[at].is_floating_point(), found[at].dim()))
