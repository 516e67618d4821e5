"""The ranking as rows of text, and every run as CSV."""

import csv
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

from esper.leyline.measures import Measure
from esper.nissa.report.collect import FoundRun, Group

REPORT_FORMAT = 1
COLUMNS = ("rank", "settings", "gain [95%]", "validation", "params", "runs")


def ranking(groups: Sequence[Group]) -> list[list[str]]:
    rows = []
    for rank, group in enumerate(groups, start=1):
        statuses = Counter(run.status for run in group.runs)
        runs = ", ".join(f"{count} {status}" for status, count in statuses.items())
        if not group.finished:
            rows.append(["", group.label, "", "", "", runs])
            continue
        gain = str(group.interval or f"{group.figure('gain'):+.2f}")
        quality = Measure(group.finished[0].history[0].measure).describe(
            group.figure("quality") or 0
        )
        rows.append([str(rank), group.label, gain, quality, f"{group.figure('params'):,.0f}", runs])
    return rows


def troubled(groups: Sequence[Group]) -> list[FoundRun]:
    return [run for group in groups for run in group.runs if run.status != "finished"]


def to_csv(groups: Sequence[Group]) -> bytes:
    rows = []
    for rank, group in enumerate(groups, start=1):
        interval = group.interval
        for run in group.runs:
            rows.append(
                {
                    "rank": rank if group.finished else None,
                    "run": run.name,
                    "status": run.status,
                    "seed": run.settings.get("seed"),
                    **group.swept,
                    "rounds_done": len(run.history),
                    **{name: run.figure(name) for name in ("gain", "quality", "params")},
                    "group_gain": group.figure("gain"),
                    "group_low": interval and interval.low,
                    "group_high": interval and interval.high,
                    "note": run.note,
                    "format": REPORT_FORMAT,
                }
            )
    text = io.StringIO()
    writer = csv.DictWriter(text, max(map(list, rows), key=len))
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue().encode("utf-8-sig", "replace")  # the mark tells Excel that it is UTF-8


def _inert(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{value}" if is_formula else value
