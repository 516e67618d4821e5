"""This module makes small data sets: subsets of the digits and CIFAR-10, and synthetic ones."""

import random

import torch
import torch.nn.functional as F
from torch import Tensor

from esper.tasks.custom import Pairs
from esper.tasks.images.data import Images
from esper.tasks.images.task import ImageTask

Splits = tuple[Pairs, Pairs, Pairs]
SCORED = 1500  # the most examples in the validation split, and in the test split
TRAINING_SIZES = (1000, 4000, 16_000)


def pictures(source: ImageTask, kept: Tensor, size: int) -> Splits:
    """Return three splits of normalised images of the `kept` classes, with `size` to train on."""

    def pairs(images: Images, most: int) -> Pairs:
        chosen = images.of_classes(kept, most)
        pixels = (chosen.pixels.permute(0, 3, 1, 2) - source.mean) / source.std
        return Pairs(pixels.contiguous(), chosen.labels)

    return pairs(source.train, size), pairs(source.validation, SCORED), pairs(source.test, SCORED)


def as_rows(splits: Splits) -> Splits:
    """Return the splits with each image reshaped to a 1-D signal, whose channels are its rows."""
    train, validation, test = (Pairs(each.inputs.flatten(1, 2), each.targets) for each in splits)
    return train, validation, test


def signals(draw: random.Random, size: int) -> Splits:
    """Generate a synthetic data set of 1-D signals, each its class's waveform hidden in noise."""
    count, classes = size + 2 * SCORED, draw.choice((4, 10, 20))
    channels, length = draw.choice((1, 3, 8)), draw.choice((32, 64))
    span, labels = draw.choice((8, 16, 24)), torch.randint(classes, (count,))
    shapes = F.interpolate(torch.randn(classes, channels, 6), span, mode="linear")
    placed = F.pad(shapes, (length - span,) * 2).unfold(2, length, 1)  # (classes, C, starts, L)
    clean = placed[labels, :, torch.randint(length - span + 1, (count,))]
    noise = draw.uniform(0.3, 0.8) * channels**0.5 * torch.randn_like(clean)
    return split((clean + noise) / noise.std(), labels)


def table(draw: random.Random, size: int) -> Splits:
    """Generate a synthetic tabular classification data set, with several clusters per class."""
    count, classes = size + 2 * SCORED, draw.choice((2, 5, 10, 20))
    factors, columns = draw.choice((4, 6, 10)), draw.choice((10, 20, 40))
    centres = torch.randn(classes * draw.choice((2, 6, 16)), factors)
    cluster = torch.randint(len(centres), (count,))
    points = centres[cluster] + draw.uniform(0.05, 0.2) * factors**0.5 * torch.randn(count, factors)
    rows = points @ torch.randn(factors, columns)
    return split(rows / rows.std(0), cluster % classes)


def regression(draw: random.Random, size: int) -> Splits:
    """Generate a synthetic tabular regression data set, whose target is a noisy sum of sines."""
    rows = torch.randn(size + 2 * SCORED, columns := draw.choice((4, 8, 16)))
    rates = torch.randn(columns, draw.choice((4, 16))) * draw.uniform(0.5, 2) / columns**0.5
    targets = (rows @ rates + 6 * torch.rand(rates.size(1))).sin().sum(1, keepdim=True)
    return split(rows, targets / targets.std() + draw.uniform(0.1, 0.5) * torch.randn_like(targets))


def split(inputs: Tensor, targets: Tensor) -> Splits:
    """Cut the examples into training, validation and test splits."""
    every = Pairs(inputs, targets)
    return every[2 * SCORED :], every[:SCORED], every[SCORED : 2 * SCORED]
