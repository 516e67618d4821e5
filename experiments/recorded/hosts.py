"""Draws the hosts of the recorded runs: a model of some family, its data, and its budget.

The models are tiny, so that a host's whole tree of runs takes seconds.
"""

import math
import random
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import nn

from esper.config import HostConfig, TaskConfig
from esper.kasmina.seeds.registry import blueprints_of
from esper.kasmina.subnetwork.resizing import ResizableModel
from esper.seeding import Stream, derive, seeded
from esper.tasks.assorted import data
from esper.tasks.assorted.convnets import Backbone
from esper.tasks.assorted.mix import AssortedMix, assorted
from esper.tasks.assorted.models import Encoder, Perceptron
from esper.tasks.custom import Pairs, TensorTask
from esper.tasks.default_optimizer import has_attention, starting_optimizer
from esper.tasks.fusing import choose_kernels, with_kernels
from esper.tasks.hosts import first_output
from esper.tasks.objective import infer_objective
from esper.tasks.task import StoredTask
from esper.tolaria.settings import EpisodeSettings
from esper.tolaria.setup import EpisodeSetup

STEPS, SCORED, STEP_SCORED = 8, 1000, 128
FEWEST_BATCHES = 16  # that the budget buys the whole model
ATTENTIONS_RATE = 0.005  # the highest learning rate, with attention
SETTINGS = TaskConfig("digits", optimizer="adamw", step_val_size=STEP_SCORED, batches_per_step=1)


@cache
def _sources() -> AssortedMix:
    return assorted(TaskConfig("assorted")).mix


def _images(draw: random.Random) -> tuple[str, StoredTask]:
    names = "the digits", "CIFAR-10 at 8 pixels", "CIFAR-10 at 16 pixels"
    name, source = draw.choice([*zip(names, _sources().small_images, strict=True)])
    classes = draw.choice((3, 10, 10))
    source = source.with_classes(classes, draw)
    train = source.train[: draw.choice((2000, 20_000, 20_000))]
    splits = {"validation": source.validation[:SCORED], "test": source.test[:SCORED]}
    return f"{classes} classes of {name}", replace(source, train=train, **splits)


def _pictures(draw: random.Random) -> tuple[str, data.Splits]:
    name, source = _images(draw)
    return name, data.pictures(source, torch.arange(10), len(source.train))


def _on_tensors(model, splits: data.Splits, outputs: int | None = None) -> StoredTask:
    train, validation, test = splits
    outputs = outputs or int(train.targets.max()) + 1
    new_host = partial(model.build, tuple(train.inputs.shape[1:]), outputs)
    batch = train.inputs[:64], train.targets[:64]
    built, output = first_output(new_host, batch[0])
    return TensorTask(
        config=SETTINGS,
        objective=infer_objective(built, batch, output, None, [train.targets]),
        train=train,
        validation=validation[:SCORED],
        test=test[:SCORED],
        new_host=new_host,
    )


def cnn(draw: random.Random) -> tuple[str, StoredTask]:
    name, task = _images(draw)
    width, depth = draw.choice((10, 12, 16, 24)), draw.choice((3, 3, 4))
    channels = [width * min(2**block, draw.choice((2, 4))) for block in range(depth)]
    host = HostConfig(channels=channels, flatten=draw.random() < 0.3)
    config = replace(SETTINGS, host=host, flip=False, shift=0)
    return f"channels {channels}; {name}", replace(task, config=config)


def resnet(draw: random.Random) -> tuple[str, StoredTask]:
    (name, splits), width = _pictures(draw), draw.choice((12, 16, 24))
    model = Backbone((width, width, 2 * width), draw.choice((1, 2)), 3, False, None, nn.ReLU, False)
    return f"{2 * model.depth} blocks, {width} wide; {name}", _on_tensors(model, splits)


def vit(draw: random.Random) -> tuple[str, StoredTask]:
    name, splits = _pictures(draw)
    model = Encoder(draw.choice((8, 12, 16, 24)), draw.choice((3, 4)), 2, starts_small=False)

    def patches(split: Pairs) -> Pairs:  # eight of them, as the last axis
        grid = split.inputs.unflatten(2, (4, -1)).unflatten(4, (2, -1))
        return Pairs(grid.permute(0, 1, 3, 5, 2, 4).flatten(4).flatten(1, 3), split.targets)

    about = f"{model.depth} blocks, {model.width} wide; {name}"
    return about, _on_tensors(model, tuple(map(patches, splits)))


def _perceptron(
    draw: random.Random, regression: bool, residual: bool = False
) -> tuple[str, StoredTask]:
    size, depth = draw.choice(data.TRAINING_SIZES), draw.choice((3, 4) if residual else (2, 3))
    widths = (draw.choice((16, 32, 64, 128)),) * depth
    model = Perceptron(widths, residual, draw.random() < 0.25, 0)
    splits = (data.regression if regression else data.table)(draw, size)
    about = f"widths {list(widths)}; a made-up table of {size:,} rows"
    return about, _on_tensors(model, splits, 1 if regression else None)


def language(draw: random.Random) -> tuple[str, StoredTask]:
    host = HostConfig(width=draw.choice((16, 24, 32)), depth=draw.choice((3, 4)), heads=2)
    task = _sources().text.draw_task(draw, host, large=False)
    config = replace(task.config, batches_per_step=1, batch_size=task.config.batch_size // 2)
    task = replace(task, config=config, test=task.test[: len(task.validation)])
    return f"{host.depth} blocks, {host.width} wide; TinyStories", task


# Each family has a split, and the most batches that any of a host's sizes may get.
FAMILIES = {
    "cnn": (cnn, "train", 4000),
    "mlp": (partial(_perceptron, regression=False), "train", 2400),
    "mlp_regression": (partial(_perceptron, regression=True), "train", 2400),
    "language": (language, "train", 700),
    "resnet": (resnet, "test", 900),
    "vit": (vit, "test", 800),
    "residual_regression": (partial(_perceptron, regression=True, residual=True), "test", 2000),
}


@dataclass(frozen=True)
class Host:
    """A drawn host, ready to train at any of its sizes."""

    name: str
    split: str
    about: str
    setup: EpisodeSetup

    def starting_at(self, rung: int) -> EpisodeSetup:
        """Return the setup with the learning rate that `grow` would first try at that size."""
        task = self.setup.task
        with seeded(0):
            model = task.build_host()
        if rung:
            ResizableModel(model).start_at(self.setup.ladder[rung].size)
        lr = starting_optimizer(model, 0).lr
        if has_attention(model):  # `grow` would use Muon, at a higher rate than AdamW's limit there
            lr = ATTENTIONS_RATE
        return self.setup.on(task.with_same_model(config=replace(task.config, lr=lr)))


def drawn_host(name: str) -> Host:
    """Return the host of a name such as `cnn/3`, which is the same at every call."""
    family, number = name.split("/")
    build, split, most_batches = FAMILIES[family]
    rng_seed = derive(int(number), Stream.VARIANTS, [*FAMILIES].index(family))
    draw = random.Random(rng_seed)
    with seeded(rng_seed):
        about, task = build(draw)
    task = with_kernels(task, choose_kernels(task, "auto", "kernels")[0])
    settings = EpisodeSettings(STEPS, budget="compute")
    setup = EpisodeSetup(task, blueprints_of(task.topologies), settings, starts_small=True)
    batches = math.exp(draw.uniform(math.log(FEWEST_BATCHES), math.log(most_batches / 1.5)))
    setup = setup.spending(setup.costs.reference.training * batches / STEPS)
    vars(setup)["ladder"] = tuple(s for s in setup.ladder if batches / s.cost <= most_batches)
    return Host(name, split, f"{about}; {batches:,.0f} batches", setup.on(setup.task))
