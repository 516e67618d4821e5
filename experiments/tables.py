"""This module prints results as the Markdown tables that the docs show."""

from typing import TextIO


def print_table(columns: list[str], rows: list[list[object]]) -> None:
    """Print a Markdown table, and then a blank line."""
    print_head(columns)
    for row in rows:
        print_row(row)
    print()


def print_head(columns: list[str], file: TextIO | None = None) -> None:
    """Print the names of a table's columns, and the line under them."""
    print_row(columns, file)
    print_row(["---"] * len(columns), file)


def print_row(row: list[object], file: TextIO | None = None) -> None:
    """Print one row of a table at once."""
    print(f"| {' | '.join(map(str, row))} |", file=file, flush=True)
