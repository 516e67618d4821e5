"""Judges the default policy of `esper.grow`, on the small zoo and the standard models together.

`choose` compares it with a policy that PPO trained, on the models for choices. `score` compares it,
on the test split, with the tuned heuristic and with itself when it is shown another model's
observations. Scores are kept in `--out`, so the command can be stopped and run again.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

from joblib import Memory, parallel_config

from esper.evaluation.intervals import paired_difference
from experiments.kept import kept, version_of
from experiments.tables import print_table
from experiments.zoo import entries as small
from experiments.zoo import rivals
from experiments.zoo.board import Board
from experiments.zoo.both_zoos import (
    CHOOSING,
    DEFAULT,
    SCORED,
    Zoos,
    accuracy,
    donor_of,
    sites_of,
    topology_of,
    watched_run,
)
from experiments.zoo.shuffling import Watched

Job = Callable[[str, str, int], float]  # scores a model, given its zoo, name and a random seed


def print_scores(zoos: Zoos, players: dict[str, tuple[str, Job]], path: Path, seeds: int) -> None:
    """Print each player's accuracy on each model, and then the first player's lead."""
    models = [(zoo, name) for zoo, entries in zoos.items() for name in entries]
    columns = []
    for key, job in players.values():
        jobs = {
            f"{zoo} {name}, seed {n}: {key}": partial(job, zoo, name, n)
            for n in range(seeds)
            for zoo, name in models
        }
        found = list(kept(path, jobs).values())
        columns.append([fmean(found[n :: len(models)]) for n in range(len(models))])
    rows = zip(models, *columns, strict=True)
    print_table(["model", *players], [[m, *(f"{n:.1f}" for n in own)] for (_, m), *own in rows])

    def leads(among: list[str]) -> list:
        first, *others = (
            [score for (zoo, _), score in zip(models, own, strict=True) if zoo in among]
            for own in columns
        )
        label = f"{len(first)} {among[0] if len(among) == 1 else 'in all'}"
        return [label, *(paired_difference(first, own) for own in others)]

    rows = [*(leads([zoo]) for zoo in zoos), leads([*zoos])]
    print_table(["models", *(f"lead over {name}" for name in [*players][1:])], rows)


def choose(policy: str, seeds: int, out: Path) -> None:
    def played(choice: str, zoo: str, name: str, rng_seed: int) -> float:
        return accuracy(CHOOSING[zoo][name], choice, rng_seed, "choosing")

    choices = {"the default": DEFAULT, "PPO's policy": policy}
    players = {name: (version_of(own), partial(played, own)) for name, own in choices.items()}
    print_scores(CHOOSING, players, out / "default_choosing.json", seeds)


def score(seeds: int, out: Path) -> None:
    version = version_of(DEFAULT)
    watched = Memory(Path("outputs/zoo/observations"), verbose=0).cache(watched_run)
    board = Board(small.CHOOSING, "choosing", 1, out)
    topologies = {topology_of(each) for own in SCORED.values() for each in own.values()}
    tuned = {name: rivals.best_heuristic(board.of_topology(name), name) for name in topologies}

    def default(zoo: str, name: str, rng_seed: int) -> float:
        return watched(zoo, name, rng_seed, version)[0]

    def heuristic(zoo: str, name: str, rng_seed: int) -> float:
        entry = SCORED[zoo][name]
        return accuracy(entry, tuned[topology_of(entry)], rng_seed, "test")

    def shuffled(zoo: str, name: str, rng_seed: int) -> float:
        entry, donor = SCORED[zoo][name], donor_of(name, SCORED[zoo])
        policy = Watched(DEFAULT, sites_of(entry), watched(zoo, donor, rng_seed, version)[1])
        return accuracy(entry, policy, rng_seed, "test")

    players = {
        "the default": (version, default),
        "the tuned heuristic": ("the tuned heuristic", heuristic),
        "itself, shuffled": (f"{version}, shuffled", shuffled),
    }
    print_scores(SCORED, players, out / "default_test.json", seeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=("choose", "score"))
    parser.add_argument("--policy", default="outputs/recorded/seed=1", help="for choose")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("outputs/zoo"))
    given = parser.parse_args()
    with parallel_config(n_jobs=-1):
        if given.study == "choose":
            choose(given.policy, given.seeds, given.out)
        else:
            score(given.seeds, given.out)
