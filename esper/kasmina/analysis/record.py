"""This module measures a user's model once: its FLOPs, and where modules can be added to it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import KeyPath

from esper.kasmina.analysis.costs import Costs, SlotProfile
from esper.kasmina.analysis.flops import (
    EXAMPLES,
    Count,
    Flops,
    count_batch,
    flops_in_batches,
    without_autocast_cache,
)
from esper.kasmina.analysis.paths import PathTracer
from esper.kasmina.analysis.sites import SlotNames, find_sites
from esper.kasmina.analysis.survey import initialise_lazy_layers, probe
from esper.kasmina.calls import (
    Inputs,
    batch_size_of,
    evaluating,
    features_of,
    lists_of_examples,
    map_with_paths,
    marked_batch_axis,
    tensors_in,
    with_batch_size,
    with_features,
)
from esper.kasmina.hosts.layers import Blueprint
from esper.leyline.layouts import LAYOUTS
from esper.leyline.reports import Surroundings
from esper.leyline.slots import Sites
from esper.seeding import seeded


@dataclass(frozen=True)
class ModelAnalysis:
    """This records the original model's FLOPs and the places where modules can be added to it.

    It holds no weights, so it serves every copy of that model.
    """

    sites: Sites
    profiles: Mapping[str, SlotProfile]  # by slot
    flops: Flops  # for one example of a batch of `batch_size`
    batch_size: int
    batch_axis: int  # of the inputs
    example: Inputs  # a copy of `EXAMPLES` examples

    def costs(self, blueprints: Mapping[str, Blueprint], sites: Sites | None = None) -> Costs:
        """Return a lookup of the FLOPs that each kind of new module would add to the model."""
        sites = self.sites if sites is None else sites
        profiles = {s: replace(p, site=sites[s]) for s, p in self.profiles.items() if s in sites}
        return Costs(self.flops, profiles, blueprints, self.batch_axis, self.batch_size)


@without_autocast_cache()
def analyse(
    model: nn.Module, example: Inputs, slots: SlotNames | None = None, batch_size: int | None = None
) -> ModelAnalysis:
    """Return a model's FLOPs, and the layers after which modules can be added to it."""
    with seeded(0):
        initialise_lazy_layers(model, example)
    return analyse_at(find_sites(model, example, slots), model, example, batch_size)


@torch.inference_mode(False)
@without_autocast_cache()
def analyse_at(
    sites: Sites, host: nn.Module, example: Inputs, batch_size: int | None
) -> ModelAnalysis:
    """Return a model's FLOPs, and the output shapes and depths of the layers named in `sites`."""
    profiles: dict[str, SlotProfile] = {}
    axis = batch_axis_of(host, sites, example)
    inputs = with_batch_size(example, EXAMPLES, axis)
    batch_size = batch_size or batch_size_of(example, axis) or EXAMPLES
    tracer, values = PathTracer(inputs), max(map(Tensor.numel, tensors_in(inputs)), default=1)

    def note(slot: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        h, site = features_of(output), sites[slot]
        tracer.mark(h, slot)
        around = Surroundings(
            site.topology,
            positions=max(h.numel() // (EXAMPLES * site.width), 1),
            compression=values / h.numel(),
            is_frozen=not h.requires_grad,
            before=tracer.up_to(h),
        )
        profiles[slot] = SlotProfile(
            site, tuple(h.shape), h.dim_order(), h.requires_grad, 0.0, around
        )

    def want_gradient(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        h = features_of(output).detach().requires_grad_()
        return with_features(output, h.clone())  # the host may change it in place

    def count(hooks: Mapping[str, Any], inputs: Inputs) -> Count:
        with ExitStack() as stack, evaluating(host), seeded(0):
            for slot, hook in hooks.items():
                submodule = host.get_submodule(sites[slot].submodule)
                stack.enter_context(submodule.register_forward_hook(hook))
            return count_batch(host, inputs)

    def count_at(size: int) -> Count:
        return count({}, _first_examples(example, size, axis))

    with tracer:
        pair = count({slot: partial(note, slot) for slot in sites}, inputs)
    flops = flops_in_batches(batch_size, pair, count_at)
    for slot, profile in profiles.items():
        after, is_passed = tracer.after(profile.surroundings.before), slot in tracer.unavoidable
        around = replace(profile.surroundings, after=after, is_bypassed=not is_passed)
        profiles[slot] = replace(profile, surroundings=around)
        if not profile.needs_gradient:
            dearer = count({slot: want_gradient}, _first_examples(example, EXAMPLES, axis))
            added = dearer.per_example(EXAMPLES).training - pair.per_example(EXAMPLES).training
            profiles[slot] = replace(profiles[slot], backprop_flops=added)
    example = with_batch_size(example, EXAMPLES, axis)  # the model may have changed `inputs`
    return ModelAnalysis(sites, profiles, flops, batch_size, axis, example)


def _first_examples(example: Inputs, size: int, axis: int) -> Inputs:
    """Build a batch of `size` examples by repeating the first `EXAMPLES` of the given batch."""
    if lists_of_examples(example):
        return with_batch_size(with_batch_size(example, EXAMPLES), size)
    larger: dict[KeyPath, Any] = {}  # the axis on which a tensor differs there is its batch's
    map_with_paths(larger.setdefault, with_batch_size(example, EXAMPLES + 1, axis))

    def repeated(path: KeyPath, part: Tensor | PackedSequence) -> Any:
        if isinstance(part, PackedSequence):
            return with_batch_size(part, size)
        rows = (torch.arange(size, device=part.device) % EXAMPLES).sort().values
        dims = [n for n, other in enumerate(larger[path].shape) if other != part.size(n)]
        return part.index_select(dims[0], rows) if dims else part

    return map_with_paths(repeated, with_batch_size(example, EXAMPLES, axis))


def batch_axis_of(host: nn.Module, sites: Sites, example: Inputs) -> int:
    """Return the batch axis of a model's inputs: 1 if they are sequence-first, and otherwise 0."""
    if (marked := marked_batch_axis(example)) is not None:
        return marked
    for site in (site for site in sites.values() if LAYOUTS[site.layout].axes[0] != "B"):
        sizes: list[int] = []
        if (size := batch_size_of(example)) and size == batch_size_of(example, 1):
            example = with_batch_size(example, size - 1 or 2)  # or either axis would fit
        with host.get_submodule(site.submodule).register_forward_hook(partial(_note_batch, sizes)):
            probe(host, example)
        return int(batch_size_of(example) != sizes[0])
    return 0


def _note_batch(sizes: list[int], _module: nn.Module, _inputs: Any, output: Any) -> None:
    sizes.append(features_of(output).size(1))
