"""This module measures the memory that a model, or a module added to it, takes in training."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from esper.kasmina.calls import Inputs, call, evaluating, features_of, tensors_in
from esper.kasmina.hosts.layers import Blueprint
from esper.kasmina.seeds.seed import Seed
from esper.leyline.actions import BlendStyle
from esper.leyline.slots import Sites, SlotSite
from esper.leyline.stages import SeedStage
from esper.seeding import seeded

SMALL = 2**22  # values. Under this, a real pass is quicker than loading the `meta` device's kernels


@dataclass(frozen=True)
class Footprint:
    """This gives the bytes that a module's weights, buffers and activations take in training."""

    weights: int = 0  # trainable ones
    fixed: int = 0  # frozen weights and buffers
    activations: int = 0  # what its layers write for the inputs that it was measured on
    largest: int = 0  # the largest of those activations


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    """Return the total size of some tensors, in bytes."""
    return sum(each.numel() * each.element_size() for each in tensors)


def host_footprint(
    host: nn.Module, sites: Sites, inputs: Inputs
) -> tuple[Footprint, dict[str, torch.Size]]:
    """Return a model's training memory, and the output shapes of the layers named in `sites`."""
    written, shapes = [], {}

    def count(_module: nn.Module, given: tuple[Any, ...], output: Any) -> None:
        if not any(output is each for each in given):  # as it is, if the layer works in place
            written.append(size_of(tensors_in(output)))

    def note(slot: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        shapes[slot] = features_of(output).shape

    with ExitStack() as hooks, evaluating(host), torch.no_grad():
        for layer in (each for each in host.modules() if not any(True for _ in each.children())):
            if not isinstance(layer, torch.jit.ScriptModule):  # which takes no hooks
                hooks.enter_context(layer.register_forward_hook(count))
        for slot, site in sites.items():
            submodule = host.get_submodule(site.submodule)
            hooks.enter_context(submodule.register_forward_hook(partial(note, slot)))
        output = size_of(tensors_in(call(host, inputs)))
    weights = size_of(each for each in host.parameters() if each.requires_grad)
    fixed = size_of([*host.parameters(), *host.buffers()]) - weights
    return Footprint(weights, fixed, sum(written) + output, max([output, *written])), shapes


@lru_cache(maxsize=4096)
def seed_footprint(site: SlotSite, name: str, blueprint: Blueprint, shape: torch.Size) -> Footprint:
    """Measure the training memory of one kind of added module, on features of that shape."""
    device = "cpu" if max(32 * site.width**2, shape.numel()) < SMALL else "meta"
    # A faulty blueprint is reported when its cost is measured, and not here.
    with suppress(Exception), seeded(0), torch.device(device):
        seed = Seed.new(site, name, blueprint)
        seed.set(BlendStyle.SIGMOID_ADD, 1, SeedStage.HOLDING)
        return host_footprint(seed, {}, torch.zeros(shape))[0]
    return Footprint()
