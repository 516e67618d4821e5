"""This module finds the columns of a table that are its label in another form."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from esper.errors import note
from esper.tasks.split_names import words_in
from esper.tasks.tables.kinds import Parsed, Texts

FEWEST_ROWS = 20  # with fewer, a real quantity can look like a counter or a copy by chance
NEARLY_ALL, SAMPLE = 0.98, 2000
ROWS_FOR_A_VALUE = 5  # with fewer, a column determines any label by chance


def copies_of_label(
    columns: Mapping[str, Parsed], labels: "pd.Series[Any]", are_classes: bool
) -> list[str]:
    """Return the columns that repeat the label: renamed, rescaled, rounded, one-hot or regrouped.

    A real input can also determine the label, or mark one class. So a column that only does that
    is a copy if it is named after the label or a class, and otherwise gets a warning.
    """
    rows = np.random.default_rng(0).permutation(len(labels))[:SAMPLE]
    names = [str(labels.name), *(labels.unique() if are_classes else ())]
    phrases = {" ".join(words_in(name)) for name in names if not name.isdigit()}
    chosen = labels.iloc[rows].to_numpy()
    chosen = pd.factorize(chosen)[0] if are_classes else chosen
    copies, flags = [], {}
    for name, column in columns.items():
        values, own = _beside(column, rows, chosen)
        if len(own) < FEWEST_ROWS or np.ptp(own) == 0 or (values == values[0]).all():
            continue
        is_text = isinstance(column, Texts)
        is_named = any(f" {each} " in f" {' '.join(words_in(name))} " for each in phrases)
        if not (are_classes or is_text):
            copies += [name] * _is_rescaled(values, own, is_named)
            continue
        if is_text and not _has_few(values):  # names such as `example.org/cats?n=1` then repeat
            values = np.array(
                [cell if " " in cell else re.sub(r"\d", "", cell) for cell in values], object
            )
        if not (_has_few(values) and (are_classes or _has_few(own))):
            continue
        counts = _cross_counts(values, own)
        gives, follows = _determines(counts), _determines(counts.T)
        if (gives and follows) or (is_named and (gives or follows)):
            copies.append(name)
        elif follows and len(counts) == 2:
            flags[name] = own[values == values[0]], own[values != values[0]]
        elif gives and is_text:
            note(
                f"warning: {name!r} alone gives the label. "
                "If it is not known before the outcome, name it in task.drop."
            )
    return copies + _one_hot(flags, len(np.unique(chosen)))


def _beside(
    column: Parsed, rows: NDArray[np.int64], labels: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return a column's values in some rows, and their labels, without the gaps."""
    values = column.values.array[rows].to_numpy()
    present = values != "" if isinstance(column, Texts) else ~np.isnan(values)
    return values[present], labels[present]


def _has_few(values: NDArray[Any]) -> bool:
    return 1 < len(pd.unique(values)) <= len(values) / ROWS_FOR_A_VALUE


def _cross_counts(first: NDArray[Any], second: NDArray[Any]) -> NDArray[np.int32]:
    """Count the rows with each pair of values."""
    places = pd.factorize(first)[0], pd.factorize(second)[0]
    counts = np.zeros([each.max() + 1 for each in places], np.int32)
    np.add.at(counts, places, 1)
    return counts


def _determines(counts: NDArray[np.int32]) -> bool:
    """Tell whether a count's row gives its column, with few of the misses of a blind guess."""
    misses, blind_misses = counts.sum() - counts.max(1).sum(), counts.sum() - counts.sum(0).max()
    return bool(misses <= (1 - NEARLY_ALL) * blind_misses)


def _is_rescaled(values: NDArray[Any], labels: NDArray[Any], is_named: bool) -> bool:
    """Tell whether numbers are a quantity on another scale, rounded, or cut into named bands."""
    ranks = (pd.Series(each).rank().to_numpy() for each in (values, labels))
    if abs(np.corrcoef(*ranks)[0, 1]) > 0.9999:
        return True
    steps = np.diff(values[np.lexsort((values, labels))])
    is_rounded = np.abs(values - labels).max() < np.abs(steps[steps != 0]).min()
    return bool((steps >= 0).all() and (is_named or is_rounded))


def _one_hot(flags: Mapping[str, tuple[NDArray[Any], ...]], classes: int) -> list[str]:
    """Return the flags that each mark a class, if all classes, or all but one, have such a flag."""
    sides = {name: min(map(np.unique, both), key=len) for name, both in flags.items()}
    marked = {name: side[0] for name, side in sides.items() if len(side) == 1}
    return list(marked) if len(set(marked.values())) >= classes - 1 else []
