"""This module trains a workload in each of the ways that are compared, and returns the seconds."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch import nn

import esper
from esper.seeding import seeded
from experiments.benchmarks import careful_loop
from experiments.benchmarks.careful_loop import Workload
from experiments.benchmarks.timing import seconds_of


def careful(work: Workload, compiled: bool = False) -> float:
    """Time the careful loop, after a step that warms its kernels up, or compiles them."""
    model, work = work.new_model(), work.with_channels_last()
    called = model
    if compiled:
        torch.compiler.reset()
        called = torch.compile(model, fullgraph=True, dynamic=False)
    careful_loop.train(called, work.with_steps(1, 1))
    model.load_state_dict(work.model.state_dict())
    return seconds_of(careful_loop.train, called, work)


def grown(work: Workload, **options: object) -> float:
    """Time a whole call of `grow`, with its set-up."""
    warm_up()
    return seconds_of(work.grow, **options)


def beyond_seeds(seconds: float, result: esper.GrowthResult) -> float:
    """Return a run's seconds, less the share of its FLOPs that its seeds account for."""
    last = result.history[-1]
    return seconds * last.twin_flops / last.train_flops


@cache
def warm_up() -> None:
    """Grow a tiny CNN, so that Esper is imported and its kernels are built off the clock."""
    with seeded(0):
        blocks = (
            nn.Sequential(nn.Conv2d(n, 32, 3), nn.BatchNorm2d(32), nn.ReLU()) for n in (3, 32)
        )
        model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 2))
        batches = [(torch.randn(32, 3, 8, 8), torch.randint(2, (32,))) for _ in range(10)]
    Workload(model, batches, batches[:1], steps=5).grow()


@contextmanager
def saved(work: Workload) -> Iterator[str]:
    """Keep a workload in a file during a block, for the functions of `fresh` to load."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(work, path := Path(folder, "workload.pt"))
        yield str(path)
