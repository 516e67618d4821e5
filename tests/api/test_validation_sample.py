"""Where validation would outweigh training, each step scores one fixed sample of it."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import esper
from esper.seeding import seeded
from tests.support import same_state

SIZE, STEPS = 6000, 4
with seeded(0):
    POINTS = torch.randn(SIZE, 2)
POINTS = POINTS[POINTS[:, 0].argsort()]  # so that the classes come one after the other
LABELS = (POINTS[:, 0] > 0).long()
DATA = TensorDataset(POINTS, LABELS)


def grown(validation, **options):
    """Return the result, and the points of each full-sized batch that was scored."""
    scored = []

    def note(module, inputs):
        if not module.training and len(inputs[0]) >= 50:
            scored.append(inputs[0])

    with seeded(0):
        model = nn.Sequential(nn.Linear(2, 8), nn.Dropout(0.1), nn.Linear(8, 2))
    model.register_forward_pre_hook(note)
    settings = {
        "policy": "never",
        "optimizer": lambda parameters: torch.optim.SGD(parameters, 0.1),
        "episode_length": STEPS,
        "batches_per_step": 3,
    }
    return esper.grow(model, DataLoader(DATA, 16, True), validation, **settings | options), scored


def accuracy(model):
    return 100 * (model(POINTS).argmax(1) == LABELS).double().mean().item()


@pytest.mark.parametrize(
    "validation",
    [DataLoader(DATA, 500), DataLoader(DATA, 500, shuffle=True), list(DataLoader(DATA, 50))],
    ids=["sorted", "shuffled", "a list"],
)
def test_steps_score_one_sample_and_the_outcome_is_scored_on_everything(validation, capsys):
    result, scored = grown(validation, restore_best=False)
    _, times = torch.cat(scored).unique(dim=0, return_counts=True)
    sample = torch.cat(scored).unique(dim=0)[times >= STEPS + 3]
    assert len(times) == SIZE and 2048 <= len(sample) <= 2500 and times.min() == 2
    assert 0.35 < (sample[:, 0] > 0).float().mean() < 0.65
    assert f"After:  validation accuracy {accuracy(result.model):.1f}%" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [
        {"metric": lambda scores, _: len(scores), "higher_is_better": True},
        {"batches_per_step": 700, "episode_length": 1},
    ],
    ids=["a metric", "a long step"],
)
def test_some_runs_score_everything_at_each_step(options):
    result, _ = grown(DataLoader(DATA, 500), restore_best=False, **options)
    assert result.history[-1].val_quality == pytest.approx(accuracy(result.model))


@pytest.mark.parametrize("misleads", [False, True])
def test_the_samples_best_weights_must_beat_the_last_on_all_the_data(misleads):
    _, scored = grown(DataLoader(DATA, 500), restore_best=False)
    in_sample = torch.isin(POINTS[:, 0], torch.cat(scored[1:6])[:, 0])
    is_flipped = in_sample if misleads else torch.ones(SIZE, dtype=torch.bool)
    validation = DataLoader(TensorDataset(POINTS, LABELS ^ is_flipped), 500)
    result, _ = grown(validation)
    assert result.history[-1].val_quality < 20  # on the sample, training only does harm
    assert (result.best_step == STEPS - 1) == misleads == (accuracy(result.model) > 80)


def test_a_resumed_run_keeps_its_sample_and_its_first_score(tmp_path, capsys, monkeypatch):
    def kill(record):
        if record.step == 1:
            raise RuntimeError("killed")

    monkeypatch.setattr("esper.tolaria.checkpoints.MOST_TIME", float("inf"))  # save at every step
    validation = DataLoader(DATA, 500, shuffle=True)
    expected, _ = grown(validation)
    outcome = capsys.readouterr().out.partition("Before")[2]
    with pytest.raises(RuntimeError, match="killed"):
        grown(validation, checkpoint=tmp_path, callbacks=[kill])
    found, _ = grown(validation, checkpoint=tmp_path)
    assert found.history == expected.history
    assert same_state(found.model, expected.model) and capsys.readouterr().out.endswith(outcome)
