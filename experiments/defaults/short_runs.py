"""Measures what a policy adds in a run of few steps, through the documented `attach` loop.

Each epoch is one step. The models train on the digits, and are scored on rows that no run saw.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn

import esper
from esper.seeding import seeded, single_thread
from experiments.tables import print_head, print_row

BATCH_SIZE, LEARNING_RATE = 32, 3e-3


def cnn(widths: Sequence[int], kernel: int, grid: int = 1, norm: bool = True) -> nn.Module:
    """Build a CNN whose head reads the means of its last map in a grid of that side."""
    blocks = (
        nn.Sequential(
            nn.Conv2d(a, b, kernel, padding="same"), *[nn.BatchNorm2d(b)] * norm, nn.ReLU()
        )
        for a, b in pairwise((1, *widths))
    )
    head = nn.AdaptiveAvgPool2d(grid), nn.Flatten(), nn.Linear(widths[-1] * grid**2, 10)
    return nn.Sequential(*blocks, *head)


def rows_cnn(width: int) -> nn.Module:
    """Build a 1-D CNN that takes an image's rows as its channels."""
    blocks = (nn.Sequential(nn.Conv1d(a, width, 3, padding=1), nn.ReLU()) for a in (8, width))
    return nn.Sequential(nn.Flatten(1, 2), *blocks, nn.Flatten(), nn.Linear(8 * width, 10))


def mlp(width: int) -> nn.Module:
    """Build an MLP with two hidden layers."""
    hidden = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


class Case(NamedTuple):
    """Holds a model's builder, and the epochs that it has had before the run."""

    build: Callable[[], nn.Module]
    epochs_before: int = 0


SOUND_CNN = partial(cnn, (16, 16), kernel=3, grid=4)
CASES = {
    "1×1 CNN": Case(partial(cnn, (8, 8, 8), kernel=1)),
    "1×1 CNN, no norm": Case(partial(cnn, (8, 8), kernel=1, norm=False)),
    "3×3 CNN": Case(SOUND_CNN),
    "3×3 CNN, trained": Case(SOUND_CNN, epochs_before=5),
    "1-D CNN": Case(partial(rows_cnn, 32)),
    "MLP": Case(partial(mlp, 128)),
    "MLP, trained": Case(partial(mlp, 128), epochs_before=10),
}


@cache
def splits() -> list[tuple[Tensor, Tensor]]:
    """Return the images and labels for training, validation and test, as the tutorial cuts them."""
    digits = load_digits()
    both = torch.tensor(digits.images).float().unsqueeze(1) / 16, torch.tensor(digits.target)
    return list(zip(*(each.tensor_split([1100, 1300]) for each in both), strict=True))


def train_epoch(
    model: nn.Module, optimizer: torch.optim.Optimizer, after_batch: Callable[[Tensor], object]
) -> None:
    """Train the model on one shuffled pass over the training split."""
    images, labels = splits()[0]
    model.train()
    for rows in torch.randperm(len(labels)).split(BATCH_SIZE):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(images[rows]), labels[rows])
        loss.backward()
        after_batch(loss)
        optimizer.step()


@torch.no_grad()
def score(model: nn.Module, images: Tensor, labels: Tensor) -> tuple[float, float]:
    """Return the model's loss, and its accuracy from 0 to 100."""
    outputs = model.eval()(images)
    accuracy = 100 * (outputs.argmax(1) == labels).float().mean()
    return F.cross_entropy(outputs, labels).item(), accuracy.item()


def trained(case: Case, policy: str, epochs: int, rng_seed: int) -> tuple[float, int]:
    """Train one model, and return its test accuracy and the number of seeds that it ends with."""
    (images, _), validation, test = splits()
    with seeded(rng_seed), single_thread():
        model = case.build()
        optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
        for _ in range(case.epochs_before):
            train_epoch(model, optimizer, lambda _: None)
        example = images[:BATCH_SIZE]
        controller = esper.attach(
            model, example, policy=policy, episode_length=epochs, seed=rng_seed, quiet=True
        )
        validate = partial(score, model, *validation)
        controller.after_validation(validate)
        for _ in range(epochs):
            train_epoch(model, optimizer, controller.after_batch)
            record = controller.after_validation(validate)
        controller.detach(keep_seeds=True)
    return score(model, *test)[1], len(record.seeds)


def main(policy: str, epochs: list[int], runs: int, first_seed: int) -> None:
    """Print each model's mean test accuracy, ungrown and then grown, for each length of run."""
    print_head(["model", *(f"epochs={count}" for count in epochs)])
    for name, case in CASES.items():
        cells = []
        for count in epochs:
            ungrown, grown = (
                [trained(case, own, count, first_seed + run) for run in range(runs)]
                for own in ("never", policy)
            )
            before, after = (fmean(each for each, _ in side) for side in (ungrown, grown))
            cells.append(f"{before:.1f} → {after:.1f} ({fmean(n for _, n in grown):.1f} seeds)")
        print_row([name, *cells])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="pretrained")
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 2, 3, 6])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=0)
    main(**vars(parser.parse_args()))
