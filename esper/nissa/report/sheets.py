"""This module exports runs' results, and the effects of swept settings, as CSV."""

import csv
import io
from collections.abc import Sequence
from typing import Any

from esper.evaluation.intervals import Estimate
from esper.nissa.report.runs import FoundRun, differing_keys, factor_of, spelled
from esper.nissa.report.tables import Findings

REPORT_FORMAT = 2  # 1 ranks across tasks, and has no `ranking`, `train_flops` or `compute_factor`
_FIGURES = ("gain", "quality", "params", "train_flops")
_GROUP_COLUMNS = ("group_gain", "group_low", "group_high")
_DIFFERENCE_COLUMNS = ("ranking", "on", "this", "less", "gain", "low", "high", "seeds", "verdict")


def runs_csv(runs: Sequence[FoundRun], findings: Sequence[Findings]) -> bytes:
    """Return a CSV file with a row for each run, in the order of the rankings."""
    swept = differing_keys(run.traits for run in runs if run.traits)
    placed: dict[str, dict[str, Any]] = {}  # by run, in the order of the rankings
    for ranking in (each.ranking for each in findings):
        for rank, group in enumerate(ranking.groups, start=1):
            figures = group.figure("gain"), *_bounds(group.interval)
            place = {"ranking": ranking.title, "rank": rank if group.finished else None}
            shared = place | dict(zip(_GROUP_COLUMNS, figures, strict=True))
            placed |= {run.name: shared for run in group.runs}
    by_name = {run.name: run for run in runs}
    rows = [
        {
            **placed.get(name, {}),
            "run": name,
            "status": run.state.status,
            "seed": run.seed,
            **{key: run.traits.get(key) for key in swept},
            "rounds_done": len(run.history),
            **{figure: run.figure(figure) for figure in _FIGURES},
            "compute_factor": factor_of([run]),
            "note": run.state.note,
        }
        for name, run in ({name: by_name[name] for name in placed} | by_name).items()
    ]
    own = "rounds_done", *_FIGURES, "compute_factor", *_GROUP_COLUMNS
    return _csv(["rank", "run", "status", "seed", *swept, *own, "note", "ranking"], rows)


def differences_csv(findings: Sequence[Findings]) -> bytes:
    """Return a CSV file with a row for each comparison of two values of a setting."""
    rows = []
    for each in findings:
        for where, found in each.differences.items():
            for one in found:
                bounds = _bounds(one.interval)
                sides = spelled(one.first), spelled(one.second)
                cells = each.ranking.title, where, *sides, one.mean, *bounds, len(one.by_seed)
                rows.append(dict(zip(_DIFFERENCE_COLUMNS, (*cells, one.verdict), strict=True)))
    return _csv(_DIFFERENCE_COLUMNS, rows)


def _bounds(interval: Estimate | None) -> tuple[float | None, float | None]:
    return (interval.low, interval.high) if interval else (None, None)


def _csv(columns: Sequence[str], rows: Sequence[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    writer = csv.DictWriter(text, [*columns, "format"])
    writer.writeheader()
    for row in rows:
        writer.writerow(
            {key: inert(value) for key, value in row.items()} | {"format": REPORT_FORMAT}
        )
    return text.getvalue().encode("utf-8-sig", "replace")  # the mark tells Excel that it is UTF-8


def inert(value: Any) -> Any:
    """Quote text that a spreadsheet would otherwise run as a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
