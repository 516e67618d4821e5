"""A user's model is analysed once, however many runs and copies there are of it."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import esper
from esper.kasmina.analysis import survey
from esper.kasmina.analysis.record import analyse
from esper.kasmina.analysis.sites import find_sites
from esper.kasmina.seeds.registry import blueprints_for
from esper.kasmina.seeds.seed import Seed
from tests.subnetwork.models import language_model
from tests.support import tiny_scenario

IMAGES, LABELS = torch.ones(16, 1, 4, 4), torch.arange(16) % 3
# Two find the slots, one shows that they are used, and two count the FLOPs.
ANALYSIS = [3, 2, 3, 2, 4]
KERNEL_CHECK = [12, 12]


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
    assert [size for size in passes if size < len(IMAGES)] == [*ANALYSIS, *KERNEL_CHECK]


def test_more_slots_take_no_more_passes_and_no_more_trial_seeds(monkeypatch):
    def work(blocks, length):
        layers = (nn.TransformerEncoderLayer(8, 2, 8, batch_first=True) for _ in range(blocks))
        model, calls = nn.Sequential(*layers), []
        model.register_forward_pre_hook(lambda *_: calls.append("pass"))
        monkeypatch.setattr(Seed, "new", lambda *given: calls.append("seed") or new(*given))
        analysis = analyse(model, torch.randn(2, length, 8), "*")
        assert len(analysis.costs(blueprints_for(analysis.sites)).prices) == blocks
        return calls

    new = Seed.new
    assert {"pass", "seed"} <= set(few := work(2, length=17)) and work(8, length=19) == few


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_a_large_language_model_shows_the_same_slots_on_a_short_example(family, monkeypatch):
    model, lengths = language_model(family), []
    mask = (torch.arange(16) < torch.tensor([[16], [9], [3]])).long()
    example = {"input_ids": torch.randint(1, 50, (3, 16)) * mask, "attention_mask": mask}
    expected = find_sites(model, example)
    monkeypatch.setattr(survey, "SLOW_PASS", 0)
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, x: lengths.append(x[0].size(1))
    )
    assert find_sites(model, example) == expected and set(lengths) == {survey.SHORT_LENGTH}


def test_a_large_model_that_takes_one_length_is_analysed_at_it(monkeypatch):
    monkeypatch.setattr(survey, "SLOW_PASS", 0)
    model = nn.Sequential(nn.Embedding(5, 2), nn.Flatten(), nn.Linear(40, 3))
    assert find_sites(model, torch.ones(2, 20).long(), "1")["late"].width == 40


def test_another_budget_keeps_a_tasks_analysis_and_another_batch_size_does_not():
    task = tiny_scenario().task
    assert task.analysis is task.with_steps_of(7).analysis
    assert replace(task, config=replace(task.config, batch_size=5)).analysis.batch_size == 5
