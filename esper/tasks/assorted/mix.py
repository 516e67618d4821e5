"""This module builds `task=assorted`, which pairs random models with data and training settings."""

import math
import random
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch

from esper.config import HostConfig, TaskConfig
from esper.kasmina.analysis.flops import count_flops
from esper.seeding import seeded
from esper.tasks.assorted import data
from esper.tasks.assorted.convnets import Backbone, ConvNet
from esper.tasks.assorted.models import Encoder, Model, Perceptron, Recurrent
from esper.tasks.assorted.task import DrawnTask, TrainedBody
from esper.tasks.hosts import first_output
from esper.tasks.images.data import resized
from esper.tasks.images.loading import cifar10, digits
from esper.tasks.images.task import ImageTask, image_task
from esper.tasks.objective import infer_objective
from esper.tasks.task import StoredTask
from esper.tasks.text.loading import tinystories
from esper.tasks.text.task import TextTask
from esper.tasks.text.windows import Windows

# These are the kinds of host, with their relative frequencies.
KINDS = {
    "pictures": 8,
    "fine_tuning": 2,
    "signals": 2,
    "backbone": 3,
    "encoder": 2,
    "recurrent": 2,
    "table": 3,
    "regression": 1,
    "text": 2,
}
MODELS: dict[str, type[Model]] = {
    "backbone": Backbone,
    "encoder": Encoder,
    "recurrent": Recurrent,
    "table": Perceptron,
    "regression": Perceptron,
}
EVERY_BLOCK_SHARE = 0.3  # of the hosts have a slot on each, and not only the usual three
INNER_SHARE = 0.5  # of the encoders have slots inside their blocks
BUDGETS = (0.35, 2.8)  # times task.batches_per_step
PHOTO = (32, 32)
SMALL_SIDES = (8, 16)
MOST_FLOPS = 8e9  # in a step, or a few large hosts would take most of the time
BATCH_TOKENS, STEP_TOKENS, VALIDATION_TOKENS, TEST_TOKENS = 192, 512, 4096, 16_384
SCARCE_TOKENS = (1500, 3000)


class Host(NamedTuple):
    """This describes a host (a model to train) by its kind and its randomly drawn architecture."""

    kind: str
    model: Model | HostConfig


@dataclass(frozen=True)
class TextMix:
    """This draws random small language models, each with its own text and training settings."""

    source: TextTask

    def draw_host(self, draw: random.Random, large: bool) -> HostConfig:
        """Return a random width, depth and head count for a transformer, a wider one if `large`."""
        width = draw.choice((40, 44, 48, 56) if large else (12, 16, 20, 24, 28, 32))
        depth, heads = draw.choice((3, 3, 4)), draw.choice((1, 2, 4))
        mlp_ratio = draw.choice((2, 4) if large else (0, 0, 0, 1, 4))
        return HostConfig(width=width, depth=depth, heads=heads, mlp_ratio=mlp_ratio)

    def draw_task(self, draw: random.Random, host: HostConfig, large: bool) -> TextTask:
        """Return a language-modelling task with random settings, and little text if `large`."""
        source, context = self.source, draw.choice((4, 8, 16))
        tokens = draw.choice(SCARCE_TOKENS if large else (20_000, 1_000_000))
        config = replace(
            source.config,
            host=host,
            context=context,
            batch_size=BATCH_TOKENS // context,
            batches_per_step=draw.choice((4, 6) if large else (12, 16, 20)),
            step_val_size=STEP_TOKENS // context,
            optimizer="adamw",
            lr=draw.choice((3e-3, 1e-2)),
        )
        return replace(
            source,
            config=config,
            train=Windows.over(source.train.tokens, context)[: tokens // context],
            validation=Windows.over(
                source.validation.tokens, context, VALIDATION_TOKENS // context
            ),
            test=Windows.over(source.test.tokens, context, TEST_TOKENS // context),
        )


@dataclass(frozen=True)
class AssortedMix:
    """This samples random models (CNNs, MLPs, RNNs, transformers), each with data to train on."""

    config: TaskConfig
    small_images: tuple[ImageTask, ...]  # the digits, then the photos at each of SMALL_SIDES
    photos: ImageTask  # at their full size
    text: TextMix

    def draw_host(self, draw: random.Random, large: bool) -> Host:
        """Draw a kind of model to train, and a random architecture of that kind."""
        (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
        if kind == "text":
            return Host(kind, self.text.draw_host(draw, large))
        return Host(kind, MODELS.get(kind, ConvNet).drawn(draw, large or kind == "fine_tuning"))

    def draw_task(self, draw: random.Random, host: Host, large: bool) -> StoredTask[Any]:
        """Return a task for an architecture, with randomly chosen data and training settings."""
        kind, model = host
        if isinstance(model, HostConfig):
            return self.text.draw_task(draw, model, large)
        with seeded(draw.getrandbits(62)):
            (train, validation, test), earlier = self._data(draw, kind)
        if isinstance(model, ConvNet) and train.inputs.shape[2:] == PHOTO:
            model = model.for_photos()
        outputs = 1 if kind == "regression" else int(train.targets.max()) + 1
        new_host: Any = partial(model.build, tuple(train.inputs.shape[1:]), outputs)
        if earlier:
            new_host = TrainedBody(model, earlier[0], outputs, draw.random() < 0.5)
        batch = train.inputs[:64], train.targets[:64]
        built, output = first_output(new_host, batch[0])
        cost = count_flops(built.eval(), batch[0][:2], 2).training
        return DrawnTask(
            config=self._settings(draw, model, cost),
            objective=infer_objective(built, batch, output, None, [train.targets]),
            train=train,
            validation=validation,
            test=test,
            new_host=new_host,
            slot_names=_slot_names(draw, model, len(list(built.children())) - 1),
        )

    def _data(self, draw: random.Random, kind: str) -> tuple[data.Splits, data.Splits | None]:
        """Draw a model's data splits and, if it is to be fine-tuned, those to pretrain it on."""
        size = draw.choice(data.TRAINING_SIZES)
        handwritten, small, medium = self.small_images
        if kind == "backbone":  # these get too many photos to memorise
            return data.pictures(self.photos, torch.arange(10), max(data.TRAINING_SIZES)), None
        if kind == "pictures":  # on smaller ones, nearly every CNN sees the whole picture
            (source,) = draw.choices((handwritten, self.photos, medium), (1, 4, 2))
        else:
            (source,) = draw.choices((handwritten, small, medium), (2, 2, 3))
        order = torch.randperm(len(source.classes))
        if kind == "fine_tuning":
            own, others = (half.sort().values for half in order.chunk(2))
            most = max(data.TRAINING_SIZES)
            return data.pictures(source, own, size), data.pictures(source, others, most)
        if kind == "regression":
            return data.regression(draw, size), None
        if kind != "pictures" and draw.random() < 0.7:
            return (data.table if kind == "table" else data.signals)(draw, size), None
        pictures = data.pictures(source, order[: draw.choice((4, 10, 10))].sort().values, size)
        return pictures if kind == "pictures" else data.as_rows(pictures), None

    def _settings(self, draw: random.Random, model: Model, cost: float) -> TaskConfig:
        """Return settings with a random optimizer and a random, FLOP-capped amount of training."""
        times = math.exp(draw.uniform(*map(math.log, BUDGETS)))
        optimizers = [("adamw", 1e-3), ("adamw", 3e-3), ("adamw", 3e-3)]
        if isinstance(model, Backbone) or (isinstance(model, ConvNet | Perceptron) and model.norm):
            optimizers.append(("sgd", 0.05))
        optimizer, lr = draw.choice(optimizers)
        most = MOST_FLOPS / (cost * self.config.batch_size)
        batches = max(round(min(times * (self.config.batches_per_step or 1), most)), 1)
        return replace(self.config, batches_per_step=batches, optimizer=optimizer, lr=lr)


def _slot_names(draw: random.Random, model: Model, blocks: int) -> list[str] | None:
    if isinstance(model, Encoder) and draw.random() < INNER_SHARE:
        return ["*.self_attn", str(blocks - 1)]
    return list(map(str, range(blocks))) if draw.random() < EVERY_BLOCK_SHARE else None


@dataclass(frozen=True, kw_only=True)
class AssortedTask(DrawnTask):
    """This task is a source of random models and data sets, on which to train the growth policy."""

    mix: AssortedMix

    @property
    def topologies(self) -> tuple[str, ...]:
        """Return the names of the model families, such as `cnn`, that this task can sample."""
        return "cnn", "cnn1d", "mlp", "transformer"


def _small_images(photos: ImageTask) -> tuple[ImageTask, ...]:
    sources = [digits(TaskConfig("digits", val_size=360, flip=False, shift=0))]
    for side in SMALL_SIDES:
        splits = photos.train[:20_000], photos.validation, photos.test
        train, validation, test = resized(splits, side)
        config = replace(photos.config, shift=0)
        sources.append(image_task(config, train, validation, test, photos.classes))
    return tuple(sources)


def assorted(config: TaskConfig) -> AssortedTask:
    """Load CIFAR-10, the digits and TinyStories, as a task that draws random models for them."""
    stories = TaskConfig("tinystories", data_dir=config.data_dir, vocab_size=320, context=16)
    photos = cifar10(TaskConfig("cifar10", data_dir=config.data_dir))
    mix = AssortedMix(config, _small_images(photos), photos, TextMix(tinystories(stories)))
    usual = Host("pictures", ConvNet.drawn(draw := random.Random(0), large=True))
    summary = "the digits, CIFAR-10 and TinyStories, and made-up signals and tables"
    first = replace(mix.draw_task(draw, usual, True), config=config, summary=summary)
    return AssortedTask(**vars(replace(first, slot_names=None)), mix=mix)
