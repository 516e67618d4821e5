"""Defines `esper.report`, which ranks the policy training runs in a folder."""

import os
from pathlib import Path

from esper.files import full_path, write_atomically
from esper.nissa.console import plain_console
from esper.nissa.report.collect import rank
from esper.nissa.report.page import to_html
from esper.nissa.report.printing import print_table
from esper.nissa.report.runs import find_runs
from esper.nissa.report.sheets import differences_csv, runs_csv
from esper.nissa.report.tables import findings_of, limits, troubled


def report(folder: str | os.PathLike[str], *, quiet: bool = False) -> Path:
    """Write a report that ranks a folder's runs and shows the effect of each swept setting.

    Writes `report.html`, `report.csv` and `differences.csv` in the folder.

    Args:
        folder: A run, a sweep, or a folder of them.
        quiet: Print nothing.

    Returns:
        The path of `report.html`.
    """
    root, console = full_path(folder), plain_console(quiet)
    runs = find_runs(root)
    rankings = rank(runs)
    findings = [findings_of(ranking) for ranking in rankings]
    write_atomically(root / "report.csv", runs_csv(runs, findings))
    write_atomically(root / "differences.csv", differences_csv(findings))
    write_atomically(root / "report.html", to_html(root.resolve().name, runs, findings))
    for table in (table for each in findings for table in each.tables):
        print_table(table, console)
    for line in limits(rankings):
        console.print(line)
    for run in troubled(runs):
        parts = run.state.status, run.name, run.state.note
        console.print(": ".join(filter(None, parts)), style="yellow")
    console.print(f"Wrote report.html, report.csv and differences.csv in {root}.")
    return root / "report.html"
