"""A large snapshot is kept in a file, and serves as one in memory does."""

import pytest
import torch
from torch import nn

import esper
from esper.kasmina import snapshots
from esper.seeding import seeded
from tests.support import digit_loaders, same_state


def always_to_a_file(monkeypatch):
    monkeypatch.setattr(snapshots, "MOST_IN_MEMORY", 0)
    monkeypatch.setattr(snapshots, "SMALLEST_ON_DISK", 16)


@pytest.mark.parametrize("can_write", [True, False])
def test_a_snapshot_keeps_its_values_with_or_without_a_disk(can_write, monkeypatch, tmp_path):
    always_to_a_file(monkeypatch)
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path if can_write else tmp_path / "file"))
    tensors = [
        torch.randn(9).bfloat16(),
        nn.Parameter(torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)),
        torch.randn(3, dtype=torch.cfloat),
        torch.tensor(1j, dtype=torch.cdouble),
        torch.arange(1, 9)[::2],
    ]
    expected, copies = [each.detach().clone() for each in tensors], snapshots.snapshot(tensors)
    for each in tensors:
        each.detach().zero_()
    assert all(map(torch.equal, copies, expected))
    assert {each.untyped_storage().resizable() for each in copies} == {not can_write}
    assert not list(tmp_path.glob("esper/*"))


def test_a_run_that_diverges_ends_alike_with_its_snapshots_in_files(monkeypatch, tmp_path):
    def grown(**options):
        with seeded(0):
            model = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.ReLU(), nn.Linear(16, 10))
        length = {"episode_length": 4, "batches_per_step": 10, "quiet": True}
        schedule = {"schedule": lambda share: 1e9 if 0.3 < share < 0.4 else 1 + 99 * (share > 0.8)}
        return esper.grow(model, *digit_loaders(), policy="never", **length | schedule | options)

    expected = grown()
    always_to_a_file(monkeypatch)
    found = grown(checkpoint=tmp_path)
    assert found.history[1].rolled_back and found.best_step == 2
    assert same_state(found.model, expected.model)
