"""Batches whose shapes mislead: lists of single examples, and tensors that have no batch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

import esper
from esper.config import TaskConfig
from esper.kasmina.analysis.batching import Batching, batching_of
from esper.kasmina.analysis.record import analyse
from esper.tasks.registry import load_task
from tests.support import germinate, write_recipe

SHORT = {"episode_length": 6, "quiet": True}


def block(inputs):
    return nn.Sequential(nn.Conv2d(inputs, 4, 3, padding=1), nn.ReLU())


class Detector(nn.Module):
    """It takes images of any sizes, and gives a loss in training and a list otherwise."""

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(block(3), block(4)), nn.Linear(4, 4)

    def forward(self, images, targets=None):
        batch = torch.cat([F.interpolate(each[None], (6, 6)) for each in images])
        boxes = self.head(self.body(batch).mean((2, 3)))
        if self.training:
            return {"boxes": F.mse_loss(boxes, torch.cat([each["boxes"] for each in targets]))}
        return [{"boxes": each[None]} for each in boxes]


class Padding(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(3, 8), nn.Linear(8, 8), nn.Linear(8, 2)

    def forward(self, sequences):
        return self.head(self.second(self.first(pad_sequence(sequences, True)).relu()).sum(1))


class Masked(nn.Module):
    def __init__(self, batch_first=True):
        super().__init__()
        self.embed, self.head, self.axis = nn.Linear(3, 8), nn.Linear(8, 2), int(batch_first)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=batch_first)

    def forward(self, x, mask, padding=None):
        return self.head(self.layer(self.embed(x), mask, padding).mean(self.axis))


class AuxiliaryHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
        self.head = nn.Linear(8, 2)
        self.auxiliary = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())

    def forward(self, x):
        h = self.body(x)
        return self.head(h) + self.auxiliary(h) if self.training else self.head(h)


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).triu(1)


def analysed(model, inputs):
    return analyse(model, batching_of(model, inputs).marked(inputs))


@pytest.fixture
def one_seed(tmp_path):
    return write_recipe(tmp_path / "one.yaml", germinate("late", "norm"))


@pytest.mark.parametrize("size", [1, 2, 3, 5])
@pytest.mark.parametrize(
    "form", [list, lambda x: (tuple(x),), lambda x: {"images": x}], ids=["bare", "tuple", "named"]
)
def test_a_detector_grows_and_its_compute_is_counted_by_image(one_seed, size, form):
    model, images = Detector(), [torch.randn(3, 6, 5 + n) for n in range(size)]
    targets = [{"boxes": torch.rand(1, 4)} for _ in images]
    controller = esper.attach(model, form(images), policy=one_seed, **SHORT)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    controller.after_validation(lambda: 1.0)
    for _ in range(6):
        (loss := model.train()(images, targets)["boxes"]).backward()
        controller.after_batch(loss)
        optimizer.step()
        controller.after_validation(lambda: 1.0)
    result = controller.result()
    assert result.slots == {"mid": "body.0", "late": "body"} and len(result.model.grafts) == 1
    one = analysed(Detector(), [torch.randn(3, 6, 6)]).flops.training
    assert result.history[0].twin_flops == pytest.approx(size * one, rel=0.05)
    with pytest.raises(esper.EsperError, match="list of single examples"):
        result.export(one_seed.with_suffix(".pt2"))


@pytest.mark.slow
def test_torchvisions_detector_gets_slots_in_its_backbone():
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_320_fpn as detector

    model = detector(weights=None, weights_backbone=None, num_classes=3, min_size=64, max_size=64)
    images = [torch.rand(3, 40, 50), torch.rand(3, 60, 30)]
    slots = esper.attach(model, images, quiet=True).result().slots
    assert len(slots) == 3 and all(name.startswith("backbone") for name in slots.values())


@pytest.mark.parametrize("lengths", [[4] * 6, [3, 4, 5, 6, 7, 8]])
def test_grow_takes_a_list_of_sequences(one_seed, lengths):
    batches = [([torch.randn(n, 3) for n in lengths], torch.arange(6) % 2) for _ in range(4)]
    options = {"policy": one_seed, "batches_per_step": 3, "compare": True, "restore_best": False}
    result = esper.grow(Padding(), batches, batches, **options, **SHORT)
    assert [seed.site.layout for seed in result.model.grafts] == ["tokens_causal"]


def test_a_list_of_whole_batches_is_no_list_of_examples():
    class Views(Padding):
        def forward(self, views):
            return self.head(self.first(sum(views)))

    assert batching_of(Views(), ([torch.randn(5, 3)] * 2,)) == Batching()


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("length", [2, 3, 6])
def test_a_mask_as_long_as_the_batch_is_analysed_like_any_other(batch_first, length):
    def inputs(size):
        x, padding = torch.randn(size, length, 3), torch.zeros(size, length, dtype=torch.bool)
        return x if batch_first else x.transpose(0, 1), causal(length), padding

    square, usual = (analysed(Masked(batch_first), inputs(size)) for size in (length, 9))
    assert square.sites == usual.sites and square.batch_axis == usual.batch_axis != batch_first
    assert square.batch_size == length and torch.equal(square.example[1], causal(length))
    assert square.example[2].shape == (2, length)


def test_grow_cuts_its_last_batch_and_exports_beside_such_a_mask(one_seed, tmp_path):
    batches = [(torch.randn(8, 8, 3), causal(8), torch.arange(8) % 2)] * 2
    result = esper.grow(Masked(), batches, batches, policy=one_seed, batches_per_step=1, **SHORT)
    exported, x = (
        torch.export.load(result.export(tmp_path / "m.pt2")).module(),
        torch.randn(5, 8, 3),
    )
    torch.testing.assert_close(exported(x, causal(8)), result.model(x, causal(8)))


def test_a_recurrent_state_with_as_many_layers_as_examples_keeps_its_layers():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(3, 8, 4, batch_first=True), nn.Linear(8, 2)

        def forward(self, x, state):
            return self.head(self.rnn(x, state)[0])

    analysis = analysed(Recurrent(), (torch.randn(4, 7, 3), torch.zeros(4, 4, 8)))
    assert analysis.example[1].shape == (4, 2, 8)


def test_a_lazy_layer_that_runs_only_in_training_is_counted_and_trained():
    x, model = torch.randn(6, 3), AuxiliaryHead()
    esper.attach(model, x, quiet=True)
    assert model.auxiliary[0].weight.shape == (2, 8) and all(m.training for m in model.modules())
    assert model.body[1].num_batches_tracked == model.auxiliary[1].num_batches_tracked == 0

    batches, options = [(x, torch.arange(6) % 2)], {"policy": "never", "restore_best": False}
    result = esper.grow(AuxiliaryHead(), batches, batches, batches_per_step=1, **options, **SHORT)
    assert result.history[-1].params == sum(each.numel() for each in model.parameters())
    assert result.model.auxiliary[1].bias.any()
    assert esper.subnetwork(AuxiliaryHead(), x, train_examples=100, quiet=True).flops_ratio == 1


def test_a_lazy_layer_that_nothing_reaches_is_named():
    model = Padding()
    model.spare = nn.LazyLinear(2)
    with pytest.raises(esper.ConfigError, match="lazy layer 'spare'"):
        esper.attach(model, [torch.randn(4, 3)] * 2)


def lazy_host():
    model = AuxiliaryHead()
    model.body[0], model.head = nn.Sequential(nn.Flatten(), nn.LazyLinear(8)), nn.Linear(8, 10)
    model.auxiliary = nn.LazyLinear(10)
    return model


def test_a_tasks_own_host_gets_fresh_weights_for_its_lazy_layers():
    task = load_task(
        TaskConfig(dataset="digits", val_size=None, host={"_target_": f"{__name__}.lazy_host"})
    )
    first, second = (task.build_host().auxiliary.weight for _ in range(2))
    assert first.shape == (10, 8) and not torch.equal(first, second)
