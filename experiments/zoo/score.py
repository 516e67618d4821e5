"""Scores policies on the zoo's models through `esper.grow`, each for its ungrown twin's compute.

Scores are kept in a file, so the command can be stopped and run again.
"""

import argparse
from functools import partial
from itertools import chain
from pathlib import Path

from joblib import parallel_config

from esper.evaluation.intervals import estimate, paired_difference
from esper.simic.fork_files import forks_for_study
from experiments.slotwise.ranking import ranking_of
from experiments.tables import print_table
from experiments.zoo import rivals
from experiments.zoo.board import Board, Contestant
from experiments.zoo.entries import CHOOSING, FRESH, ZOO
from experiments.zoo.searching import searched

FORKS = Path(__file__).parents[1] / "results/forks"
SETS = {"choosing": CHOOSING, "zoo": ZOO, "fresh": FRESH}
SOUND = 0.5  # a sound model gains less than this from each of the CHANGES
CHANGES = (*rivals.RESIZED, "searched")


def contestant(name: str, board: Board, forks: Path) -> Contestant:
    choosing = Board(CHOOSING, "choosing", board.seeds, board.folder)
    match name:
        case "recipe":
            ranking = ranking_of(
                chain(*forks_for_study(sorted(forks.glob("host_*")))), rent_weight=0
            )
            return rivals.by_topology(choosing, partial(rivals.best_recipe, ranking))
        case "searched":
            return searched(board)
    return rivals.named(name)


def print_scores(board: Board, gains: dict[str, list[float]]) -> None:
    models = list(zip(board.entries, board.twins(), *gains.values(), strict=True))
    first, *others = gains.values()
    rows = [[name, f"{twin:.1f}", *(f"{n:+.1f}" for n in own)] for name, twin, *own in models]
    rows.append(["mean", "", *map(estimate, gains.values())])
    rows.append(["worst", "", *(f"{min(own):+.1f}" for own in gains.values())])
    rows.append(["the first's lead", "", "", *(paired_difference(first, own) for own in others)])
    print_table(["model", "ungrown", *gains], rows)
    if gains.keys() >= set(CHANGES):
        changed = zip(board.entries, *map(gains.get, CHANGES), strict=True)
        print("sound:", *(name for name, *own in changed if max(own) < SOUND))


def main(policies: list[str], models: str, split: str, seeds: int, forks: Path, out: Path) -> None:
    board = Board(SETS[models], split, seeds, out)
    contestants = {name: contestant(name, board, forks) for name in policies}
    print_scores(board, {name: board.gains(own) for name, own in contestants.items()})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "policies",
        nargs="+",
        help="what grow takes as policy=, or wider, deeper, recipe or searched",
    )
    parser.add_argument("--models", choices=SETS, default="choosing")
    parser.add_argument("--split", choices=("choosing", "test"), default="choosing")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--forks", type=Path, default=FORKS, help="for the recipe to rank seeds by")
    parser.add_argument("--out", type=Path, default=Path("outputs/zoo"))
    with parallel_config(n_jobs=-1):
        main(**vars(parser.parse_args()))
