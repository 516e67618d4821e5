"""This module reads new rows for a trained model, as its `inputs.json` describes them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
from torch import Tensor

from esper.errors import ConfigError, note
from esper.files import check_format
from esper.tasks.tables.columns import Column, Numbers, Text, encode, terms
from esper.tasks.tables.numerals import DIGITS
from esper.tasks.tables.quantities import Habits, Notation, OddCellError, Parser
from esper.tasks.tables.reading import from_frame, read_table
from esper.tasks.tables.task import INPUTS_FORMAT
from esper.tasks.tables.totals import without_totals


@dataclass(frozen=True)
class NewRows:
    """This holds a table's parsed values, which can be encoded a few rows at a time."""

    columns: list[Column]
    values: Mapping[str, Any]

    def __len__(self) -> int:
        return len(self.values[self.columns[0].name])

    def __getitem__(self, rows: slice) -> Tensor:
        return encode(self.columns, self.values, rows)


def read_new_rows(
    table: Path | pd.DataFrame, about: Any, source: Path, given: Notation, setting: str
) -> NewRows:
    """Read and parse every row of a table, even an empty one.

    Args:
        table: The new rows.
        about: The content of an `inputs.json`.
        source: The path of that file.
        given: What the user has said about this table, which overrides what training was told.
        setting: How the user gives a value for a field of the notation, as a format string.
    """
    if not (isinstance(about, dict) and "columns" in about):
        raise ConfigError(f"{source} is not the inputs.json of a model that trained on a table.")
    check_format(about.get("format"), INPUTS_FORMAT, source)
    if given.decimal not in (None, *DIGITS):
        raise ConfigError(f"decimal must be 'point' or 'comma'; got {given.decimal!r}.")
    columns = [Text(**each) if "values" in each else Numbers(**each) for each in about["columns"]]
    names = [column.name for column in columns]
    if isinstance(table, Path):
        found, origin = read_table(table, names), str(table)
    else:
        found = from_frame(table, names, origin := "The DataFrame")
    if absent := [name for name in names if name not in found.cells]:
        raise ConfigError(f"{origin} has no column {absent[0]!r}, which the model reads.")
    if about["format"] == 1:  # it knew no other decimal mark
        notation = replace(given, decimal=given.decimal or "point")
    else:
        notation = replace(given, missing=about["notation"]["missing"])
    numbers = [column for column in columns if isinstance(column, Numbers)]
    habits = Habits(
        {column.name: column.decimal for column in numbers if column.decimal},
        {column.name: column.order for column in numbers if column.order},
        about.get("separator", ""),
    )
    parser = Parser(found, notation, setting, training=habits)

    def parsed(cells: pd.DataFrame) -> dict[str, Any]:
        return {each.name: each.parse(cells[each.name], parser) for each in columns}

    try:
        values = parsed(found.cells)
    except OddCellError:  # a footnote or a second header counts as an empty row, so none shifts
        examples = without_totals(found.filled_rows(), parser, origin, "Read as empty")
        values = parsed(examples.reindex(found.cells.index, fill_value=""))
    for column in columns:
        if isinstance(column, Text) and column.kind in ("categories", "codes"):
            _note_unseen(column, values[column.name])
    return NewRows(columns, values)


def _note_unseen(column: Text, cells: "pd.Series[str]") -> None:
    unseen = cells[~terms(cells, column.kind).isin([*column.values, ""])]
    if len(unseen):
        note(
            f"warning: {column.name!r} has categories that the model does not know in "
            f"{len(unseen):,} of {len(cells):,} rows, such as {unseen.iloc[0]!r}. "
            "They are read as none of its own."
        )
