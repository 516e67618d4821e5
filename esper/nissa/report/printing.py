"""A table of the report in the terminal."""

from rich import box
from rich import table as rich
from rich.console import Console

from esper.nissa.report.tables import Table

_MAY_FOLD = ("settings", "run", "this", "less this", "verdict")


def print_table(table: Table, console: Console) -> None:
    if not console.is_terminal:
        console.width = 200  # a pipe has no edge to fold the settings at
    console.print(table.title, style="bold")
    columns = (rich.Column(c, overflow="fold", no_wrap=c not in _MAY_FOLD) for c in table.columns)
    shown = rich.Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in table.rows:
        shown.add_row(*row)
    if table.rows:
        console.print(shown, soft_wrap=False)
    for note in table.notes:
        console.print(note)
    if table.notes:
        console.print()
