"""This module finds the table in an Excel or OpenDocument workbook, and reads its rows as text."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import pandas as pd
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from esper.errors import ConfigError, a_few
from esper.tasks.tables.delimited import FIRST_ROWS, header_row


def read_workbook(path: Path, known: Collection[str]) -> tuple[pd.DataFrame, list[str]]:
    """Return the rows, from the header on, of the one visible sheet that has the `known` names.

    The second result names the columns in which no number is stored as text.
    """
    sheets, can_merge = {}, path.suffix.lower() != ".ods"
    try:
        with CalamineWorkbook.from_path(path) as book:
            visible = (
                s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible
            )
            for name in visible:
                values = _values(book.get_sheet_by_name(name, load_merged_cells=can_merge))
                if any(map(any, first := _as_text(values[:FIRST_ROWS]))):
                    sheets[name] = values[header_row(first, known) :]
    except CalamineError as error:
        raise ValueError(error) from None
    if not sheets:
        raise ValueError("it is empty")
    fits = {
        name: (sum(str(cell).strip() in known for cell in rows[0]), len(rows[0]) > 1 < len(rows))
        for name, rows in sheets.items()
    }
    best = [name for name in sheets if fits[name] == max(fits.values())]
    if len(best) > 1:
        raise ConfigError(
            f"{path} has a table in each of the sheets {a_few(list(map(repr, best)), 5)}. "
            "Hide the others, or save the one that you mean as a file of its own."
        )
    rows = sheets[best[0]]
    typed = [
        name
        for name, (_, *cells) in zip(_as_text(rows[:1])[0], zip(*rows, strict=True), strict=True)
        if not any(isinstance(cell, str) and re.search(r"\d", cell) for cell in cells)
    ]
    return pd.DataFrame(_as_text(rows)), typed


def _values(sheet: CalamineSheet) -> list[list[Any]]:
    """Return a sheet's values, with that of a merged cell in each of the rows that it spans."""
    values, (top, left) = sheet.to_python(), sheet.start or (0, 0)
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        if first >= top and 0 <= column - left < sheet.width:
            for row in values[first - top + 1 : last - top + 1]:
                row[column - left] = values[first - top][column - left]
    return values


def _as_text(rows: list[list[Any]]) -> list[list[str]]:
    """Return values as text. A workbook stores a whole number as a float."""
    return [
        [str(each).removesuffix(".0") if isinstance(each, float) else str(each) for each in row]
        for row in rows
    ]
