"""`grow` trains and scores a model by its true loss, whatever form its outputs and labels have."""

from copy import deepcopy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.transforms import v2

import esper
from esper.leyline.measures import Measure
from esper.seeding import seeded
from esper.tasks.objective import infer_objective
from esper.tasks.registry import load_task
from tests.support import UsersNet, tiny_config

RANDOM = torch.Generator().manual_seed(0)
CLASSES = torch.arange(32) % 3
ONE_HOT = F.one_hot(CLASSES)
ROWS = torch.randn(32, 6, generator=RANDOM) + 2 * F.one_hot(CLASSES, 6)
IMAGES = torch.randn(32, 2, 4, 4, generator=RANDOM)
PIXELS = torch.randint(3, (32, 4, 4), generator=RANDOM)
TOKENS = torch.randint(7, (32, 5), generator=RANDOM)
BITS = (ROWS[:, :3] > 1).float()


class Then(nn.Module):
    """A model with a last step, which it may leave out in training."""

    def __init__(self, body, last, in_training=True):
        super().__init__()
        self.body, self.last, self.in_training = deepcopy(body), last, in_training

    def forward(self, x):
        x = self.body(x)
        return self.last(x) if self.in_training or not self.training else x


@seeded(0)
def mlp(outputs=3):
    return nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, outputs))


@seeded(0)
def segmenter(classes=3):
    return nn.Sequential(nn.Conv2d(2, 4, 1), nn.ReLU(), nn.Conv2d(4, classes, 1))


@seeded(0)
def tagger():
    return nn.Sequential(nn.Embedding(7, 8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 7))


def batches(inputs, targets):
    return list(zip(inputs.split(16), targets.split(16), strict=True))


def grow(model, train, validation=None, **options):
    sgd = partial(torch.optim.SGD, lr=0.3)
    usual = {"episode_length": 2, "batches_per_step": 4, "policy": "never", "optimizer": sgd}
    return esper.grow(model, train, validation or train, quiet=True, **usual | options)


def objective_of(model, inputs, targets, loss=None, all_targets=()):
    with torch.no_grad():
        return infer_objective(model, (inputs, targets), model.eval()(inputs), loss, all_targets)


def assert_same_runs(found, expected):
    for one, other in zip(found.history, expected.history, strict=True):
        for name in ("train_loss", "val_loss", "val_quality"):
            assert getattr(one, name) == pytest.approx(getattr(other, name), rel=1e-4)
    assert found.history[-1].val_loss < found.history[0].val_loss


@pytest.mark.parametrize(
    ("model", "inputs", "targets", "last", "in_training"),
    [
        (mlp(), ROWS, CLASSES, nn.Softmax(1), True),
        (mlp(), ROWS, CLASSES, nn.Softmax(1), False),
        (mlp(), ROWS, CLASSES, lambda x: x.exp() / x.exp().sum(1, keepdim=True), True),
        (mlp(), ROWS, CLASSES, nn.LogSoftmax(1), True),
        (mlp(), ROWS, ONE_HOT, partial(F.softmax, dim=-1), True),
        (tagger(), TOKENS, TOKENS.masked_fill(TOKENS == 2, -100), nn.Softmax(-1), True),
        (segmenter(), IMAGES, PIXELS, nn.Softmax2d(), True),
        (mlp(), ROWS, BITS, nn.Sigmoid(), True),
        (mlp(), ROWS, BITS, nn.Sigmoid(), False),
        (mlp(1), ROWS, BITS[:, 0].long(), lambda x: x.sigmoid_().squeeze(1), True),
        (segmenter(1), IMAGES, IMAGES[:, 0] > 0, torch.sigmoid, True),
    ],
)
def test_a_last_softmax_or_sigmoid_changes_nothing(model, inputs, targets, last, in_training):
    data = batches(inputs, targets)
    assert_same_runs(grow(Then(model, last, in_training), data), grow(model, data))


def test_a_softmax_is_found_after_a_branch_that_pytorch_takes_whole():
    model = Then(mlp(), lambda x: torch.cond(x.sum() > 0, torch.neg, torch.abs, (x,)).softmax(1))
    assert objective_of(model, ROWS, CLASSES).probabilities == (True, True)


def softmax_net(in_channels, num_classes):
    return Then(UsersNet(in_channels, num_classes), nn.Softmax(1))


def test_a_tasks_own_host_may_end_in_a_softmax():
    task = load_task(tiny_config(task={"host": {"_target_": f"{__name__}.softmax_net"}}).task)
    inputs, targets = task.example()
    output = task.build_host()(inputs)
    assert task.objective.loss(output, targets).isclose(F.nll_loss(output.log(), targets))


@pytest.mark.parametrize("axis", [1, -1])
def test_a_softmax_shows_which_axis_has_the_classes(axis):
    model = Then(segmenter(4), nn.Softmax(axis))
    expected = F.nll_loss(model(IMAGES).log().movedim(axis, 1), PIXELS)
    assert objective_of(model, IMAGES, PIXELS).loss(model(IMAGES), PIXELS).isclose(expected)


@pytest.mark.parametrize("before", [nn.Identity(), nn.Sigmoid(), nn.Softmax(1)])
def test_logits_that_look_like_probabilities_stay_logits(before):
    model = nn.Sequential(mlp(), before, nn.Linear(3, 2))
    model[-1].weight.data.zero_()
    model[-1].bias.data = torch.tensor([0.25, 0.75])
    targets, output = CLASSES % 2, model(ROWS)
    found = objective_of(model, ROWS, targets).loss(output, targets)
    assert found == F.cross_entropy(output, targets)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("last", "targets"), [(nn.Softmax(1), CLASSES), (nn.Sigmoid(), BITS)])
def test_probabilities_of_0_and_1_give_a_finite_loss_and_gradient(last, targets, dtype):
    objective = objective_of(Then(mlp(), last).to(dtype), ROWS.to(dtype), targets)
    logits = (ROWS[:, 3:] * 500).to(dtype).requires_grad_()
    (loss := objective.loss(last(logits), targets)).backward()
    assert 2 < loss < 100 and logits.grad.isfinite().all()
    assert objective.loss(last(logits * torch.nan), targets).isnan()


@pytest.mark.parametrize("mix", [v2.MixUp, v2.CutMix])
def test_mixed_training_labels_train_as_under_pytorchs_cross_entropy(mix):
    with seeded(0):
        model = nn.Sequential(nn.Flatten(), nn.Linear(32, 8), nn.ReLU(), nn.Linear(8, 3))
        train = [mix(num_classes=3)(*batch) for batch in batches(IMAGES, CLASSES)]
    run = partial(grow, train=train, validation=batches(IMAGES, CLASSES))
    expected = run(model, loss=nn.CrossEntropyLoss())
    assert_same_runs(run(model), expected)
    assert_same_runs(run(Then(model, nn.Softmax(1))), expected)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool])
@pytest.mark.parametrize(
    ("model", "inputs", "targets", "axis"),
    [(mlp(), ROWS, CLASSES, 1), (segmenter(), IMAGES, PIXELS, 1), (tagger(), TOKENS, TOKENS, -1)],
)
def test_one_hot_labels_train_as_class_numbers_do(model, inputs, targets, axis, dtype):
    numbers = batches(inputs, targets)
    one_hot = batches(inputs, F.one_hot(targets).movedim(-1, axis).to(dtype))
    for loaders in ((one_hot, one_hot), (one_hot, numbers), (numbers, one_hot)):
        assert_same_runs(grow(model, *loaders), grow(model, numbers))


@pytest.mark.parametrize(
    ("model", "targets", "measure"),
    [
        (mlp(), 0.9 * ONE_HOT + 0.1 / 3, Measure.ACCURACY),
        (mlp(), 0.7 * ONE_HOT + 0.3 * ONE_HOT.roll(1, 0), Measure.ACCURACY),
        (Then(mlp(), nn.LogSoftmax(1)), ROWS[:, :3].softmax(1), Measure.LOSS),
    ],
)
def test_soft_labels_in_validation_get_cross_entropy(model, targets, measure):
    objective, output = objective_of(model, ROWS, targets), model(ROWS).detach()
    loss, quality, count = objective.tally(output, targets).tolist()
    assert objective.measure is measure and count == 32
    assert loss / count == pytest.approx(F.cross_entropy(output, targets).item())
    if measure is Measure.ACCURACY:
        assert quality == 100 * (output.argmax(1) == CLASSES).sum()


def test_soft_labels_for_other_classes_are_refused():
    with pytest.raises(esper.ConfigError, match=r"\(16, 4\) are neither class numbers nor soft"):
        grow(mlp(), batches(ROWS, F.one_hot(CLASSES, 4).float()), batches(ROWS, CLASSES))


class ArcFace(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.centres = nn.Parameter(torch.eye(3, width))  # at first, the axes are the classes

    def forward(self, embeddings, labels):
        return F.cross_entropy(8 * F.normalize(embeddings) @ F.normalize(self.centres).T, labels)


def fixed_centres(embeddings, labels):
    return F.cross_entropy(embeddings @ ROWS[:6, :3], labels)


def contrastive(embeddings, labels):
    distances, same = torch.cdist(embeddings, embeddings), labels[:, None] == labels
    return torch.where(same, distances, (1 - distances).relu()).square().mean()


def hardest_triplet(embeddings, labels):
    distances, same = torch.cdist(embeddings, embeddings), labels[:, None] == labels
    return (distances[same].max() - distances[~same].min() + 1).relu()


def focal(logits, labels):
    nats = F.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-nats).exp()) ** 2 * nats).mean()


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (mlp(8), ArcFace(8)),
        (mlp(3), ArcFace(3)),
        (mlp(6), fixed_centres),
        (mlp(8), contrastive),
        (mlp(2), contrastive),  # more classes than outputs
        (mlp(8), hardest_triplet),
    ],
)
def test_embeddings_are_scored_by_their_loss(model, loss):
    for record in grow(model, batches(ROWS, CLASSES), loss=loss).history:
        assert record.val_quality == pytest.approx(-100 * record.val_loss)


def test_embeddings_are_told_by_the_classes_of_later_batches_too():
    def loss(embeddings, labels):  # the first centre happens to lie on the first axis
        return F.cross_entropy(embeddings[:, [0, 4, 5]], labels)

    first = torch.zeros_like(CLASSES)
    assert objective_of(mlp(6), ROWS, first, loss, [first, CLASSES]).measure is Measure.LOSS


@pytest.mark.parametrize(
    ("model", "loss"),
    [
        (mlp(), focal),
        (mlp(10), nn.CrossEntropyLoss(label_smoothing=0.1)),
        (mlp(), nn.CrossEntropyLoss(torch.tensor([0.0, 1.0, 5.0]))),
        (mlp(), nn.MultiMarginLoss()),
        (Then(mlp(), nn.Softmax(1)), lambda p, y: F.binary_cross_entropy(p, torch.eye(3)[y])),
        (Then(mlp(), lambda x: (x, x.square())), lambda out, y: focal(out[0], y) + out[1].mean()),
        (Then(mlp(), torch.zeros_like), focal),
    ],
)
def test_class_scores_keep_their_accuracy_under_any_loss(model, loss):
    assert objective_of(model, ROWS, CLASSES, loss).measure is Measure.ACCURACY
