from functools import partial
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, TensorDataset

import esper
from esper import ConfigError
from esper.config import HeuristicConfig, TaskConfig
from esper.tamiyo.features import feature_names, observe
from esper.tamiyo.heuristic import HeuristicTamiyo
from esper.tasks.custom import tensor_task
from esper.tasks.objective import infer_objective

RANDOM = torch.Generator().manual_seed(0)
IMAGES = torch.randn(16, 1, 4, 4, generator=RANDOM)
NUMBERS = torch.randn(16, 6, generator=RANDOM)
CLASSES = torch.arange(16) % 3
PIXELS = torch.randint(3, (16, 4, 4), generator=RANDOM)


def cnn(outputs, *last):
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(64, outputs)
    return nn.Sequential(*layers, *last)


def timid(model):
    """Its logits look like probabilities."""
    model[-1].weight.data /= 100
    model[-1].bias.data.fill_(0.5)
    return model


def segmenter(classes):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, classes, 1))


def batches(targets, inputs=IMAGES):
    return list(zip(inputs.split(6), targets.split(6), strict=True))


def grow(model, train, validation=None, **options):
    options = {"episode_length": 2, "batches_per_step": 3, "policy": "never"} | options
    return esper.grow(model, train, validation or train, **{"quiet": True} | options)


def binary(output, targets):
    return F.binary_cross_entropy_with_logits(output, targets.float())


@pytest.mark.parametrize(
    ("model", "targets", "expected"),
    [
        (cnn(6), NUMBERS, F.mse_loss),
        (cnn(1), NUMBERS[:, 0], lambda output, targets: F.mse_loss(output[:, 0], targets)),
        (cnn(1), (torch.arange(16.0) // 7), lambda output, y: F.mse_loss(output[:, 0], y)),
        (cnn(6), (NUMBERS > 0).float(), binary),
        (cnn(6), (NUMBERS > 0).long(), binary),
        (timid(cnn(1)), NUMBERS[:, :1] > 0, binary),
        (segmenter(1), PIXELS > 0, lambda output, targets: binary(output[:, 0], targets)),
        (segmenter(3), PIXELS, F.cross_entropy),
        (segmenter(3), PIXELS.masked_fill(PIXELS == 1, -100), F.cross_entropy),
    ],
)
def test_the_targets_get_a_loss_that_fits(model, targets, expected):
    result = grow(model, batches(targets))
    found = expected(result.model(IMAGES), targets).item()
    assert result.history[-1].val_loss == pytest.approx(found, rel=1e-5)
    assert found < expected(model(IMAGES), targets)


def test_segmentation_is_scored_by_its_pixels():
    result = grow(segmenter(3), batches(PIXELS))
    right = result.model(IMAGES).argmax(1) == PIXELS
    assert result.history[-1].val_quality == pytest.approx(100 * right.float().mean().item())


@pytest.mark.parametrize(
    ("model", "targets", "message"),
    [
        (cnn(6), NUMBERS.softmax(1), "may be soft labels"),
        (cnn(2), NUMBERS[:, :2].softmax(1), "may be soft labels"),
        (cnn(6, nn.Hardtanh(0, 1)), (NUMBERS > 0).float(), "may be probabilities"),
        (cnn(1), CLASSES, "may be counts"),
        (cnn(3), CLASSES.float(), "neither class numbers"),
        (cnn(6), NUMBERS.log(), "NaN"),
        (cnn(6), (NUMBERS > 0).float().masked_fill(NUMBERS < -1, -100), "-100, -1 or 255"),
        (cnn(6), (NUMBERS > 0) * 255.0, "-100, -1 or 255"),
        (segmenter(4), PIXELS, "neither class numbers"),  # which axis has the classes?
        (segmenter(3), PIXELS.masked_fill(PIXELS == 1, 255), "a target is 255"),
    ],
)
def test_what_is_ambiguous_asks_for_a_loss(model, targets, message):
    with pytest.raises(ConfigError, match=f"{message}.*loss="):
        grow(model, batches(targets))


def test_a_loss_that_would_broadcast_is_refused():
    with pytest.raises(ConfigError, match="Using a target size"):
        grow(cnn(1), batches(NUMBERS[:, 0]), loss=F.mse_loss)


@pytest.mark.parametrize(
    ("ignored", "loss"),
    [
        (-100, None),
        (-100, F.cross_entropy),
        (0, nn.CrossEntropyLoss(ignore_index=0)),
        (255, partial(F.cross_entropy, ignore_index=255)),
        (-1, lambda output, targets: F.cross_entropy(output, targets, ignore_index=-1)),
    ],
)
def test_a_batch_without_labels_changes_nothing(ignored, loss):
    usual, empty = batches(CLASSES.clamp(min=1)), (IMAGES[:4], torch.full((4,), ignored))
    padded = [empty, *usual, empty]
    clean, found = (grow(cnn(3), each, loss=loss).history for each in (usual, padded))
    assert found == clean and not any(record.rolled_back for record in found)


def test_data_without_any_label_is_refused():
    with pytest.raises(ConfigError, match="train_loader has no label"):
        grow(cnn(3), batches(torch.full((16,), -100)), batches(CLASSES))


def test_a_custom_task_leaves_out_examples_without_labels():
    split = IMAGES, CLASSES.masked_fill(CLASSES == 0, -100)
    given = esper.CustomTask(build_host=partial(cnn, 3), train=split, validation=split, test=split)
    assert tensor_task(given, TaskConfig()).train.targets.tolist() == [1, 2] * 5


def targets_trained_on(train, validation):
    seen = []

    def loss(output, targets):
        seen.extend(targets.tolist() if output.requires_grad else [])
        return F.mse_loss(output[:, 0], targets)

    grow(cnn(1), train, validation, loss=loss, episode_length=3)
    return seen


def test_persistent_workers_give_the_batches_that_ordinary_ones_do():
    data = TensorDataset(IMAGES, torch.arange(16.0))
    persistent = DataLoader(data, 4, shuffle=True, num_workers=1, persistent_workers=True)
    ordinary = DataLoader(data, 4, shuffle=True)
    seen = targets_trained_on(persistent, persistent)
    assert seen == targets_trained_on(ordinary, ordinary) and len(set(seen[:16])) == 16


def test_validation_does_not_rewind_a_loader_that_also_trains():
    class Rewinding:
        def __iter__(self):
            self.batches = iter(DataLoader(TensorDataset(IMAGES, torch.arange(16.0)), 4))
            while batch := next(self.batches, None):
                yield batch

    loader = Rewinding()
    assert targets_trained_on(loader, loader)[:16] == list(range(16))


@pytest.mark.parametrize("form", ["list", "sampler", "batch_sampler"])
def test_a_policy_is_told_the_budget_of_the_training_batches(form):
    class Checking:
        def decide(self, signals, reports, masks):
            assert signals.metrics.planned_flops == 2 * 3 * 4 * signals.metrics.host_flops
            return esper.FactoredAction()

    data, fours = TensorDataset(IMAGES, CLASSES), BatchSampler(range(16), 4, False)
    loaders = {
        "list": list(DataLoader(data, 4)),
        "sampler": DataLoader(data, None, sampler=fours),
        "batch_sampler": DataLoader(data, batch_sampler=fours),
    }
    assert len(grow(cnn(3), loaders[form], batches(CLASSES), policy=Checking()).history) == 2


class Observer:
    """The heuristic, and all that a learned policy would have seen beside it."""

    seen: ClassVar[list] = []
    settings: ClassVar = {"plateau_threshold": 20, "plateau_steps": 1, "min_contribution": 0.5}

    def __init__(self):
        self.policy = HeuristicTamiyo(HeuristicConfig(**self.settings))

    def decide(self, signals, reports, masks):
        self.seen.append(observe(signals, reports, feature_names()))
        return self.policy.decide(signals, reports, masks)


def played_by_grow(model, data, loss, sgd):
    options = {"optimizer": sgd, "seed_optimizer": sgd, "episode_length": 8}
    return grow(model, data, policy=Observer(), loss=loss, **options).history


def played_by_attach(model, data, loss, sgd):
    optimizer = sgd(model.parameters())
    controller = esper.attach(model, IMAGES, policy=Observer(), seed_optimizer=sgd, quiet=True)
    for _ in range(8):
        controller.after_validation(lambda: sum(loss(model(x), y) for x, y in data))
        for x, y in data:
            optimizer.zero_grad()
            (value := loss(model(x), y)).backward()
            controller.after_batch(value)
            optimizer.step()
    return controller.result().history


@pytest.mark.parametrize("play", [played_by_grow, played_by_attach])
@pytest.mark.parametrize(("targets", "loss"), [(NUMBERS, F.mse_loss), (CLASSES, F.cross_entropy)])
def test_a_policy_sees_and_does_the_same_in_any_units(play, targets, loss):
    found = []
    for scale in (1, 2**-12, 2**12):  # powers of two, so that training is the same to the bit
        Observer.seen.clear()
        sgd = partial(torch.optim.SGD, lr=0.02 / scale)
        history = play(cnn(6), batches(targets), lambda o, y, k=scale: k * loss(o, y), sgd)
        found.append((history, torch.tensor(Observer.seen)))
    (history, seen), *scaled = found
    assert {"GERMINATE", "WAIT"} < {record.action["op"] for record in history}
    for other, other_seen in scaled:
        assert [record.action for record in other] == [record.action for record in history]
        assert torch.allclose(other_seen, seen, atol=1e-4)
        assert other[-1].val_loss != history[-1].val_loss


def test_cross_entropy_is_seen_as_it_is():
    example, output = (IMAGES, CLASSES), cnn(3)(IMAGES).detach()
    for loss in (None, F.cross_entropy, nn.CrossEntropyLoss()):
        assert infer_objective(cnn(3), example, output, loss).unit == 1
