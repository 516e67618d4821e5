"""`esper.report`."""

import os
from pathlib import Path

from rich import box
from rich.table import Column, Table

from esper.files import full_path, write_atomically
from esper.nissa.console import plain_console
from esper.nissa.report.collect import find_groups
from esper.nissa.report.page import to_html
from esper.nissa.report.tables import COLUMNS, ranking, to_csv, troubled


def report(folder: str | os.PathLike[str], *, quiet: bool = False) -> Path:
    """Rank the runs under `folder`, write `report.csv` and `report.html`, and return the last."""
    root, console = full_path(folder), plain_console(quiet)
    groups = find_groups(root)
    if not console.is_terminal:
        console.width = 200  # a pipe has no edge to fold the settings at
    columns = (Column(name, overflow="fold", no_wrap=name != "settings") for name in COLUMNS)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in ranking(groups):
        table.add_row(*row)
    console.print(table, soft_wrap=False)
    for run in troubled(groups):
        console.print(f"{run.status}: {run.name}: {run.note}", style="yellow")
    write_atomically(root / "report.csv", to_csv(groups))
    write_atomically(root / "report.html", to_html(root.resolve().name, groups))
    console.print(f"Wrote report.csv and report.html in {root}.")
    return root / "report.html"
