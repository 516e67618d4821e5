"""This module groups runs by experiment, ranks comparable groups, and finds their evaluations."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

from esper.evaluation.intervals import Estimate, estimate
from esper.evaluation.records import Evaluation, read_evaluations
from esper.leyline.measures import Measure
from esper.nissa.report.runs import FoundRun, differing_keys, dotted, spelled

T = TypeVar("T")
Score = Callable[[FoundRun], float | None]

# These `task.` settings only say how a host trains, so runs that differ in them are comparable.
_TRAINING_KEYS = (
    *("lr", "optimizer", "momentum", "weight_decay"),
    *("batch_size", "batches_per_step", "step_val_size", "flip", "shift"),
)
# These settings change what a point of gain means.
_GAIN_DEFINING_KEYS = ("data", "vary_hosts", "rent_weight", "budget", "budget_range")
Tested = dict[Path, Evaluation]  # by the run's folder


def validation_gain(run: FoundRun) -> float | None:
    """Return a run's recent mean validation gain over the same models with no modules added."""
    return run.figure("gain")


@dataclass
class Group:
    """This class aggregates the scores of runs that differ only in their random seed."""

    runs: list[FoundRun]
    swept: dict[str, Any]  # its values of the settings that vary within its ranking

    @property
    def label(self) -> str:
        """Return the `key=value` settings that distinguish this group of runs from the others."""
        return spelled(self.swept) or "all runs"

    @cached_property
    def finished(self) -> list[FoundRun]:
        """Return the group's finished runs, the only ones that count in its statistics."""
        return [run for run in self.runs if run.state.is_finished]

    def by_seed(self, score: Score) -> dict[int | None, float]:
        """Return the finished runs' scores by random seed, averaging runs that share a seed."""
        scored = [(run.seed, found) for run in self.finished if (found := score(run)) is not None]
        repeats = _grouped_by(scored, lambda pair: pair[0])
        return {pairs[0][0]: fmean(value for _, value in pairs) for pairs in repeats}

    def figure(self, name: str) -> float | None:
        """Return a metric's mean over the last PPO iterations, averaged over random seeds."""
        values = self.by_seed(lambda run: run.figure(name)).values()
        return fmean(values) if values else None

    @cached_property
    def interval(self) -> Estimate | None:
        """Return the confidence interval of the runs' mean score, or None with one random seed."""
        gains = list(self.by_seed(validation_gain).values())
        return estimate(gains) if len(gains) > 1 else None


@dataclass
class Ranking:
    """This class lists the experiments that share a task and a metric, from best to worst."""

    title: str
    measure: Measure
    groups: list[Group]

    @property
    def ranked(self) -> list[Group]:
        """Return the experiments that have at least one finished run, best first."""
        return [group for group in self.groups if group.finished]


def rank(runs: Sequence[FoundRun]) -> list[Ranking]:
    """Return a ranking of experiments (runs with equal settings) for each task that has results."""
    experiments = _grouped_by((run for run in runs if run.traits), lambda run: run.traits)
    begun = [each for each in experiments if any(run.history for run in each)]
    problems = _grouped_by(begun, _problem)
    return [_ranking(each, [_problem(other[0]) for other in problems]) for each in problems]


def keys_not_compared(rankings: Sequence[Ranking]) -> list[str]:
    """Return the names of the settings that differ between rankings, making them incomparable."""
    keys = differing_keys(_problem(ranking.groups[0].runs) for ranking in rankings)
    return ["task.dataset"] if "task.dataset" in keys else keys


def _problem(experiment: Sequence[FoundRun]) -> dict[str, Any]:
    """Return an experiment's task and metric settings, which must match to compare its scores."""
    measure = next(run.history[0].measure for run in experiment if run.history)
    return {"measure": measure} | {
        key: value
        for key, value in experiment[0].traits.items()
        if key in _GAIN_DEFINING_KEYS or (key.startswith("task.") and key[5:] not in _TRAINING_KEYS)
    }


def _ranking(experiments: list[list[FoundRun]], problems: list[dict[str, Any]]) -> Ranking:
    swept = differing_keys(runs[0].traits for runs in experiments)
    groups = [Group(runs, {key: runs[0].traits.get(key) for key in swept}) for runs in experiments]
    groups.sort(key=lambda group: (not group.finished, -(group.figure("gain") or 0)))
    own = _problem(experiments[0])
    dataset, measure = own["task.dataset"], Measure(own["measure"])
    telling = differing_keys(each for each in problems if each["task.dataset"] == dataset)
    title = f"{dataset} ({measure}) {spelled({key: own.get(key) for key in telling})}"
    return Ranking(title.strip(), measure, groups)


def _grouped_by(items: Iterable[T], identity: Callable[[T], Any]) -> list[list[T]]:
    found: dict[str, list[T]] = {}
    for item in items:
        found.setdefault(json.dumps(identity(item), sort_keys=True), []).append(item)
    return list(found.values())


def evaluations_of(ranking: Ranking) -> dict[str, Tested]:
    """Return the ranked runs' saved test results, grouped under a title for each test setup."""
    found: dict[str, Tested] = defaultdict(dict)
    for run in (run for group in ranking.ranked for run in group.finished):
        for evaluation in read_evaluations(run.folder):
            found[_title(run, evaluation)][run.folder] = evaluation
    return found


def _title(run: FoundRun, evaluation: Evaluation) -> str:
    assert run.state.config
    own = dotted(asdict(run.state.config.task), "task.") | {"budget": run.traits.get("budget")}
    used = dotted(evaluation["task"], "task.") | {"budget": evaluation.get("budget", "batches")}
    # Format 1 has no name for the built-in host.
    same = {"task.data_dir"} | ({"task.host._target_"} if evaluation["format"] == 1 else set())
    changed = {
        key: value for key, value in used.items() if key not in same and own.get(key) != value
    }
    parts = [f"test, {evaluation['episodes']} hosts of seed {evaluation['seed']}"]
    parts += [f"{evaluation['mode']} actions", spelled(changed)]
    if evaluation.get("rounds", len(run.history)) != len(run.history):
        parts.append(f"the policy of round {evaluation['rounds']}")
    return ", ".join(filter(None, parts))
