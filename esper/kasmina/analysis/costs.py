"""This module measures the FLOPs that each kind of new module would add after a model's layers."""

import inspect
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from esper.errors import ConfigError
from esper.kasmina.analysis.flops import (
    EXAMPLES,
    Count,
    Flops,
    count_batch,
    flops_in_batches,
)
from esper.kasmina.analysis.paths import PathTracer
from esper.kasmina.calls import (
    Inputs,
    tensors_in,
)
from esper.kasmina.hosts.layers import Blueprint
from esper.kasmina.seeds.registry import BlueprintsByTopology
from esper.kasmina.seeds.seed import Seed
from esper.leyline.actions import BlendStyle
from esper.leyline.layouts import LAYOUTS
from esper.leyline.reports import Candidate, Surroundings
from esper.leyline.slots import SlotSite
from esper.leyline.stages import SeedStage
from esper.seeding import seeded

ROUND_WIDTH = 192  # any usual number of heads or groups divides it


@dataclass(frozen=True)
class SlotProfile:
    """This records a layer's output shape, so that modules to add after it can be costed alone."""

    site: SlotSite
    shape: tuple[int, ...]
    in_memory: tuple[int, ...]  # the order of its axes, on which a user's blueprint may rely
    needs_gradient: bool  # some layer before the slot is trained
    backprop_flops: float = 0.0  # if not, the cost of backpropagating as far as the slot
    surroundings: Surroundings = field(default_factory=Surroundings)

    @cached_property
    def anywhere(self) -> "SlotProfile":
        """This leaves out the layer's place, so alike slots share their seeds' measurements."""
        site = SlotSite("", self.site.width, self.site.layout)
        return SlotProfile(site, self.shape, self.in_memory, self.needs_gradient)

    def resized(self, axis: str, size: int) -> "SlotProfile":
        """Return a copy of this record of a layer's output, with a new batch or channel size."""
        shape = list(self.shape)
        shape[LAYOUTS[self.site.layout].axes.index(axis)] = size
        site = replace(self.site, width=size) if axis == "C" else self.site
        return replace(self, site=site, shape=tuple(shape))

    def for_batch(self, examples: int) -> "SlotProfile":
        """Return a copy of this record of a layer's output shape, for another batch size."""
        rows = self.shape[LAYOUTS[self.site.layout].axes.index("B")]
        return self.resized("B", math.ceil(rows * examples / EXAMPLES))


@dataclass(frozen=True)
class Costs:
    """This looks up the FLOPs per example of the original model and of any module added to it."""

    reference: Flops  # of the user's model, before anything grows
    profiles: Mapping[str, SlotProfile]  # by slot
    blueprints: Mapping[str, Blueprint]
    batch_axis: int  # of the host's inputs
    batch_size: int

    @cached_property
    def prices(self) -> dict[str, dict[str, float]]:
        """This gives the training FLOPs of each module that could be added, over the model's."""

        def price(slot: str, name: str) -> float:
            added = self.seed(slot, name, BlendStyle.SIGMOID_ADD, 1).training
            return (added + self.profiles[slot].backprop_flops) / self.reference.training

        return {s: {name: price(s, name) for name in own} for s, own in self.candidates.items()}

    @cached_property
    def candidates(self) -> dict[str, dict[str, Candidate]]:
        """This gives the parameter and layer counts of each module that could be added."""
        candidates: dict[str, dict[str, Candidate]] = {slot: {} for slot in self.profiles}
        for name, blueprint in self.blueprints.items():
            profiles = {
                s: profile
                for s, profile in self.profiles.items()
                if name not in profile.site.barred
            }
            for slot, candidate in _candidates(name, blueprint, profiles).items():
                candidates[slot][name] = candidate
        return candidates

    def barred(self, slot: str) -> tuple[str, ...]:
        """Return the names of the kinds of module that cannot be added after the given layer.

        One that lacks a setting is not among them, so that growing it by name says which.
        """
        site = self.profiles[slot].site
        return site.barred + tuple(
            name
            for name, blueprint in self.blueprints.items()
            if name not in (*site.barred, *self.candidates[slot])
            and not _lacks_settings(blueprint, site)
        )

    def examples_in(self, inputs: Inputs, targets: Tensor) -> int:
        """Return the number of examples in a batch."""
        return next(tensors_in(inputs)).size(1) if self.batch_axis else len(targets)

    def examples_at(self, slot: str, values: int) -> float:
        """Estimate the number of examples in a batch from the size of one layer's output."""
        return EXAMPLES * values / math.prod(self.profiles[slot].shape)

    def seed(self, slot: str, name: str, style: BlendStyle, alpha: float) -> Flops:
        """Return the FLOPs per example of one kind of module, if added after a given layer."""
        profile, blueprint = self.profiles[slot].anywhere, self.blueprints[name]
        return _seed_flops(profile, name, blueprint, style, alpha, self.batch_size)


def _candidates(
    name: str, blueprint: Blueprint, profiles: Mapping[str, SlotProfile]
) -> dict[str, Candidate]:
    """Return a new module's size and depth for each layer after which a trial run of it works.

    A failure gives a warning if the blueprint works in another slot or at a round width. Otherwise
    the blueprint has a bug, and that is an error.
    """

    def tried(profile: SlotProfile) -> Candidate | Exception:
        try:
            measured = _measure_seed(profile.anywhere, name, blueprint, BlendStyle.SIGMOID_ADD, 1)
            return measured.candidate
        except Exception as error:  # a user's code may fail in any way
            return error

    outcomes = {slot: tried(profile) for slot, profile in profiles.items()}
    fitting = {slot: each for slot, each in outcomes.items() if isinstance(each, Candidate)}
    for slot, error in outcomes.items():
        if isinstance(error, Candidate):
            continue
        profile = profiles[slot]
        problem = (
            f"The blueprint {name} fails in slot {slot}, on features of shape {profile.shape} from "
            f"{profile.site.submodule!r} ({type(error).__name__}: {error})."
        )
        if not (
            any(profiles[other].site.topology == profile.site.topology for other in fitting)
            or _lacks_settings(blueprint, profile.site)
            or isinstance(tried(profile.resized("C", ROUND_WIDTH)), Candidate)
        ):
            raise ConfigError(f"{problem} Fix it, or unregister it.") from error
        warnings.warn(f"{problem} It is not offered there.", stacklevel=1)
    return fitting


def _lacks_settings(blueprint: Blueprint, site: SlotSite) -> bool:
    """Tell whether the constructor of a module to add has required arguments that were not set."""
    own = (
        blueprint.by_topology[site.topology]
        if isinstance(blueprint, BlueprintsByTopology)
        else blueprint
    )
    parameters = list(inspect.signature(own).parameters.values())[1:]
    named = (
        each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    )
    return any(each.default is each.empty for each in named)


@lru_cache(maxsize=4096)
def _seed_flops(
    profile: SlotProfile,
    name: str,
    blueprint: Blueprint,
    style: BlendStyle,
    alpha: float,
    batch_size: int,
) -> Flops:
    def count(examples: int) -> Count:
        return _measure_seed(profile.for_batch(examples), name, blueprint, style, alpha).batch

    return flops_in_batches(batch_size, count(EXAMPLES), count)


class _Measured(NamedTuple):
    """This records a new module's FLOPs, parameter count and depth, as measured in a trial run."""

    batch: Count
    candidate: Candidate


@lru_cache(maxsize=4096)
@torch.inference_mode(False)
def _measure_seed(
    profile: SlotProfile, name: str, blueprint: Blueprint, style: BlendStyle, alpha: float
) -> _Measured:
    outputs: list[Tensor] = []
    with seeded(0):
        seed = Seed.new(profile.site, name, blueprint)
        seed.set(style, alpha, SeedStage.BLENDING if alpha else SeedStage.TRAINING)
        seed.eval().training = True  # so that it runs at alpha 0 too
        seed.register_forward_hook(lambda _seed, _inputs, output: outputs.append(output))
        features = torch.empty_permuted(profile.shape, profile.in_memory).uniform_()
        h = features.requires_grad_(profile.needs_gradient).clone()
        with PathTracer(h) as tracer:
            count = count_batch(seed, h)
    initial_change = 0.0 if h.is_meta else ((outputs[0] - features).norm() / features.norm()).item()
    params = sum(each.numel() for each in seed.parameters())
    return _Measured(count, Candidate(params, tracer.up_to(outputs[0]), initial_change))
