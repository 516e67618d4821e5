"""Grows one model of the zoo through `esper.grow`, for its ungrown twin's compute."""

import math
from functools import cache

import torch
from torch import nn

import esper
from esper.kasmina.analysis.flops import count_flops
from esper.kasmina.analysis.sites import find_sites
from esper.kasmina.calls import evaluating, prediction_of
from esper.leyline.slots import Sites
from esper.seeding import seeded
from esper.tamiyo.resolver import PolicyChoice
from esper.tasks.custom import Pairs
from experiments.zoo.data import Data, load
from experiments.zoo.entries import Entry
from experiments.zoo.models import Size

STEPS = 20


def built(entry: Entry, rng_seed: int = 0, **resized: float) -> nn.Module:
    data = load(entry.data)
    with seeded(rng_seed):
        return entry.build(Size(tuple(data.train.inputs.shape[1:]), data.classes, **resized))


@cache
def sites_of(entry: Entry) -> Sites:
    return find_sites(built(entry), load(entry.data).train.inputs[:4])


def topology_of(entry: Entry) -> str:
    """Of its first slot."""
    return next(iter(sites_of(entry).values())).topology


def trained(
    entry: Entry, policy: PolicyChoice, rng_seed: int, **resized: float
) -> esper.GrowthResult:
    data, model = load(entry.data), built(entry, rng_seed, **resized)
    batches = entry.batches_per_step * _cost(built(entry), data) / _cost(model, data)
    loader = data.train_loader(data.batch_size)
    return esper.grow(
        model,
        loader,
        [(data.validation.inputs, data.validation.targets)],
        policy=policy,
        episode_length=STEPS,
        batches_per_step=math.ceil(batches),  # a rival gets the odd batch
        budget="compute",
        seed=rng_seed,
        quiet=True,
    )


@torch.no_grad()
def accuracy(model: nn.Module, split: Pairs) -> float:
    with evaluating(model):
        guesses = [prediction_of(model(each)).argmax(-1) for each in split.inputs.split(250)]
    return 100 * (torch.cat(guesses) == split.targets).float().mean().item()


def _cost(model: nn.Module, data: Data) -> float:
    with evaluating(model):
        return count_flops(model, data.train.inputs[:2], 2).training
