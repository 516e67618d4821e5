"""This module splits the text of a CSV or TSV file into rows, and finds the header among rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pandas as pd

from esper.errors import ConfigError, note
from esper.files import read_text

SEPARATORS = "\t;|,"  # a tie goes to the first, since commas also occur within cells
FIRST_ROWS, FIRST_CHARACTERS = 100, 100_000  # in which the separator and the header are sought
ROW_NAME = r"(?i)|(?:.*[ _.-])?(?:id|index|name|no)"  # a header that begins so lacks another cell
SEVERAL = 5
MOST_CHANCE_SEPARATORS = 30  # that prose may have in lines which are as wide as the table


def read_delimited(path: Path, known: Collection[str]) -> tuple[pd.DataFrame, str]:
    """Return a text file's rows from its header on, and the separator between their cells."""
    text = read_text(path, any_size=True)
    start = text[: text.find("\n") + FIRST_CHARACTERS]
    has_tabs = "\t" in start or start.partition("\n")[0].strip() in known  # or a single column
    separator = _separator(start, "\t" if ".tsv" in path.name.lower() and has_tabs else SEPARATORS)
    if '\\"' in text and re.search(rf'\\"[^"\n{separator}]', text):  # as Spark and MySQL write one
        text = re.sub(r'\\(["\\])', lambda found: '""' if found[1] == '"' else "\\", text)
        start = text[: len(start)]
    if _is_spaced(start, separator, known):
        separator = " "
    first = _first_rows(start, separator)
    header = header_row(first, known)
    width = max(map(len, first[header:]))

    def parse(quoting: int) -> pd.DataFrame:
        return pd.read_csv(
            io.BytesIO((text if width > 1 else text.rstrip()).encode()),
            sep=separator,
            names=range(width),
            skiprows=header,
            dtype="string",
            na_filter=False,
            quoting=quoting,
            skipinitialspace=True,
            skip_blank_lines=width > 1,  # in a single column, a blank line is an empty cell
        ).fillna("")

    try:
        rows = parse(csv.QUOTE_MINIMAL)
        stray = _swallowing_cell(rows, separator) if '"' in text else None
    except pd.errors.ParserError as error:
        if "EOF inside string" not in str(error) and not _lines_are_rows(text, separator, header):
            raise
        stray = next((line for line in text.split("\n") if line.count('"') % 2), "")
    if stray is not None:
        doubt = f"{path} has a quotation mark that is not closed on its line, at {stray[:60]!r}"
        if not _lines_are_rows(text, separator, header):
            raise ConfigError(f'{doubt}. Remove it, or write it as "" within a quoted cell.')
        note(f"{doubt}. Each line is read as a row, and quotation marks as text.")
        rows = parse(csv.QUOTE_NONE)
    if _lacks_name_of_first_column(first[header:], rows):
        rows.iloc[0] = ["", *rows.iloc[0, :-1]]
        return rows, separator
    named = len(first[header])
    for number in rows.index[(rows.iloc[:, named:] != "").any(axis=1)]:
        raise ConfigError(
            f"Row {number} of {path} has more cells than the {named} that its header names. "
            f"Put quotation marks around a cell that holds {separator!r}."
        )
    if named > 2 and stray is None and (rows.iloc[1:, named - 1] == "").any():
        _check_short_rows(text, separator, header, rows.iloc[1:, named - 1], path)
    return rows, separator


def header_row(rows: Sequence[Sequence[str]], known: Collection[str]) -> int:
    """Return which of a table's first rows names the columns; those above it are a title.

    It is the row with the most `known` names, or else the first that spans the table.
    """
    filled = [[n for n, cell in enumerate(row) if cell.strip()] for row in rows]
    if not any(filled):
        raise ValueError("it is empty")
    most, last = max(map(len, filled)), max(row[-1] for row in filled if row)
    names = set(map(str.casefold, known))

    def likeness(number: int) -> tuple[int, bool]:
        places = filled[number]
        spans = 2 * len(places) > most or last in places
        return len(names.intersection(cell.strip().casefold() for cell in rows[number])), spans

    return max(range(len(rows)), key=likeness)


def _check_short_rows(
    text: str, separator: str, header: int, last: "pd.Series[str]", path: Path
) -> None:
    """Refuse a row that may lack a cell in its middle, since it ends as the `last` column does.

    Some programs leave out every empty cell at the end of a row, so a file with several short rows
    and no such cell is read that way.
    """
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    short, ends_empty, width = {}, False, int(str(last.name)) + 1
    with suppress(csv.Error):  # a cell that is too long for this reader
        for row in islice(reader, header + 1, None):
            if 1 < len(row) < width:
                short[reader.line_num] = row
            ends_empty |= len(row) >= width and not row[width - 1]
    if len(short) >= SEVERAL and not ends_empty:
        return
    values, numbers = set(last) - {""}, pd.to_numeric(last, errors="coerce").astype(float)
    for line, row in short.items():
        if row[-1] in values or numbers.min() <= pd.to_numeric(row[-1], "coerce") <= numbers.max():
            raise ConfigError(
                f"Line {line} of {path} has {len(row)} cells, ending in {row[-1][:60]!r}, and the "
                f"header has {width}. Add a {separator!r} for each empty cell, in its place."
            )


def _lacks_name_of_first_column(first: Sequence[Sequence[str]], rows: pd.DataFrame) -> bool:
    """Tell whether each row starts with its own name, over which R writes no header cell."""
    header, *others = filter(None, first)
    if {len(each) for each in others} != {len(header) + 1} or re.fullmatch(ROW_NAME, header[0]):
        return False
    names, last = rows.iloc[1:, 0], rows.iloc[1:, -1]
    is_measured = names.str.fullmatch(r"-?\d*[.,]\d+").any()
    return bool(len(names) > 1 and names.is_unique and not is_measured and (last != "").any())


def _is_spaced(text: str, separator: str, known: Collection[str]) -> bool:
    """Tell whether spaces separate the cells, as R writes them by default."""
    names, usual = set(known), _first_rows(text, separator)
    if any(not names.isdisjoint(map(str.strip, row)) for row in usual):
        return False
    header, *rows = [row for row in _first_rows(text, " ") if row] or [[]]
    return not names.isdisjoint(header) and len(set(map(len, rows))) == 1 and len(rows[0]) > 1


def _first_rows(text: str, separator: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    return list(islice(rows, FIRST_ROWS))


def _separator(text: str, candidates: str) -> str:
    """Return the separator that gives the most rows the same number of cells."""

    def regularity(separator: str) -> tuple[int, int]:
        widths = Counter(map(len, filter(None, _first_rows(text, separator))))
        usual = [(count, width) for width, count in widths.items() if width > 1]
        return max(usual) if 2 * widths[1] <= widths.total() and usual else (0, separator == ",")

    return max(candidates, key=regularity)


def _swallowing_cell(rows: pd.DataFrame, separator: str) -> str | None:
    """Return the first line of a quoted cell whose lines are really rows of the table, if any."""
    width, values = rows.shape[1], dict[int, set[str]]()
    for column in rows if width > 1 else ():
        for cell in rows[column][rows[column].str.contains("\n", regex=False)]:
            # Pad the first and the last line for the cells that lie outside the quotation marks.
            padded = separator * column + cell + separator * (width - 1 - column)
            lines = [line.split(separator) for line in padded.split("\n") if line]
            whole = [cells for cells in lines if len(cells) == width]
            if len(whole) < 2 or 2 * len(whole) <= len(lines):
                continue
            # A few lines of prose can have as many commas, but not the values of another column.
            values = values or {each: set(rows[each]) - {""} for each in rows}
            others = values.keys() - {column}
            familiar = max(sum(cells[n].strip() in values[n] for cells in whole) for n in others)
            if 2 * familiar >= len(whole) or len(whole) * (width - 1) > MOST_CHANCE_SEPARATORS:
                return str(cell.partition("\n")[0])
    return None


def _lines_are_rows(text: str, separator: str, header: int) -> bool:
    """Return whether every line has the header's number of cells, if quotation marks are text."""
    names, *lines = filter(str.strip, text.split("\n")[header:])
    counts = {line.count(separator) for line in lines}
    return '"' not in names and counts == {names.count(separator)}
