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
from esper.tasks.tables.quantities import Quantities, as_numbers, sample

IDENTIFIER = r"(?i:(?:.*[ _.-])?(?:id|uuid|guid)|index)|.*[a-z]I[dD]|Unnamed: 0[.\d]*"  # a name
SERIAL = r"(?i:.*id|idx|#|(?:.*[ _.-])?(?:no|nr|num|number|key)\.?|(?:row|serial|record).*)"
KEY = r"(?a)(?=.*[A-Za-z])(?=.*\d)(?:[A-Z]:)?[\w./\\@-]+"  # a cell
FEWEST_ROWS = 20  # with fewer, a real quantity can look like a counter or a copy by chance
NEARLY_ALL, SAMPLE, NAMES_SHOWN = 0.98, 2000, 12
TO_KEEP = "To use one, name it in task.numeric or task.categorical."


def without_leaks(
    columns: Mapping[str, Parsed], labels: NDArray[Any], are_classes: bool, kept: Collection[str]
) -> dict[str, Parsed]:
    """Return the columns without row numbers and copies of the label, unless they are `kept`."""
    suspects = {name: column for name, column in columns.items() if name not in kept}
    numbering = [name for name, column in suspects.items() if _names_the_rows(column)]
    rows = np.random.default_rng(0).permutation(len(labels))[:SAMPLE]
    copies = [
        name
        for name, column in suspects.items()
        if name not in numbering and _repeats_label(column, rows, labels[rows], are_classes)
    ]
    for names, reason in ((numbering, "only names the rows"), (copies, "repeats the label")):
        if names:
            note(f"Left out, as it {reason}: {a_few(names, NAMES_SHOWN)}. {TO_KEEP}")
    left = {name: each for name, each in columns.items() if name not in (*numbering, *copies)}
    if _is_sorted(labels, are_classes):
        for name in (name for name in left if name in suspects and _only_rises(left[name])):
            raise ConfigError(
                f"The table is sorted by its label, and {name!r} runs in the same order from "
                f"{left[name].values.iloc[0]:.0f} to {left[name].values.iloc[-1]:.0f}, as a row "
                "number would. Name it in task.drop, or in task.numeric if it is a measurement."
            )
    return left


def row_keys(columns: Mapping[str, Parsed]) -> tuple[NDArray[np.uint64], bool]:
    """Return a hash of each row's inputs, and whether rows with the same hash are copies.

    They are not if the columns have so few values that rows are bound to repeat.
    """
    table = pd.DataFrame({name: _comparable(column).array for name, column in columns.items()})
    combinations = math.prod(table.nunique(dropna=False).tolist())
    return pd.util.hash_pandas_object(table, index=False).to_numpy(), combinations > len(table)


def _comparable(column: Parsed) -> "pd.Series[Any]":
    if isinstance(column, Texts):
        return terms(column.values, column.kind or "categories")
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
    return bool(np.mean([bool(re.fullmatch(KEY, cell)) for cell in cells]) >= NEARLY_ALL)


def _only_rises(column: Parsed) -> bool:
    numbers = _whole_numbers(column)
    return numbers is not None and abs(np.sign(np.diff(numbers)).mean()) >= NEARLY_ALL


def _is_sorted(labels: NDArray[Any], are_classes: bool) -> bool:
    steps = np.diff(labels)
    if are_classes:
        return bool(np.count_nonzero(steps) < 3 * len(np.unique(labels)))  # once in each split
    return bool((steps >= 0).all() or (steps <= 0).all())


def _repeats_label(
    column: Parsed, rows: NDArray[np.int64], labels: NDArray[Any], are_classes: bool
) -> bool:
    """Return whether, in some rows, a column is the label under other names or on another scale."""
    values = column.values.array[rows].to_numpy()
    present = values != "" if isinstance(column, Texts) else ~np.isnan(values)
    values, labels = values[present], labels[present]
    if len(labels) < FEWEST_ROWS or np.ptp(labels) == 0 or (values == values[0]).all():
        return False
    if not are_classes:
        if isinstance(column, Texts):
            return False
        ranks = (pd.Series(each).rank().to_numpy() for each in (values, labels))
        return bool(abs(np.corrcoef(*ranks)[0, 1]) > 0.9999)
    places, classes = pd.factorize(values)[0], pd.factorize(labels)[0]
    counts = np.zeros((places.max() + 1, classes.max() + 1), np.int32)
    np.add.at(counts, (places, classes), 1)
    misses = len(labels) - min(counts.max(0).sum(), counts.max(1).sum())
    return bool(misses <= (1 - NEARLY_ALL) * (len(labels) - counts.sum(0).max()))
