"""Measures which features help on held-out hosts, and whether probes or more hosts would.

Each chooser picks one of the seeds that a fork tried, or none. No episode is played to its end.
"""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean

import torch
from joblib import Parallel, delayed, parallel_config

from esper.evaluation.intervals import estimate, paired_difference
from esper.seeding import seeded
from esper.simic.fitting import Example, examples_of, expected_and_found, fit_gains
from esper.simic.fork_files import forked_hosts
from esper.simic.forks import Fork
from esper.simic.scenario import Scenario
from esper.tamiyo.slotwise.features import FEATURES, MARKS, space_of
from esper.tamiyo.slotwise.fit import SlotwiseFit
from esper.tamiyo.slotwise.network import BREAK_EVEN, SlotwiseNetwork
from experiments.kept import kept
from experiments.slotwise.probes import PROBES, probes_at
from experiments.slotwise.ranking import kind_of, ranking_of
from experiments.slotwise.runs import forks_of, scenario_of
from experiments.tables import print_table

FOLDS = 4
GROUPS = {  # by how their features' names begin
    "structure": ("depth", "positions", "compression", "frozen", "bypassed", "before.", "after."),
    "widths": ("channels", "density"),
    "costs": ("price", "size", "density", "cost", "slowdown", "growth"),
    "the budget": ("progress", "examples_left", "worth_of_compute"),
    "the gap": ("gap", "train_loss"),
    "the kind of loss": ("plain_loss", "loss_left", "loss_pace"),
}


@dataclass(frozen=True)
class Host:
    forks: list[Fork]
    probes: list[dict[str, list[float]]]  # by fork and slot


# From the hosts to learn on, the others and the rent, what it gains on each of the others.
Chooser = Callable[[Sequence[Host], Sequence[Host], float], list[float]]


def hindsight(_: Sequence[Host], held: Sequence[Host], rent: float) -> list[float]:
    return [fmean(max(0, *fork.gains(rent).values()) for fork in host.forks) for host in held]


def fixed(known: Sequence[Host], held: Sequence[Host], rent: float) -> list[float]:
    ranking = ranking_of((fork for host in known for fork in host.forks), rent)

    def gain(fork: Fork) -> float:
        gains, reports = fork.gains(rent), fork.states[-1].reports
        promised = {seed: ranking.get(kind_of(reports, *seed), 0) for seed in gains}
        best = max(promised, key=promised.get)
        return gains[best] if promised[best] > 0 else 0

    return [fmean(map(gain, host.forks)) for host in held]


def fitted(
    fit: SlotwiseFit, probed: bool, known: Sequence[Host], held: Sequence[Host], rent: float
) -> list[float]:
    def examples(host: Host) -> list[Example]:
        return [
            _with_probes(example, fork, probes) if probed else example
            for fork, probes in zip(host.forks, host.probes, strict=True)
            for example in examples_of([fork], fit, rent)
        ]

    with seeded(0):
        network = SlotwiseNetwork([*PROBES * probed, *fit.features], fit.memory_size)
    fit_gains(network, [each for host in known for each in examples(host)], rng_seed=0)
    return [fmean(chosen_gains(network, examples(host))) for host in held]


def on_half(
    chooser: Chooser, known: Sequence[Host], held: Sequence[Host], rent: float
) -> list[float]:
    return chooser(known[: math.ceil(len(known) / 2)], held, rent)


@torch.no_grad()
def chosen_gains(network: SlotwiseNetwork, examples: Sequence[Example]) -> list[float]:
    """Return the policy's gain in each fork, where it chooses one of the tried seeds or none."""
    expected, found = (each.flatten(1) for each in expected_and_found(network, examples))
    promised, chosen = expected.masked_fill(~found.isfinite(), -math.inf).max(1, keepdim=True)
    gains: list[float] = found.gather(1, chosen).where(promised > BREAK_EVEN, 0)[:, 0].tolist()
    return gains


def _with_probes(example: Example, fork: Fork, probes: dict[str, list[float]]) -> Example:
    """As a slot's first features, at every step."""
    seen = example.observations
    own = torch.tensor([probes[slot] for slot in space_of(fork.states[0].reports).slots])
    parts = seen[..., :MARKS], own[:, None].expand(*seen.shape[:-1], -1), seen[..., MARKS:]
    return replace(example, observations=torch.cat(parts, -1))


def choosers(memory_size: int) -> dict[str, Chooser]:
    def without(left_out: tuple[str, ...], probed: bool = False) -> Chooser:
        names = [name for name in FEATURES if not name.startswith(left_out)]
        return partial(fitted, SlotwiseFit(memory_size, features=names), probed)

    return {
        "all the features": without(()),
        "with probes": without((), probed=True),
        **{f"without {group}": without(names) for group, names in GROUPS.items()},
        "fitted to half as many hosts": partial(on_half, without(())),
        "the best fixed choice": fixed,
        "hindsight, luck included": hindsight,
    }


def probed_hosts(scenario: Scenario, forks: list[list[Fork]], path: Path) -> list[Host]:
    specs, setup = list(forked_hosts(scenario.config).values()), scenario.setup

    def probes(number: int) -> list[dict]:
        steps = [len(fork.states) - 1 for fork in forks[number]]
        return list(probes_at(setup, specs[number], steps))

    numbers = [number for number, own in enumerate(forks) if own]
    with parallel_config(n_jobs=1):  # the task's data is too large to send with each job
        found = kept(path, {f"host {n}": partial(probes, n) for n in numbers})
    return [Host(forks[n], own) for n, own in zip(numbers, found.values(), strict=True)]


def cross_validated(chooser: Chooser, hosts: Sequence[Host], rent: float) -> list[float]:
    def gains(fold: int) -> list[float]:
        known = [host for number, host in enumerate(hosts) if number % FOLDS != fold]
        return chooser(known, hosts[fold::FOLDS], rent)

    return [each for own in Parallel()(map(delayed(gains), range(FOLDS))) for each in own]


def main(run: Path) -> None:
    scenario = scenario_of(run)
    config, hosts = scenario.config, probed_hosts(scenario, forks_of(run), run / "probes.json")
    gains = {
        name: cross_validated(chooser, hosts, config.rent_weight)
        for name, chooser in choosers(config.memory_size).items()
    }
    with_all = gains["all the features"]
    rows = [
        [name, estimate(own), paired_difference(own, with_all) if own is not with_all else ""]
        for name, own in gains.items()
    ]
    print_table(["chooser", f"gain on {len(hosts)} hosts", "over all the features"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the folder of a run with policy.warm_start=forks")
    with parallel_config(n_jobs=-1):
        main(**vars(parser.parse_args()))
