"""What there is to win on a model: the best of many seeds, found by training it with each.

The search is not charged, so it is no rival. Its luck stays behind, as it has its own rng seed
and split.
"""

from dataclasses import replace

from esper.kasmina.seeds.registry import blueprints_for, with_bars
from esper.tamiyo.plans import PlannedTamiyo, SeedsInTurn
from experiments.zoo.board import UNGROWN, Board, Contestant, Player, always
from experiments.zoo.entries import Entry
from experiments.zoo.growing import sites_of

START = 1  # the step of the first seed
RUNNERS_UP = 4  # that are tried on top of the best

Seeds = tuple[tuple[str, str], ...]  # each a slot and a blueprint


def searched(board: Board) -> Contestant:
    def player(entry: Entry) -> Player:
        alone = {name: own for name, own in board.entries.items() if own == entry}
        trial = replace(board, entries=alone, split="choosing", seeds=1, first_seed=board.seeds)
        return growing(best_seeds(trial, entry))(entry)

    return player


def best_seeds(trial: Board, entry: Entry) -> Seeds:
    """Every legal seed alone; then, from none, each of the best is added if it helps."""
    sites = sites_of(entry)
    blueprints = blueprints_for(sites)
    barred = {slot: with_bars(site, blueprints).barred for slot, site in sites.items()}
    legal = [(slot, name) for slot in sites for name in blueprints if name not in barred[slot]]
    best: Seeds = ()
    for slot, name in trial.ranked({seed: growing((seed,)) for seed in legal})[: 1 + RUNNERS_UP]:
        if slot not in dict(best):
            best = trial.ranked({each: growing(each) for each in (best, (*best, (slot, name)))})[0]
    return best


def growing(seeds: Seeds) -> Contestant:
    if not seeds:
        return UNGROWN
    key = " ".join(f"{name}@{slot}" for slot, name in seeds)
    return always(f"{START} {key}", PlannedTamiyo(SeedsInTurn(START, seeds).plan()))
