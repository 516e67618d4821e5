"""The evaluations of a ranking's runs, sorted by how they were made."""

from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from esper.evaluation.records import Evaluation, read_evaluations
from esper.nissa.report.collect import Ranking
from esper.nissa.report.runs import FoundRun, dotted, spelled

Tested = dict[Path, Evaluation]  # by the run's folder


def evaluations_of(ranking: Ranking) -> dict[str, Tested]:
    """Only those under one title were made on the same hosts, and can be compared."""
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
