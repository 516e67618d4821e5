"""What a host costs for one example, and what each seed would add to that."""

import math
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from esper.kasmina.calls import (
    Inputs,
    evaluating,
    features_of,
    tensors_in,
    with_batch_size,
    with_features,
)
from esper.kasmina.flops import Flops, count_flops
from esper.kasmina.layers import Blueprint
from esper.kasmina.seed import Seed
from esper.kasmina.survey import probe
from esper.leyline.actions import BlendStyle
from esper.leyline.layouts import LAYOUTS
from esper.leyline.reports import Reports, SeedStateReport
from esper.leyline.slots import Sites, SlotSite
from esper.leyline.stages import SeedStage
from esper.seeding import seeded

EXAMPLES = 2  # in the batch that is measured


@dataclass(frozen=True)
class Place:
    site: SlotSite
    shape: tuple[int, ...]
    in_memory: tuple[int, ...]  # the order of its axes, on which a user's blueprint may rely
    needs_gradient: bool  # something before it learns
    way_back: float = 0.0  # otherwise, what it takes to bring a gradient this far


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
        prices: dict[str, dict[str, float]] = {slot: {} for slot in self.places}
        for slot, place in self.places.items():
            for name in (name for name in self.blueprints if name not in place.site.barred):
                with suppress(Exception):  # a user's blueprint fails when it is grown, not before
                    added = self._seed(slot, name, BlendStyle.SIGMOID_ADD, 1).training
                    prices[slot][name] = (added + place.way_back) / self.host.training
        return prices

    def examples_in(self, inputs: Inputs, targets: Tensor) -> int:
        return next(tensors_in(inputs)).size(1) if self.batch_axis else len(targets)

    def examples_at(self, slot: str, values: int) -> float:
        """How many examples like the measured ones it takes to pass that many values there."""
        return EXAMPLES * values / math.prod(self.places[slot].shape)

    def _seed(self, slot: str, name: str, style: BlendStyle, alpha: float) -> Flops:
        return _seed_flops(self.places[slot], name, self.blueprints[name], style, alpha)


@torch.inference_mode(False)
def measure_costs(
    host: nn.Module, sites: Sites, blueprints: Mapping[str, Blueprint], example: Inputs
) -> Costs:
    places: dict[str, Place] = {}
    axis = batch_axis_of(host, sites, example)

    def note(slot: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
        h = features_of(output)
        places[slot] = Place(sites[slot], tuple(h.shape), h.dim_order(), h.requires_grad)

    def want_gradient(_module: nn.Module, _inputs: Any, output: Any) -> Any:
        h = features_of(output).detach().requires_grad_()
        return with_features(output, h.clone())  # the host may change it in place

    def count(hooks: Mapping[str, Any]) -> Flops:
        with ExitStack() as stack, evaluating(host), seeded(0):
            for slot, hook in hooks.items():
                submodule = host.get_submodule(sites[slot].submodule)
                stack.enter_context(submodule.register_forward_hook(hook))
            return count_flops(host, with_batch_size(example, EXAMPLES, axis), EXAMPLES)

    flops = count({slot: partial(note, slot) for slot in sites})
    for slot, place in places.items():
        if not place.needs_gradient:
            way_back = count({slot: want_gradient}).training - flops.training
            places[slot] = replace(place, way_back=way_back)
    return Costs(flops, places, blueprints, axis)


def batch_axis_of(host: nn.Module, sites: Sites, example: Inputs) -> int:
    """The first, unless a slot that has its sequence first shows that the inputs do too."""
    for site in (site for site in sites.values() if LAYOUTS[site.layout].axes[0] != "B"):
        sizes: list[int] = []
        with host.get_submodule(site.submodule).register_forward_hook(partial(_note_batch, sizes)):
            probe(host, example)
        return int(len(next(tensors_in(example))) != sizes[0])
    return 0


def _note_batch(sizes: list[int], _module: nn.Module, _inputs: Any, output: Any) -> None:
    sizes.append(features_of(output).size(1))


def _runs(report: SeedStateReport) -> bool:
    return report.alpha > 0 or report.stage is SeedStage.TRAINING


@lru_cache(maxsize=4096)
@torch.inference_mode(False)
def _seed_flops(
    place: Place, name: str, blueprint: Blueprint, style: BlendStyle, alpha: float
) -> Flops:
    with seeded(0):
        seed = Seed.new(place.site, name, blueprint)
        seed.set(style, alpha, SeedStage.BLENDING if alpha else SeedStage.TRAINING)
        seed.eval().training = True  # so that an unseen one runs
        h = torch.empty_permuted(place.shape, place.in_memory).zero_()
        return count_flops(seed, h.requires_grad_(place.needs_gradient).clone(), EXAMPLES)
