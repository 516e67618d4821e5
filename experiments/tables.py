"""Prints results as the docs hold them."""


def print_table(columns: list[str], rows: list[list[object]]) -> None:
    for row in [columns, ["---"] * len(columns), *rows]:
        print(f"| {' | '.join(map(str, row))} |")
    print()
