"""Measures on stored forks what the regression hosts add to the fit, and how well pruning aims.

No episode is played.
"""

import argparse
from functools import partial
from pathlib import Path

from joblib import parallel_config

from esper.config import preset
from esper.evaluation.intervals import estimate, paired_difference
from esper.simic.fork_files import forks_for_study
from esper.simic.forks import Fork
from esper.tamiyo.slotwise.features import FEATURES
from esper.tamiyo.slotwise.fit import SlotwiseFit
from esper.tamiyo.slotwise.network import BREAK_EVEN
from esper.tamiyo.slotwise.pruning import HarmWatch
from experiments.slotwise.features import FOLDS, GROUPS, Host, cross_validated, fitted
from experiments.tables import print_table

FORKS = Path(__file__).parents[1] / "results/forks"


def is_regression(host: Host) -> bool:
    """Tell whether a host is scored by a plain loss."""
    return host.forks[0].states[0].signals.metrics.units.is_plain_loss


def hosts_in(folder: Path, prefix: str) -> list[Host]:
    """Read the hosts whose files' names begin with `prefix`, but for those with no fork."""
    every = forks_for_study(sorted(folder.glob(f"{prefix}_*.json.gz")))
    return [Host(forks, [{}] * len(forks)) for forks in every if forks]


def compare_fits(assorted: list[Host], added: list[Host]) -> None:
    """Cross-validate the fit with the added hosts and the features of the loss, and without."""
    config, hosts = preset("slotwise"), assorted + added
    fewer = [name for name in FEATURES if not name.startswith(GROUPS["the kind of loss"])]

    def without(known: list[Host], held: list[Host], rent: float) -> list[float]:
        known = [host for host in known if not any(host is each for each in added)]
        return fitted(SlotwiseFit(config.memory_size, features=fewer), False, known, held, rent)

    choosers = without, partial(fitted, SlotwiseFit(config.memory_size), False)
    gains = [cross_validated(chooser, hosts, config.rent_weight) for chooser in choosers]
    scored = [host for fold in range(FOLDS) for host in hosts[fold::FOLDS]]
    rows = []
    for name, wanted in (("classification and text", False), ("regression", True)):
        chosen = [n for n, host in enumerate(scored) if is_regression(host) == wanted]
        old, new = ([own[n] for n in chosen] for own in gains)
        rows.append([f"{name}, {len(chosen)}", estimate(old), estimate(new)])
        rows[-1].append(paired_difference(new, old))
    print_table(["hosts", "without regression hosts", "with them", "difference"], rows)


def first_seeds_fate(first: Fork, second: Fork) -> tuple[float, bool] | None:
    """Return the gain of the seed that a second fork began with, and whether it would be pruned.

    It is None if that fork came before the seed had blended in.
    """
    if not any(report.alpha == 1 for report in second.states[-1].reports.values()):
        return None
    watch, units = HarmWatch(), first.states[0].signals.metrics.units
    is_pruned = any(watch.pruning(each.signals.metrics, each.reports) for each in second.states)
    return units.gain(first.waited.validation, second.waited.validation), is_pruned


def count_prunings(hosts: list[Host]) -> None:
    """Print how many seeds would be pruned, by what they went on to gain when they were kept."""
    rows = []
    for name, wanted in (("classification and text", False), ("regression", True)):
        twice = (host for host in hosts if len(host.forks) == 2 and is_regression(host) == wanted)
        fates = list(filter(None, (first_seeds_fate(*host.forks) for host in twice)))
        groups = (
            [pruned for gain, pruned in fates if gain > BREAK_EVEN],
            [pruned for gain, pruned in fates if abs(gain) <= BREAK_EVEN],
            [pruned for gain, pruned in fates if gain < -BREAK_EVEN],
        )
        rows.append([name, *(f"{sum(group)} of {len(group)}" for group in groups)])
    print_table(["seeds pruned", "that helped", "that did little", "that harmed"], rows)


def main(forks: Path, only_pruning: bool) -> None:
    """Print both tables."""
    assorted, added = hosts_in(forks, "host"), hosts_in(forks, "regression")
    count_prunings(assorted + added)
    if not only_pruning:
        compare_fits(assorted, added)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--forks", type=Path, default=FORKS)
    parser.add_argument("--only-pruning", action="store_true", help="leave out the eight fits")
    with parallel_config(n_jobs=1):
        main(**vars(parser.parse_args()))
