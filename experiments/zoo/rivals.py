"""Who plays in the zoo. Whatever a rival has to tune is tuned on the second set of models."""

import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from statistics import fmean

from esper.api.grow import policy_and_settings
from esper.config import GrowConfig, HeuristicConfig, PolicyConfig
from esper.evaluation.tuning import best_settings
from esper.kasmina.seeds.registry import blueprints_of
from esper.leyline.actions import TamiyoDecision
from esper.leyline.reports import Reports
from esper.leyline.signals import TrainingSignals
from esper.tamiyo.masks import ActionMasks
from experiments.kept import version_of
from experiments.slotwise.ranking import RankedTamiyo, Ranking
from experiments.zoo.board import Board, Contestant, Player, always
from experiments.zoo.entries import Entry
from experiments.zoo.growing import STEPS, sites_of, topology_of, trained

RESIZED = {"wider": {"wider": 1.5}, "deeper": {"deeper": 1}}
# At which a fixed recipe grows: none, or up to three, from the start or from a fifth of the way.
RECIPE_STEPS = [range(0), *(range(start, start + n) for start in (0, 4) for n in (1, 2, 3))]
FIRST_SEEDS = 3  # of the best kinds are tried as its first

Seen = tuple[TrainingSignals, Reports]


def named(policy: str) -> Contestant:
    if policy in RESIZED:
        return always(policy, "never", **RESIZED[policy])
    return always(version_of(policy), policy)


def by_topology(board: Board, tune: Callable[[Board, str], Contestant]) -> Contestant:
    """Tuned on the board's models of the same topology, once each."""

    @cache
    def tuned(topology: str) -> Contestant:
        alike = {name: own for name, own in board.entries.items() if topology_of(own) == topology}
        return tune(replace(board, entries=alike, seeds=1), topology)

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


def best_heuristic(board: Board, topology: str) -> Contestant:
    def heuristic(settings: dict) -> Contestant:
        policy = PolicyConfig("heuristic", heuristic=HeuristicConfig(**settings))
        return always(f"heuristic {json.dumps(settings, sort_keys=True)}", policy)

    def judge(tried: Sequence[dict]) -> list[float]:
        return [fmean(board.gains(heuristic(settings))) for settings in tried]

    return heuristic(best_settings(judge, list(blueprints_of([topology])), STEPS, sizes=False))


def shuffled(policy: str, entries: Mapping[str, Entry]) -> Contestant:
    """Show the policy the next model's observations: one of the same topology, if there is any."""

    def player(entry: Entry) -> Player:
        alike = [name for name, own in entries.items() if topology_of(own) == topology_of(entry)]
        names = alike if len(alike) > 1 else list(entries)
        donor = names[([entries[name] for name in names].index(entry) + 1) % len(names)]
        key = f"{version_of(policy)} seeing {donor}"
        return Player(key, partial(_misled, policy, entry, entries[donor]))

    return player


def _misled(policy: str, entry: Entry, donor: Entry, rng_seed: int) -> "Through":
    seen: list[Seen] = []

    def recorded(signals: TrainingSignals, reports: Reports) -> Seen:
        seen.append((signals, reports))
        return signals, reports

    trained(donor, Through(policy, donor, recorded), rng_seed)
    return Through(policy, entry, partial(swapped, seen))


def swapped(seen: Sequence[Seen], signals: TrainingSignals, reports: Reports) -> Seen:
    """Another model's training and structure, around this one's own seeds and legal choices."""
    other_signals, others = seen[signals.metrics.step]
    donors, mixed = list(others.values()), {}
    for number, (slot, own) in enumerate(reports.items()):
        other = donors[max(number + len(donors) - len(reports), 0)]  # last to last
        mixed[slot] = replace(
            own,
            width=other.width,
            surroundings=other.surroundings,
            prices={name: other.prices.get(name, each) for name, each in own.prices.items()},
            candidates={n: other.candidates.get(n, each) for n, each in own.candidates.items()},
        )
    return other_signals, mixed


class Through:
    """A policy that sees each state through a function, and has no rule for sizes."""

    def __init__(self, policy: str, entry: Entry, see: Callable[..., Seen]) -> None:
        config = GrowConfig(episode_length=STEPS, budget="compute")
        factory, settings = policy_and_settings(policy, sites_of(entry), config, trust=())
        self._policy = getattr(own := factory(0), "for_seeds", own)
        self._see, self.lifecycle_rules = see, settings.rules

    def decide(
        self, signals: TrainingSignals, reports: Reports, masks: ActionMasks
    ) -> TamiyoDecision:
        return self._policy.decide(*self._see(signals, reports), masks)
