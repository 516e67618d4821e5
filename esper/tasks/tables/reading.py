"""This module reads a CSV, TSV, Excel or Parquet file, or a DataFrame, as cells of text."""

import csv
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api.types import infer_dtype

from esper.errors import ConfigError
from esper.tasks.tables.delimited import read_delimited
from esper.tasks.tables.workbooks import read_workbook

PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *PARQUET)
PACKED = (*WORKBOOKS, ".gz")
UNNAMED = "Unnamed: "  # with its position, the name of a column that has none, as in pandas


class Table(NamedTuple):
    """This holds a table's cells as stripped text, with "" for an empty one and rows from 1."""

    cells: pd.DataFrame
    separator: str = ""  # between the cells, if they came from a text file
    typed: frozenset[str] = frozenset()  # the columns that store numbers as such, and not as text

    def is_typed(self, name: str) -> bool:
        """Tell whether a point in a column is a decimal mark in every country."""
        return name.casefold() in self.typed

    def filled_rows(self) -> pd.DataFrame:
        """Return the rows that are neither empty nor a repeat of the header."""
        cells = self.cells
        return cells[((cells != "") & (cells != list(cells.columns))).any(axis=1)]


def read_table(path: Path, known: Collection[str] = ()) -> Table:
    """Read a table's file. Column names that are `known` help to find its header and its sheet."""
    suffix = path.suffix.lower()
    if suffix not in (*SUFFIXES, *PACKED):
        raise ConfigError(f"{path} is no .csv, .tsv, .xlsx or .parquet file. Save it as one.")
    try:
        if suffix in PARQUET:
            return from_frame(pd.read_parquet(path), known, str(path))
        if suffix in WORKBOOKS:
            (rows, typed), separator = read_workbook(path, known), ""
        else:
            (rows, separator), typed = read_delimited(path, known), []
    except ConfigError:
        raise
    except (OSError, EOFError, ValueError, csv.Error, zlib.error) as error:
        raise ConfigError(
            f"{path} is not a table with a row that names its columns: {str(error).strip()}"
        ) from None
    cells = as_cells(rows.iloc[1:].set_axis(list(rows.iloc[0]), axis=1), path, known)
    return Table(cells, separator, _folded(typed))


def from_frame(frame: pd.DataFrame, known: Collection[str], source: str) -> Table:
    """Convert a DataFrame to a table, in which a named index is a column.

    Records, and equally long lists of numbers, get a column for each part unless they are `known`.
    """
    frame = with_named_index(frame)
    columns = frame.reset_index(drop=True).items()
    parts = [part for name, column in columns for part in _unpacked(column, str(name), known)]
    typed = _folded(part.name for part in parts if infer_dtype(part) != "string")
    return Table(as_cells(pd.concat(parts, axis=1) if parts else frame, source, known), "", typed)


def with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """Return a DataFrame in which each level of the index that has a name is a column."""
    return frame.reset_index([name for name in frame.index.names if name and name not in frame])


def tidy(name: str) -> str:
    """Return a column's name without surrounding spaces, and with its Unicode normalised."""
    return unicodedata.normalize("NFC", name.strip())


def as_cells(table: pd.DataFrame, source: Path | str, known: Collection[str] = ()) -> pd.DataFrame:
    """Return a table as text. A name that differs from a `known` one only in case becomes that."""
    columns = {}
    for place, (written, column) in enumerate(table.items()):
        cells, name = column.astype("string").fillna("").str.strip(), tidy(str(written))
        if not name and (cells == "").all():
            continue
        if (name := name or f"{UNNAMED}{place}") in columns:
            raise ConfigError(f"{source} has two columns that are named {name!r}.")
        is_ascii = not cells.str.contains(r"[^\x00-\x7f]").any()  # faster than normalising
        columns[name] = (cells if is_ascii else cells.str.normalize("NFC")).array
    for name in set(known) - columns.keys():
        alike = [each for each in columns if each.casefold() == name.casefold()]
        if len(alike) == 1 and alike[0] not in known:
            columns = {name if each in alike else each: cells for each, cells in columns.items()}
    return pd.DataFrame(columns, index=range(1, len(table) + 1))


def _folded(names: Iterable[str]) -> frozenset[str]:
    return frozenset(tidy(name).casefold() for name in names)


def _unpacked(column: "pd.Series[Any]", name: str, known: Collection[str]) -> Iterator[Any]:
    """Yield a column, or else a column for each field of its records or entry of its lists."""
    present = column.dropna() if column.dtype == object and tidy(name) not in known else column[:0]
    if present.empty:
        yield column.rename(name)
    elif all(isinstance(each, dict) for each in present) or _are_vectors(present):
        parts = pd.DataFrame(present.tolist(), index=present.index).reindex(column.index)
        for key, part in parts.items():
            yield from _unpacked(part, f"{name}.{key}", known)
    else:
        yield column.map(_decoded).rename(name)


def _are_vectors(values: "pd.Series[Any]") -> bool:
    if not all(isinstance(each, list | tuple | np.ndarray) for each in values):
        return False
    first = values.iloc[0]
    return set(map(len, values)) == {len(first)} and len(first) > 0 and isinstance(first[0], Real)


def _decoded(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
