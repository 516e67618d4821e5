"""Defines `esper.load`, which reads the logs of policy training runs into pandas tables."""

import os
from dataclasses import asdict, fields
from typing import Any, NamedTuple

import pandas as pd

from esper.files import full_path
from esper.leyline.actions import FactoredAction
from esper.leyline.events import RoundRecord
from esper.nissa.event_log import read_events
from esper.nissa.report.runs import FoundRun, differing_keys, find_runs

_ROUND_COLUMNS = [item.name for item in fields(RoundRecord)]
_HEADS = [item.name for item in fields(FactoredAction)]
_DECISION_COLUMNS = ["round", "env", "step", *_HEADS, "reason", "confidence", "reward"]


class RunTables(NamedTuple):
    """Presents policy training logs as two DataFrames: one of PPO iterations, one of decisions.

    Both start with the columns `run`, `status`, `seed` and the keys that were swept.

    Attributes:
        rounds: A row for each round: its record, and the learner's statistics as `update.NAME`.
        decisions: A row for each step of each environment: the action's heads, which are missing
            where they did not count, and `reason`, `confidence` and `reward`.
    """

    rounds: pd.DataFrame
    decisions: pd.DataFrame


def load(path: str | os.PathLike[str]) -> RunTables:
    """Read the logs of policy training runs, finished or not, into pandas DataFrames.

    Args:
        path: A run, a sweep, or a folder of them.

    Returns:
        Their rounds and their decisions.
    """
    runs = [run for run in find_runs(full_path(path)) if run.traits]
    swept = differing_keys(run.traits for run in runs)
    rounds, decisions = [], []
    for run in runs:
        about = {"run": run.name, "status": run.state.status, "seed": run.seed}
        about |= {key: _hashable(run.traits.get(key)) for key in swept}
        own_rounds, own_decisions = _rows(run)
        rounds += [about | row for row in own_rounds]
        decisions += [about | row for row in own_decisions]
    first = ["run", "status", "seed", *swept]
    updates = dict.fromkeys(key for row in rounds for key in row if key.startswith("update."))
    return RunTables(
        pd.DataFrame(rounds, columns=[*first, *_ROUND_COLUMNS, *updates]),
        pd.DataFrame(decisions, columns=[*first, *_DECISION_COLUMNS]),
    )


def _rows(run: FoundRun) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Build a run's table rows from its logs: one per finished PPO iteration, one per decision."""
    rounds, decisions = {record.round: asdict(record) for record in run.history}, []
    for line in (line for _, line in read_events(run.folder) if line["round"] in rounds):
        if line["event"] == "decision":
            decisions.append(line | line.get("action", {}))
        elif line["event"] == "round":
            rounds[line["round"]] |= {f"update.{k}": v for k, v in line.get("update", {}).items()}
    return list(rounds.values()), decisions


def _hashable(value: Any) -> Any:
    """Turn lists into tuples, since pandas cannot group by a list."""
    return tuple(map(_hashable, value)) if isinstance(value, list) else value
