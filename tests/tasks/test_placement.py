"""Inputs reach the model's device, but for those that must stay on the CPU."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import esper
from esper.kasmina.analysis.record import batch_axis_of
from esper.kasmina.analysis.sites import find_sites
from esper.kasmina.calls import call, tensors_in, with_batch_size
from esper.tasks.loader_batches import Batches
from esper.tasks.placement import first_call
from tests.sequence_models import (
    COLLATE,
    Masking,
    Packing,
    Pair,
    Prepacked,
    Unpacking,
    grown,
    model_and_batches,
)

META = torch.device("meta")


@pytest.mark.parametrize(
    ("kind", "devices"),
    [
        (Packing, "meta cpu"),
        (Masking, "meta meta"),
        (Pair, "cpu cpu meta meta meta"),
        (Prepacked, "meta cpu meta meta"),
    ],
)
def test_only_what_must_stay_on_the_cpu_stays(kind, devices):
    model, loader = model_and_batches(kind)
    inputs, _ = next(Batches(loader, "loader", META, torch.ones_like).unmoved())
    _, staying = first_call(model.to(META), inputs, META)
    for inputs, targets in Batches(loader, "loader", META, torch.ones_like, staying):
        for each in (inputs, with_batch_size(inputs, None)):
            assert [tensor.device.type for tensor in tensors_in(each)] == devices.split()
        assert targets.is_meta and call(model, inputs).shape == (12, 2)


def test_a_failure_that_is_not_over_a_device_is_raised_at_once():
    model, calls = nn.Linear(3, 2, device=META), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    with pytest.raises(RuntimeError):
        first_call(model, torch.ones(2, 4), META)
    assert len(calls) == 1


@pytest.mark.parametrize("is_sorted", [True, False])
@pytest.mark.parametrize(("size", "rows"), [(2, [0, 1]), (5, [0, 0, 1, 1, 2])])
def test_packed_sequences_are_resized_with_the_rest_of_their_batch(size, rows, is_sorted):
    sequences = [torch.randn(n, 2) for n in ((3, 2, 1) if is_sorted else (2, 1, 3))]
    batch = pack_sequence(sequences, enforce_sorted=is_sorted), torch.arange(3)
    packed, numbers = with_batch_size(batch, size)
    assert numbers.tolist() == rows
    assert [x.tolist() for x in unpack_sequence(packed)] == [sequences[n].tolist() for n in rows]


def test_fewer_padded_sequences_keep_the_longest_but_labels_are_not_taken_for_lengths():
    lengths, x = torch.tensor([1, 2, 1, 3]), torch.randn(4, 3)
    padded = x * (torch.arange(3) < lengths[:, None])
    assert with_batch_size((padded, lengths), 2)[1].tolist() == [1, 3]
    assert with_batch_size((x, lengths), 2)[1].tolist() == [1, 2]


@pytest.mark.parametrize("kind", COLLATE)
def test_models_of_sequences_grow_and_are_compared(kind):
    result = grown(kind, "cpu")
    assert result.history[-1].val_quality > 90 and result.comparison


@pytest.mark.slow
def test_a_model_that_takes_lengths_is_exported_or_refused_clearly(tmp_path):
    path, (x, lengths, _) = tmp_path / "model.pt2", model_and_batches(Masking)[1][0]
    result = grown(Masking, "cpu")
    found = torch.export.load(result.export(path)).module()(x, lengths)
    assert torch.allclose(found, result.model.eval()(x, lengths), atol=1e-5)
    for kind in (Packing, Prepacked):  # PyTorch cannot trace a packed recurrent layer
        with pytest.raises(esper.EsperError, match="cannot trace"):
            grown(kind, "cpu").export(path)


def test_packed_sequences_are_not_taken_for_inputs_with_the_positions_first():
    model, [(packed, _), *_] = model_and_batches(Unpacking)
    assert batch_axis_of(model, find_sites(model, packed, None), packed) == 0
