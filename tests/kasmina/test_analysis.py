"""A user's model is analysed once, however many runs and copies there are of it."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import esper
from tests.support import tiny_scenario

IMAGES, LABELS = torch.ones(16, 1, 4, 4), torch.arange(16) % 3
# Two find the slots, one for each slot shows that it is used, and two count the FLOPs.
ANALYSIS = [3, 2, 3, 3, 3, 2, 4]


@pytest.fixture
def model_and_passes():
    passes = []

    class Recorded(nn.Sequential):
        def forward(self, x):
            passes.append(len(x))
            return super().forward(x)

    convs = [nn.Sequential(nn.Conv2d(width, 4, 1), nn.ReLU()) for width in (1, 4, 4)]
    return Recorded(*convs, nn.Flatten(), nn.Linear(64, 3)), passes


def test_attach_runs_the_model_only_to_analyse_it(model_and_passes):
    model, passes = model_and_passes
    esper.attach(model, IMAGES, policy="never", quiet=True).detach()
    assert passes == ANALYSIS


def test_grow_analyses_the_model_once(model_and_passes):
    (model, passes), batches = model_and_passes, [(IMAGES, LABELS)]
    esper.grow(model, batches, batches, policy="never", epochs=2, quiet=True)
    assert [size for size in passes if size < len(IMAGES)] == ANALYSIS


def test_another_budget_keeps_a_tasks_analysis_and_another_batch_size_does_not():
    task = tiny_scenario().task
    assert task.analysis is task.with_steps_of(7).analysis
    assert replace(task, config=replace(task.config, batch_size=5)).analysis.batch_size == 5
