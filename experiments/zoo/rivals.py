"""Defines the zoo's baselines. Each is tuned on the models for choices, and never on the zoo."""

import json
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from statistics import fmean

from esper.config import HeuristicConfig, PolicyConfig
from esper.evaluation.tuning import best_settings
from esper.kasmina.seeds.registry import blueprints_of
from experiments.kept import version_of
from experiments.slotwise.ranking import RankedTamiyo, Ranking
from experiments.zoo.board import Board, Contestant, always
from experiments.zoo.growing import STEPS, topology_of

RESIZED = {"wider": {"wider": 1.5}, "deeper": {"deeper": 1}}
# At which a fixed recipe grows: none, or up to three, from the start or from a fifth of the way.
RECIPE_STEPS = [range(0), *(range(start, start + n) for start in (0, 4) for n in (1, 2, 3))]
FIRST_SEEDS = 3  # of the best kinds are tried as its first


def named(policy: str) -> Contestant:
    if policy in RESIZED:
        return always(policy, "never", **RESIZED[policy])
    return always(version_of(policy), policy)


def by_topology(board: Board, tune: Callable[[Board, str], Contestant]) -> Contestant:
    """Tuned on the board's models of the same topology, once each."""

    @cache
    def tuned(topology: str) -> Contestant:
        return tune(board.of_topology(topology), topology)

    return lambda entry: tuned(topology_of(entry))(entry)


def best_recipe(ranking: Ranking, board: Board, topology: str) -> Contestant:
    """Its first seed, and then its steps. The forks' favourite may be ruinous on some model."""
    firsts = [kind for kind in ranking if kind.endswith(f" {topology} slot, alone")]
    firsts.sort(key=ranking.get, reverse=True)

    def recipe(passed_over: int, steps: range) -> Contestant:
        own = {kind: gain for kind, gain in ranking.items() if kind not in firsts[:passed_over]}
        version = zlib.crc32(json.dumps(own).encode())
        return always(f"{version:x} at {steps}", RankedTamiyo(own, steps))

    passed_over = board.ranked({n: recipe(n, range(1)) for n in range(FIRST_SEEDS)})[0]
    recipes = {steps: recipe(passed_over, steps) for steps in RECIPE_STEPS}
    return recipes[board.ranked(recipes)[0]]


def best_heuristic(board: Board, topology: str) -> PolicyConfig:
    """Return the heuristic whose blueprints, timing and thresholds gain most on a board."""

    def heuristic(settings: dict) -> PolicyConfig:
        return PolicyConfig("heuristic", heuristic=HeuristicConfig(**settings))

    def judge(tried: Sequence[dict]) -> list[float]:
        keys = [f"heuristic {json.dumps(each, sort_keys=True)}" for each in tried]
        players = [always(key, heuristic(each)) for key, each in zip(keys, tried, strict=True)]
        board.ranked(dict(enumerate(players)))  # this plays them side by side
        return [fmean(board.scores(each)) for each in players]

    return heuristic(best_settings(judge, list(blueprints_of([topology])), STEPS, sizes=False))
