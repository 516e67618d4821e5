"""Counts how often `grow`'s verdict names a winner where there is no true difference.

With `coins`, the labels are coin flips, so both models are right half of the time whatever grows.
With `luck`, the labels are real, and the seed computes nothing: it only draws a random number, so
that the grown model's dropout differs from its twin's. The test set is large there, so an interval
over its examples alone would often name a winner.

Results are kept in a file, so the command can be stopped and run again.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from joblib import parallel_config
from torch import Tensor, nn

import esper
from esper.seeding import seeded
from esper.tamiyo.plans import PlannedTamiyo, SeedsInTurn
from experiments.kept import kept
from experiments.tables import print_table
from experiments.zoo.data import load

TRAINING_ROWS, BATCH_SIZE = 640, 64


class Shuffled:
    """Gives batches of rows in a new order in each epoch, at less cost than a `DataLoader`."""

    def __init__(self, rows: Tensor, labels: Tensor) -> None:
        self.rows, self.labels = rows, labels

    def __iter__(self):
        batches = torch.randperm(len(self.rows)).split(BATCH_SIZE)
        return ((self.rows[each], self.labels[each]) for each in batches)


class OtherLuck(nn.Module):
    """Returns its input, and moves the random stream on."""

    def forward(self, features: Tensor) -> Tensor:
        if self.training:
            torch.rand(())
        return features


def verdict(null: str, compare: int, number: int) -> dict[str, object]:
    """Return the winner of one trial, and whether its examples alone would have named one."""
    data, is_luck = load("letter"), null == "luck"
    esper.BlueprintRegistry.register("other_luck", "mlp")(lambda _width: OtherLuck())
    splits = data.train[:TRAINING_ROWS], data.validation, data.test[: 4000 if is_luck else 200]
    with seeded(number):
        train, validation, test = (
            (each.inputs, each.targets if is_luck else torch.randint(2, (len(each),)))
            for each in splits
        )
        hidden = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.5 * is_luck))
        model = nn.Sequential(hidden, nn.Linear(32, data.classes if is_luck else 2))
    plan = SeedsInTurn(0, (("late", "other_luck" if is_luck else "bottleneck"),)).plan()
    # With real labels, a twin with the best of three rates would truly be the better one.
    own = {"optimizer": partial(torch.optim.AdamW, lr=0.1), "schedule": lambda _: 1}
    found = esper.grow(
        model,
        Shuffled(*train),
        [validation],
        test_loader=[test],
        policy=PlannedTamiyo(plan),
        episode_length=4,
        batches_per_step=20,
        compare=compare,
        seed=10 * number,
        quiet=True,
        **own if is_luck else {},
    ).comparison
    return {"winner": found.winner, "by_examples": "runs of the twin" in found.over}


def main(nulls: list[str], trials: int, out: Path) -> None:
    rows = []
    for null in nulls:
        for compare in (True, 5):
            jobs = {
                f"{null}, compare={compare}, trial {n}": partial(verdict, null, compare, n)
                for n in range(trials)
            }
            found = kept(out / "verdicts.json", jobs).values()
            winners = [each["winner"] for each in found]
            alone = sum(each["by_examples"] for each in found) if compare is True else ""
            rows.append([null, compare, winners.count("grown"), winners.count("ungrown"), alone])
    columns = "compare", "grown wins", "twin wins", "winners by the examples alone"
    print_table([f"{trials} trials", *columns], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nulls", nargs="+", choices=("coins", "luck"), default=["coins", "luck"])
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--out", type=Path, default=Path("outputs/verdicts"))
    with parallel_config(n_jobs=-1):
        main(**vars(parser.parse_args()))
