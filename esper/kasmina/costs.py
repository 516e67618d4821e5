"""What a host costs for one example, and what each seed would add to that."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from esper.kasmina.calls import (
    Inputs,
    batch_size_of,
    evaluating,
    features_of,
    tensors_in,
    with_batch_size,
    with_features,
)
from esper.kasmina.flops import Flops, count_flops
from esper.kasmina.layers import Blueprint
from esper.kasmina.seed import Seed
from esper.kasmina.stretches import Stretches
from esper.kasmina.survey import probe
from esper.leyline.actions import BlendStyle
from esper.leyline.layouts import LAYOUTS
from esper.leyline.reports import Reports, SeedStateReport
from esper.leyline.slots import Sites, SlotSite
from esper.leyline.stages import SeedStage
from esper.leyline.structure import Candidate, Surroundings
from esper.seeding import seeded

EXAMPLES = 2  # in the batch that is measured


@dataclass(frozen=True)
class Place:
    site: SlotSite
    shape: tuple[int, ...]
    in_memory: tuple[int, ...]  # the order of its axes, on which a user's blueprint may rely
    needs_gradient: bool  # something before it learns
    way_back: float = 0.0  # otherwise, what it takes to bring a gradient this far
    # Seeds are measured once for all the places that are alike in the rest.
    surroundings: Surroundings = field(default=Surroundings(), compare=False)


@dataclass(frozen=True)
class Costs:
    host: Flops
    places: Mapping[str, Place]  # by slot
    blueprints: Mapping[str, Blueprint]
    batch_axis: int  # of the host's inputs

    def training(self, reports: Reports) -> float:
        """For the host and every seed that runs, whether it is unseen, blended in or fading."""
        running = [report for report in reports.values() if _runs(report)]
        way_back = max((self.places[report.slot].way_back for report in running), default=0)
        return self.host.training + way_back + sum(self.of(each).training for each in running)

    def inference(self, reports: Reports) -> float:
        seen = (report for report in reports.values() if report.alpha > 0)
        return self.host.inference + sum(self.of(report).inference for report in seen)

    def of(self, report: SeedStateReport) -> Flops:
        if not (_runs(report) and report.blueprint and report.style):
            return Flops()
        alpha = report.alpha if report.alpha in (0, 1) else 0.5
        return self._seed(report.slot, report.blueprint, report.style, alpha)

    def most_at_inference(self, slot: str, blueprint: str) -> float:
        """A seed's style may change, so this is for the dearest."""
        return max(self._seed(slot, blueprint, style, 0.5).inference for style in BlendStyle)

    @cached_property
    def prices(self) -> dict[str, dict[str, float]]:
        """By slot and blueprint, what a new seed would add to training, as a share of the host."""

        def price(slot: str, name: str) -> float:
            added = self._seed(slot, name, BlendStyle.SIGMOID_ADD, 1).training
            return (added + self.places[slot].way_back) / self.host.training

        return {s: {name: price(s, name) for name in own} for s, own in self.candidates.items()}

    @cached_property
    def candidates(self) -> dict[str, dict[str, Candidate]]:
        """By slot and blueprint."""
        candidates: dict[str, dict[str, Candidate]] = {slot: {} for slot in self.places}
        for slot, place in self.places.items():
            for name in (name for name in self.blueprints if name not in place.site.barred):
                with suppress(Exception):  # a user's blueprint fails when it is grown, not before
                    seed = _measure_seed(
                        place, name, self.blueprints[name], BlendStyle.SIGMOID_ADD, 1
                    )
                    candidates[slot][name] = seed.candidate
        return candidates

    def examples_in(self, inputs: Inputs, targets: Tensor) -> int:
        return next(tensors_in(inputs)).size(1) if self.batch_axis else len(targets)

    def examples_at(self, slot: str, values: int) -> float:
        """How many examples like the measured ones it takes to pass that many values there."""
        return EXAMPLES * values / math.prod(self.places[slot].shape)

    def _seed(self, slot: str, name: str, style: BlendStyle, alpha: float) -> Flops:
        return _measure_seed(self.places[slot], name, self.blueprints[name], style, alpha).flops


@torch.inference_mode(False)
def measure_costs(
    host: nn.Module, sites: Sites, blueprints: Mapping[str, Blueprint], example: Inputs
) -> Costs:
    places: dict[str, Place] = {}
    axis = batch_axis_of(host, sites, example)
    inputs = with_batch_size(example, EXAMPLES, axis)
    stretches, values = Stretches(inputs), max(map(Tensor.numel, tensors_in(inputs)), default=1)

    def note(slot: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        h, site = features_of(output), sites[slot]
        stretches.mark(h, slot)
        around = Surroundings(
            site.topology,
            positions=max(h.numel() // (EXAMPLES * site.width), 1),
            compression=values / h.numel(),
            is_frozen=not h.requires_grad,
            before=stretches.up_to(h),
        )
        places[slot] = Place(site, tuple(h.shape), h.dim_order(), h.requires_grad, 0.0, around)

    def want_gradient(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        h = features_of(output).detach().requires_grad_()
        return with_features(output, h.clone())  # the host may change it in place

    def count(hooks: Mapping[str, Any], inputs: Inputs) -> Flops:
        with ExitStack() as stack, evaluating(host), seeded(0):
            for slot, hook in hooks.items():
                submodule = host.get_submodule(sites[slot].submodule)
                stack.enter_context(submodule.register_forward_hook(hook))
            return count_flops(host, inputs, EXAMPLES)

    with stretches:
        flops = count({slot: partial(note, slot) for slot in sites}, inputs)
    for slot, place in places.items():
        after, is_passed = stretches.after(place.surroundings.before), slot in stretches.unavoidable
        around = replace(place.surroundings, after=after, is_bypassed=not is_passed)
        places[slot] = replace(place, surroundings=around)
        if not place.needs_gradient:
            dearer = count({slot: want_gradient}, with_batch_size(example, EXAMPLES, axis))
            places[slot] = replace(places[slot], way_back=dearer.training - flops.training)
    return Costs(flops, places, blueprints, axis)


def batch_axis_of(host: nn.Module, sites: Sites, example: Inputs) -> int:
    """The first, unless a slot that has its sequence first shows that the inputs do too."""
    for site in (site for site in sites.values() if LAYOUTS[site.layout].axes[0] != "B"):
        sizes: list[int] = []
        with host.get_submodule(site.submodule).register_forward_hook(partial(_note_batch, sizes)):
            probe(host, example)
        return int(batch_size_of(example) != sizes[0])
    return 0


def _note_batch(sizes: list[int], _module: nn.Module, _inputs: Any, output: Any) -> None:
    sizes.append(features_of(output).size(1))


def _runs(report: SeedStateReport) -> bool:
    return report.alpha > 0 or report.stage is SeedStage.TRAINING


class _Measured(NamedTuple):
    flops: Flops
    candidate: Candidate


@lru_cache(maxsize=4096)
@torch.inference_mode(False)
def _measure_seed(
    place: Place, name: str, blueprint: Blueprint, style: BlendStyle, alpha: float
) -> _Measured:
    outputs: list[Tensor] = []
    with seeded(0):
        seed = Seed.new(place.site, name, blueprint)
        seed.set(style, alpha, SeedStage.BLENDING if alpha else SeedStage.TRAINING)
        seed.eval().training = True  # so that an unseen one runs
        seed.register_forward_hook(lambda _seed, _inputs, output: outputs.append(output))
        features = torch.empty_permuted(place.shape, place.in_memory).uniform_()
        h = features.requires_grad_(place.needs_gradient).clone()
        with Stretches(h) as stretches:
            flops = count_flops(seed, h, EXAMPLES)
    jolt = 0.0 if h.is_meta else ((outputs[0] - features).norm() / features.norm()).item()
    params = sum(each.numel() for each in seed.parameters())
    return _Measured(flops, Candidate(params, stretches.up_to(outputs[0]), jolt))
