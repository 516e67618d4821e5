"""Measures whether the default policy harms regression, against the same run without growth.

Each problem is trained through `esper.grow` with its defaults, and scored by its RMSE on rows that
no run saw. None of the problems is among the hosts that the policy was fitted to.
"""

import argparse
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed
from sklearn import datasets
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

import esper
from esper.files import data_folder
from esper.seeding import seeded, single_thread
from experiments.tables import print_table

ROWS, BATCH_SIZE = 6000, 64
Table = tuple[np.ndarray, np.ndarray]  # inputs and targets


class Problem(NamedTuple):
    """A data set, the model for it, and whether its targets are standardised."""

    load: Callable[[], Table]
    build: Callable[[int], nn.Module]  # from the number of columns
    is_scaled: bool


def column_of(name: str, column: int, times: float = 1) -> Table:
    """Return a real table, with one of its numeric columns as the target."""
    table = pd.read_csv(data_folder(None) / "tables" / f"{name}.csv").select_dtypes("number")
    rows = table.to_numpy(float)
    return np.delete(rows, column, 1), times * rows[:, column]


def ink_of_digits() -> Table:
    """Return the digits' upper halves, with the ink in the lower half as the target."""
    pixels = datasets.load_digits().data
    return pixels[:, :32], pixels[:, 32:].sum(1)


def mlp(*widths: int, norm: bool = False) -> Callable[[int], nn.Module]:
    """Return a function that builds an MLP with these hidden layers."""

    def block(inputs: int, width: int) -> nn.Module:
        norms = [nn.BatchNorm1d(width)] if norm else []
        return nn.Sequential(nn.Linear(inputs, width), *norms, nn.ReLU())

    return lambda columns: nn.Sequential(
        *(block(*sizes) for sizes in pairwise((columns, *widths))), nn.Linear(widths[-1], 1)
    )


def cnn(columns: int) -> nn.Module:
    """Build a small CNN that reads a row as a picture eight pixels wide."""
    return nn.Sequential(
        nn.Sequential(nn.Unflatten(1, (1, -1, 8)), nn.Conv2d(1, 8, 3, padding=1), nn.ReLU()),
        nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.ReLU()),
        nn.Sequential(nn.Flatten(), nn.Linear(8 * columns, 1)),
    )


friedman1 = partial(datasets.make_friedman1, ROWS, noise=1, random_state=0)
friedman2 = partial(datasets.make_friedman2, ROWS, noise=50, random_state=0)
friedman3 = partial(datasets.make_friedman3, ROWS, noise=0.1, random_state=0)
linear = partial(datasets.make_regression, ROWS, 20, bias=2000, noise=40, random_state=0)
sparse = partial(datasets.make_sparse_uncorrelated, ROWS, random_state=0)
diabetes = partial(datasets.load_diabetes, return_X_y=True)
PROBLEMS = {
    "reported": {
        "satellite, a band": Problem(partial(column_of, "satellite", 17), mlp(32, 32), False),
        "letter, a width": Problem(partial(column_of, "letter", 2), mlp(64, 64, 64), True),
        "diabetes": Problem(diabetes, mlp(64, 32), False),
        "digits, ink (a CNN)": Problem(ink_of_digits, cnn, True),
        "Friedman 1": Problem(friedman1, mlp(64, 64), True),
        "Friedman 2": Problem(friedman2, mlp(128, 64, 32), False),
        "Friedman 3": Problem(friedman3, mlp(48, 48, norm=True), True),
        "linear, near 2,000": Problem(linear, mlp(64, 64), False),
    },
    # For making choices.
    "development": {
        "satellite, a corner": Problem(partial(column_of, "satellite", 3, 25), mlp(48, 48), False),
        "letter, edges": Problem(partial(column_of, "letter", 12), mlp(24, 24), False),
        "letter, a mean": Problem(partial(column_of, "letter", 6), mlp(96, 48, 24), True),
        "letter, pixels": Problem(partial(column_of, "letter", 4, 100), mlp(16, 16), False),
        "sparse": Problem(sparse, mlp(32, 32, norm=True), True),
    },
}


def rmse(problem: Problem, rng_seed: int, **options: Any) -> tuple[float, list[str]]:
    """Train once, and return the RMSE on the held-out rows and the operations on seeds."""
    x, y = (torch.tensor(each).float() for each in problem.load())
    with seeded(rng_seed), single_thread():
        order, fifth = torch.randperm(len(x)), len(x) // 5
        test, validation, train = order[:fifth], order[fifth : 2 * fifth][:600], order[2 * fifth :]
        spread = x[train].std(0)  # some of the digits' pixels are blank in every training row
        x, y = (x - x[train].mean(0)) / spread.where(spread > 0, 1), y[:, None]
        if problem.is_scaled:
            y = (y - y[train].mean()) / y[train].std()
        rows = TensorDataset(x[train], y[train])
        batches = BatchSampler(RandomSampler(rows), BATCH_SIZE, drop_last=True)
        loaders = DataLoader(rows, None, sampler=batches), [(x[validation], y[validation])]
        model = problem.build(x.size(1))
        result = esper.grow(model, *loaders, seed=rng_seed, quiet=True, **options)
        with torch.no_grad():
            error = (result.model.eval()(x[test]) - y[test]).square().mean().sqrt().item()
    return error, [record.action["op"] for record in result.history]


def main(problems: str, policy: str, runs: int, last_weights: bool, jobs: int) -> None:
    """Print each problem's mean RMSE with growth and without."""
    options = {"restore_best": False} if last_weights else {}
    rows = []
    for name, problem in PROBLEMS[problems].items():
        first = 0 if problems == "reported" else 100
        grown, ungrown = (
            Parallel(jobs)(
                delayed(rmse)(problem, first + run, policy=own, **options) for run in range(runs)
            )
            for own in (policy, "never")
        )
        own, twin = (fmean(error for error, _ in side) for side in (grown, ungrown))
        ops = [op for _, each in grown for op in each]
        targets = "scaled" if problem.is_scaled else "unscaled"
        scores = f"{own:.4g}", f"{twin:.4g}", f"{own / twin - 1:+.1%}"
        rows.append([name, targets, *scores, ops.count("GERMINATE"), ops.count("PRUNE")])
    print_table(["problem", "targets", "RMSE", "ungrown", "change", "seeds", "pruned"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", choices=list(PROBLEMS), default="reported")
    parser.add_argument("--policy", default="pretrained")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--last-weights", action="store_true", help="pass restore_best=False")
    parser.add_argument("--jobs", type=int, default=1)
    main(**vars(parser.parse_args()))
