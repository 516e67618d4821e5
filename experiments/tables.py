"""This module prints results as the Markdown tables that the docs show."""


def print_table(columns: list[str], rows: list[list[object]]) -> None:
    """Print a Markdown table, and then a blank line."""
    for row in [columns, ["---"] * len(columns), *rows]:
        print(f"| {' | '.join(map(str, row))} |")
    print()
