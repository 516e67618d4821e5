"""Measurements of the activations and the gradients at each slot. None has a unit."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from esper.kasmina.calls import call, features_of, with_features
from esper.leyline.layouts import LAYOUTS
from esper.leyline.slots import SlotSite
from esper.seeding import seeded
from esper.simic.forks import forking_policies
from esper.tolaria.episode import Episode
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec

PROBES = ("dead", "rank", "push", "linear", "nonlinear", "pooled", "placed")
BATCHES, ROWS = 8, 1024


def probes_at(setup: EpisodeSetup, host: EpisodeSpec, steps: Sequence[int]) -> Iterator[dict]:
    """By slot, before each of those steps of the episode that all of a host's forks branch from."""
    trunk = forking_policies(host.rng_seeds.policy)[1]
    episode = Episode(setup.for_group(host), replace(host, policy=trunk))
    for step in steps:
        while episode.state.signals.metrics.step < step:
            episode.step()
        with seeded(0):
            yield {slot: measure(*own) for slot, own in _tapped(episode.fork()).items()}


def measure(features: Tensor, gradients: Tensor) -> list[float]:
    """Both are (examples, positions, channels). In the order of `PROBES`."""
    rows = torch.randperm(features.shape[0] * features.shape[1])[:ROWS]
    h, g = features.flatten(0, 1)[rows], gradients.flatten(0, 1)[rows]
    spread, channels = h.std(0), h.size(1)
    standard = (h - h.mean(0)) / spread.mean().clamp(1e-12)
    covariance = standard.T @ standard
    push = gradients.norm() * features.norm() / len(features)
    found = (
        (spread <= 0.01 * spread.mean()).float().mean(),
        covariance.trace() ** 2 / covariance.square().sum() / channels,
        torch.tanh(push.log() / 4),
        alignment(h, g),
        alignment(torch.relu(standard @ torch.randn(channels, 256)), g),
        alignment(features.mean(1), gradients.mean(1)),
        alignment(features.flatten(1), gradients.mean(1)),
    )
    return torch.stack(found).nan_to_num().tolist()


def alignment(first: Tensor, second: Tensor) -> Tensor:
    """Whether rows that are alike in one are alike in the other.

    No row is compared with itself, so this is near 0 unless something carries over to new rows.
    """
    centred = (each - each.mean(0) for each in (first.double(), second.double()))
    a, b = ((each @ each.T).fill_diagonal_(0) for each in centred)
    return ((a * b).sum() / (a.norm() * b.norm())).float()


def _tapped(episode: Episode) -> dict[str, tuple[Tensor, Tensor]]:
    """Each slot's features on the coming batches, and each example's gradient there."""
    host, task, sites = episode.model.host, episode.setup.task, episode.setup.sites
    taps: dict[str, list[tuple[Tensor, Tensor]]] = {slot: [] for slot in sites}

    def tap(slot: str, output: Any) -> Any:
        h = features_of(output)
        nudge = torch.zeros_like(h, requires_grad=True)  # it has a gradient even if frozen
        taps[slot].append((h.detach().clone(), nudge))
        return with_features(output, h + nudge)

    for slot, site in sites.items():
        module = host.get_submodule(site.submodule)
        module.register_forward_hook(lambda _, __, output, slot=slot: tap(slot, output))
    episode.trainer.begin_step(1.0)
    for inputs, targets in islice(chain.from_iterable(episode.batches), BATCHES):
        (len(targets) * task.objective.loss(call(host, inputs), targets)).backward()
    return {
        slot: (
            _rows([h for h, _ in own], sites[slot]),
            _rows([n.grad for _, n in own], sites[slot]),
        )
        for slot, own in taps.items()
    }


def _rows(batches: Sequence[Tensor], site: SlotSite) -> Tensor:
    axes = LAYOUTS[site.layout].axes
    every = torch.cat(
        [each.movedim((axes.index("B"), axes.index("C")), (0, -1)) for each in batches]
    )
    return every.reshape(len(every), math.prod(every.shape[1:-1]), site.width)
