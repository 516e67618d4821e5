"""This module reads a CSV, TSV or Parquet file as cells of text."""

import unicodedata
from pathlib import Path

import pandas as pd

from esper.errors import ConfigError
from esper.files import open_text

PARQUET = (".parquet", ".pq")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *PARQUET)


def read_table(path: Path) -> pd.DataFrame:
    """Read a table as stripped text, with "" for an empty cell and rows numbered from 1."""
    if path.suffix.lower() not in SUFFIXES:
        raise ConfigError(f"{path} is no .csv, .tsv or .parquet file. Save it as one.")
    try:
        table = _read_parquet(path) if path.suffix.lower() in PARQUET else _read_text(path)
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"{path} is not a table with its columns' names in the first row: {str(error).strip()}"
        ) from None
    table.columns = pd.Index([tidy(str(name)) for name in table.columns])
    table = table.loc[:, table.columns != ""]  # the rows' numbers, as pandas and R write them
    if len(repeated := table.columns[table.columns.duplicated()]):
        raise ConfigError(f"{path} has two columns that are named {repeated[0]!r}.")
    cells = table.astype("string").fillna("").set_axis(range(1, len(table) + 1))
    cells = cells.apply(lambda column: column.str.strip().str.normalize("NFC"))
    return cells[(cells != "").any(axis=1)]


def tidy(name: str) -> str:
    """Return a column's name without surrounding spaces, and with its Unicode normalised."""
    return unicodedata.normalize("NFC", name.strip())


def _read_parquet(path: Path) -> pd.DataFrame:
    """Read a Parquet file, and turn a named index into a column, as a CSV would have it."""
    table = pd.read_parquet(path)
    return table.reset_index([name for name in table.index.names if name and name not in table])


def _read_text(path: Path) -> pd.DataFrame:
    with open_text(path) as file:
        names = next(filter(str.strip, file), "")
        separator = max("\t" if path.suffix.lower() == ".tsv" else ",;\t|", key=names.count)
        file.seek(0)
        # As a header, a repeated name would be changed, and a row that is too long be shifted.
        rows = pd.read_csv(file, sep=separator, header=None, dtype=str, na_filter=False)
    return rows.iloc[1:].set_axis(list(rows.iloc[0]), axis=1)
