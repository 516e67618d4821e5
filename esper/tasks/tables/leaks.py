"""This module finds the columns that would give a table's label away, and the rows that repeat."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from esper.errors import ConfigError, a_few, note
from esper.tasks.tables.columns import terms
from esper.tasks.tables.kinds import Parsed, Texts
from esper.tasks.tables.label_copies import FEWEST_ROWS, NEARLY_ALL, copies_of_label
from esper.tasks.tables.quantities import Quantities, as_numbers, sample

IDENTIFIER = r"(?i:(?:.*[ _.-])?(?:id|uuid|guid)|index)|.*[a-z]I[dD]|Unnamed: 0[.\d]*"  # a name
SERIAL = r"(?i:.*id|idx|#|(?:.*[ _.-])?(?:no|nr|num|number|key)\.?|(?:row|serial|record).*)"
KEY = r"(?a)(?=.*[A-Za-z])(?=.*\d)(?:[A-Z]:)?[\w./\\@-]+"  # a cell
FILE = r"(?i).+\.(?:jpe?g|png|bmp|gif|tiff?|webp|dcm|wav|mp[34]|flac|txt|pdf|npy)"
NAMES_SHOWN = 12
TO_KEEP = "To use one, name it in task.numeric or task.categorical."


def without_leaks(
    columns: Mapping[str, Parsed],
    cells: pd.DataFrame,
    labels: "pd.Series[Any]",
    kept: Collection[str],
) -> dict[str, Parsed]:
    """Return the columns without row numbers and copies of the label, unless they are `kept`."""
    are_classes = labels.dtype == "category"
    suspects = {name: column for name, column in columns.items() if name not in kept}
    numbering = [name for name, column in suspects.items() if _names_the_rows(column)]
    others = {name: column for name, column in suspects.items() if name not in numbering}
    copies = copies_of_label(others, labels, are_classes)
    for names, reason in ((numbering, "only names the rows"), (copies, "repeats the label")):
        if names:
            note(f"Left out, as it {reason}: {a_few(names, NAMES_SHOWN)}. {TO_KEEP}")
    if _is_sorted(labels, are_classes):
        for name in (name for name in others if name not in copies and _only_rises(others[name])):
            raise ConfigError(
                f"The table is sorted by its label, and {name!r} runs in the same order from "
                f"{cells[name].iloc[0]} to {cells[name].iloc[-1]}, as a row "
                "number would. Name it in task.drop, or in task.numeric if it is a measurement."
            )
    return {name: each for name, each in columns.items() if name not in (*numbering, *copies)}


def row_keys(columns: Mapping[str, Parsed]) -> tuple[NDArray[np.uint64], bool]:
    """Return a hash of each row's inputs, and whether rows with the same hash are copies.

    They are not if the columns have so few values that rows are bound to repeat.
    """
    table = pd.DataFrame({name: _comparable(column).array for name, column in columns.items()})
    combinations = math.prod(table.nunique(dropna=False).tolist())
    return pd.util.hash_pandas_object(table, index=False).to_numpy(), combinations > len(table)


def _comparable(column: Parsed) -> "pd.Series[Any]":
    if isinstance(column, Texts):
        return terms(column.values, "codes" if column.kind == "codes" else "categories")
    return column.values


def _whole_numbers(column: Parsed) -> NDArray[np.float64] | None:
    """Return a column's values without its gaps, if they are whole numbers with no unit."""
    if isinstance(column, Quantities) and column.kind == "numbers" and not column.unit:
        values = column.values.to_numpy()
    elif column.kind == "codes":
        values = as_numbers(column.values).to_numpy()
    else:
        return None
    present: NDArray[np.float64] = values[~np.isnan(values)]
    return None if len(present) < FEWEST_ROWS or (present % 1).any() else present


def _names_the_rows(column: Parsed) -> bool:
    """Return whether a column is an identifier or a row number, by its name or its values."""
    name, values = str(column.values.name), column.values
    if re.fullmatch(IDENTIFIER, name) and 2 * values.nunique() >= len(values):
        return True
    if (numbers := _whole_numbers(column)) is None:
        return isinstance(column, Texts) and _are_keys(sample(values))
    distinct, steps = len(pd.unique(numbers)), np.diff(numbers)
    # It may start again in each file, but not as often as an hour or a day of the year does.
    if max((steps == 1).mean(), (steps == -1).mean()) >= 0.9 and 4 * distinct >= len(numbers):
        return True
    is_dense = np.ptp(numbers) < 2 * distinct  # as row numbers are, even after a shuffle
    return distinct >= NEARLY_ALL * len(numbers) and bool(is_dense or re.fullmatch(SERIAL, name))


def _are_keys(cells: "pd.Series[str]") -> bool:
    """Return whether each cell is a name of its own, as a UUID is, or `cats/1.jpg`."""
    if cells.nunique() < NEARLY_ALL * max(len(cells), FEWEST_ROWS):
        return False
    found = [bool(re.fullmatch(KEY, cell) or re.fullmatch(FILE, cell)) for cell in cells]
    return bool(np.mean(found) >= NEARLY_ALL)


def _only_rises(column: Parsed) -> bool:
    """Return whether whole numbers or dates often change, and nearly always in one direction."""
    numbers = column.values.dropna() if column.kind == "dates" else _whole_numbers(column)
    steps = np.diff(() if numbers is None else numbers)
    changes = np.sign(steps[steps != 0])
    return len(changes) >= FEWEST_ROWS - 1 and bool(abs(changes.mean()) >= NEARLY_ALL)


def _is_sorted(labels: "pd.Series[Any]", are_classes: bool) -> bool:
    steps = np.diff(labels.cat.codes if are_classes else labels)
    if are_classes:
        return bool(np.count_nonzero(steps) < 3 * labels.nunique())  # once in each split
    return bool((steps >= 0).all() or (steps <= 0).all())
