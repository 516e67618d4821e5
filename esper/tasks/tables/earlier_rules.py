"""This module reads a table as Esper 0.2.0 did, so that a run which began then keeps its data.

Nothing here may change: a resumed run checks that every input is what it was.
"""

import io
import re
from collections.abc import Collection
from pathlib import Path

import pandas as pd

from esper.errors import ConfigError, note_left_out
from esper.files import read_text
from esper.tasks.tables.columns import MOST_WORDS, Text, TextKind, are_categories, fit_text, terms
from esper.tasks.tables.kinds import Parsed, Texts
from esper.tasks.tables.quantities import GAPS, ISO_DATE, Quantities, as_days, as_numbers
from esper.tasks.tables.reading import PARQUET, Table, as_cells, tidy, with_named_index

IDENTIFIER = r"(?i:(?:.*[ _.])?id|index)|.*[a-z]I[dD]|Unnamed: [\d.]+"


def read_table(path: Path, _known: Collection[str] = ()) -> Table:
    """Read a file whose first row names the columns, without empty rows and unnamed columns."""
    try:
        is_typed = path.suffix.lower() in PARQUET
        table = with_named_index(pd.read_parquet(path)) if is_typed else _read_text(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{path} is not the table that the run began on: {error}") from None
    cells = as_cells(table.loc[:, [bool(tidy(str(name))) for name in table]], path)
    return Table(cells[(cells != "").any(axis=1)])


def has_label(cells: "pd.Series[str]") -> "pd.Series[bool]":
    """Flag the rows whose label is neither empty nor, among numbers, a word for a gap."""
    present = ~cells.str.lower().isin(GAPS)
    return present if as_numbers(cells[present]).notna().all() else cells != ""


def parse_columns(cells: pd.DataFrame, categorical: Collection[str]) -> dict[str, Parsed]:
    """Parse each column that is no identifier as plain numbers, ISO dates or else text."""
    naming = [n for n in cells if cells[n].is_unique and re.fullmatch(IDENTIFIER, n)]
    note_left_out(naming, "it only names the rows")
    return {
        name: Texts(column, "categories") if name in categorical else _parsed(column)
        for name, column in cells.drop(columns=naming).items()
    }


def fit_any_text(cells: "pd.Series[str]", kind: TextKind | None) -> Text | None:
    """Return an encoder of categories, or else of words, which may be digits."""
    if kind or are_categories(terms(cells, "categories").value_counts()):
        return fit_text(cells, "categories")
    counts = terms(cells, "words", whole_words=False).value_counts()
    common = counts[counts > 1].sort_index().nlargest(MOST_WORDS)
    return Text(str(cells.name), sorted(common.index), "words") if len(common) else None


def _parsed(cells: "pd.Series[str]") -> Parsed:
    """Return quantities if every cell is one or is missing. Version 0.2.0 refused a near miss."""
    present = ~cells.str.lower().isin(GAPS)
    if present.any():
        if (numbers := as_numbers(cells))[present].notna().all():
            return Quantities(numbers, "numbers")
        days = as_days(cells.where(cells.str.fullmatch(ISO_DATE)), "ISO8601")
        if days[present].notna().all():
            return Quantities(days, "dates")
    return Texts(cells)


def _read_text(path: Path) -> pd.DataFrame:
    with io.StringIO(read_text(path, any_size=True)) as file:
        header = next(filter(str.strip, file), "")
        separator = max("\t" if path.suffix.lower() == ".tsv" else ",;\t|", key=header.count)
        file.seek(0)
        rows = pd.read_csv(file, sep=separator, header=None, dtype=str, na_filter=False)
    return rows.iloc[1:].set_axis(list(rows.iloc[0]), axis=1)
