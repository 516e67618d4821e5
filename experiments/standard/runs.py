"""This module trains one standard model through `esper.grow`, and scores what comes back."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

import esper
from esper.kasmina.analysis.flops import count_flops
from esper.kasmina.calls import evaluating
from esper.seeding import seeded
from esper.tasks.default_optimizer import starting_optimizer
from experiments.standard.entries import Entry
from experiments.zoo.data import load
from experiments.zoo.growing import accuracy

# Scoring a whole VGG on all of CIFAR-10's test split would take most of a run's time.
MOST_TESTED, MOST_CHOSEN_ON = 2500, 1000
TWIN_VALIDATIONS = 4  # few, as in a hand-written loop, so that they do not pad its time


def built(entry: Entry, rng_seed: int) -> nn.Module:
    with seeded(rng_seed):
        return entry.build()


def flops_of(model: nn.Module, entry: Entry) -> Any:
    """Return a model's inference and training FLOPs for one example."""
    with evaluating(model):
        return count_flops(model, load(entry.data).train.inputs[:2], 2)


def trained(entry: Entry, rng_seed: int, times: float, **options: Any) -> tuple[Any, float]:
    """Return the result of `grow` for `times` the entry's budget, and its processor seconds."""
    data, model = load(entry.data), built(entry, rng_seed)
    loader = data.train_loader(entry.batch_size)
    started = time.process_time()
    result = esper.grow(
        model,
        loader,
        [(data.validation.inputs, data.validation.targets)],
        epochs=times * entry.batches / len(loader),
        seed=rng_seed,
        quiet=True,
        **options,
    )
    return result, time.process_time() - started


def scores_of(model: nn.Module, entry: Entry) -> dict[str, float]:
    """Return a model's accuracy on the examples that choices are made on, and on the test split."""
    data = load(entry.data)
    return {
        "choosing": accuracy(model, data.choosing[:MOST_CHOSEN_ON]),
        "test": accuracy(model, data.test[:MOST_TESTED]),
    }


def twin(entry: Entry, rng_seed: int, times: float, rate_factor: float) -> dict[str, float]:
    """Train the whole model, at a multiple of the learning rate that `grow` would begin with."""
    model = built(entry, rng_seed)
    optimizer = starting_optimizer(model, flops_of(model, entry).training * entry.batch_size)
    options = {"optimizer": optimizer.times(rate_factor), "episode_length": TWIN_VALIDATIONS}
    result, seconds = trained(entry, rng_seed, times, policy="never", **options)
    return scores_of(result.model, entry) | {"seconds": seconds}


@dataclass
class Sizes:
    """This policy starts at a given rung, or the lowest, and stays there."""

    start: int

    def starting_rung(self, ladder: Sequence[esper.Rung]) -> int:
        return min(self.start, len(ladder) - 1)

    def decide(self, *_: Any) -> esper.FactoredAction:
        return esper.FactoredAction()


def grown(entry: Entry, rng_seed: int, times: float = 1, **options: Any) -> dict[str, Any]:
    """Train a model by `grow`'s defaults or `options`, and score its compact form."""
    result, seconds = trained(entry, rng_seed, times, **options)
    compact, history = result.compact(), result.history
    return scores_of(compact, entry) | {
        "seconds": seconds,
        "rungs": [history[0].rung, history[result.best_step or 0].rung],
        "inference": flops_of(compact, entry).inference / flops_of(result.model, entry).inference,
        "losses": [[round(each.train_loss, 3), round(each.val_loss, 3)] for each in history],
    }
