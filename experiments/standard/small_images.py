"""Tries smaller images early in training, on models for choices that already have the right size.

Each figure is accuracy on the data for choices, at equal training FLOPs.
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import timm
import torch.nn.functional as F
from torch import Tensor

from esper.kasmina.analysis.flops import count_flops
from esper.kasmina.calls import evaluating
from esper.kasmina.subnetwork.resizing import ResizableModel
from esper.seeding import seeded
from esper.tasks.default_optimizer import head_of, starting_optimizer
from esper.tasks.optimizers import Parameters
from esper.tolaria.optimizers import scale_rate
from esper.tolaria.rate_trial import HEAD_RATE, default_schedule
from experiments.defaults.plain_loop import cross_entropy_of, endless
from experiments.kept import kept
from experiments.standard.choosing import ladder_of
from experiments.standard.entries import CHOOSING, Entry
from experiments.standard.runs import built
from experiments.tables import print_table
from experiments.zoo.data import load
from experiments.zoo.growing import accuracy

TRAINED = Entry("cifar10", partial(timm.create_model, "resnet18.a1_in1k", True, num_classes=10), 50)
# Each model, and the rung at which it trains.
MODELS = {
    "resnet20/cifar10": (CHOOSING["resnet20/cifar10"], 3),
    "regnet/cifar10": (CHOOSING["regnet/cifar10"], 3),
    "pretrained resnet18/cifar10": (TRAINED, 0),
}
PLANS = (32, 32, 32), (16, 24, 32)  # the images' side in each third of the budget


def scored(entry: Entry, rung: int, sides: tuple[int, ...], rng_seed: int) -> list[float]:
    """Return the accuracy and the processor seconds of one run."""
    data, model = load(entry.data), built(entry, rng_seed)

    def shrunk(images: Tensor, side: int) -> Tensor:
        return F.interpolate(images, side, mode="bilinear", antialias=True) if side < 32 else images

    def cost(side: int) -> float:
        with evaluating(model):
            pair = shrunk(data.train.inputs[:2], side)
            return count_flops(model, pair, 2).training * entry.batch_size

    def schedule(budget: float, costs: list[float]) -> Iterator[tuple[int, float]]:
        spent = 0.0
        while spent < budget:
            stage = int(len(sides) * spent / budget)
            yield sides[stage], default_schedule((spent + costs[stage] / 2) / budget)
            spent += costs[stage]

    budget = cost(32) * entry.batches
    if rung:
        ResizableModel(model).start_at(ladder_of(entry)[rung].size)
    choice = starting_optimizer(model, cost(32))
    if entry is TRAINED:  # its new head needs a higher learning rate
        choice = replace(choice, head=head_of(model), new_lr=10 * HEAD_RATE)
    optimizer = choice(Parameters(dict(model.named_parameters())))
    steps, started = schedule(budget, list(map(cost, sides))), time.process_time()
    batches = endless(data.train, entry.batch_size, rng_seed)
    with seeded(rng_seed):
        for (side, factor), (images, labels) in zip(steps, batches, strict=False):
            scale_rate(optimizer, factor)
            cross_entropy_of(model.train(), (shrunk(images, side), labels)).backward()
            optimizer.step()
            optimizer.zero_grad()
    seconds = time.process_time() - started
    return [accuracy(model, data.choosing), seconds]


def main(out: Path, seeds: int = 2) -> None:
    rows = []
    for name, (entry, rung) in MODELS.items():
        jobs = {
            f"{name}, {sides}, seed {n}": partial(scored, entry, rung, sides, n)
            for sides in PLANS
            for n in range(seeds)
        }
        runs = list(kept(out / "small_images.json", jobs).values())
        means = [list(map(fmean, zip(*own, strict=True))) for own in (runs[:seeds], runs[seeds:])]
        (full, full_seconds), (small, seconds) = means
        rows.append([name, f"{full:.1f}", f"{small - full:+.1f}", f"{seconds / full_seconds:.2f}"])
    print_table(["model", "full images", "16, 24, then 32 pixels", "its time"], rows)
