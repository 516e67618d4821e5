"""This module finds the rows of a table that sum up the others, and so are no examples."""

import re

import numpy as np
import pandas as pd

from esper.errors import ConfigError, a_few, note
from esper.tasks.tables.quantities import Parser, likely_kind

TOTAL = "totals?|sum|summe|gesamt|totaal|totale|合计|合計"
STATISTIC = r"average|avg|mean|median|m(?:in|ax)(?:imum)?|count|sd|std?\.? ?(?:dev)?"
SUMMARY = rf"(?i)(?:grand )?(?:{TOTAL}|{STATISTIC})\.?:?"
SUBTOTAL = rf"(?i)(?:^|[ -]|sub|zwischen)(?:{TOTAL}|ergebnis|小计|小計)(?:$|[ :])"
LEVELS = 1, 2, 3  # how often totals may count each row, as subtotals and a grand total do twice


def without_totals(
    cells: pd.DataFrame, parser: Parser, source: object, fate: str = "Left out"
) -> pd.DataFrame:
    """Return a table without its totals, a row of units, or statistics and footnotes at its end."""
    rest = cells.iloc[1:] if len(cells) > 3 and _begins_with_units(cells, parser) else cells
    while len(rest) > 3 and _ends_in_summary(rest, parser):
        rest = rest.iloc[:-1]
    for name in cells.columns[:3]:
        if (marked := rest[name].str.contains(SUBTOTAL)).any():
            rest = rest[~marked] if any(_add_up(rest, marked, parser)) else rest
    if rows := list(cells.index.difference(rest.index)):
        note(f"{fate}, as totals, units or footnotes: row {a_few(rows, 5)} of {source}")
    return rest


def _begins_with_units(cells: pd.DataFrame, parser: Parser) -> bool:
    """Return whether the first row has words over most columns of numbers, and no number."""
    first = cells.iloc[0]
    if first.str.match(r"[-+.]?\d").any():
        return False
    numeric = first[[likely_kind(own.iloc[1:20])[0] == "numbers" for _, own in cells.items()]]
    words = (~parser.is_missing(numeric)).sum()
    return bool(words >= 2 and 2 * words >= len(numeric))


def _ends_in_summary(cells: pd.DataFrame, parser: Parser) -> bool:
    last = cells.iloc[-1]
    filled = last[last != ""]
    if filled.empty:
        return False
    first, text = filled.index[0], filled.iloc[0]
    is_unique = (cells[first] == text).sum() == 1
    is_footnote = len(last) > 2 and list(filled.index) == [cells.columns[0]] and " " in text
    if is_unique and (re.fullmatch(SUMMARY, text) or is_footnote):
        return True
    sums = _add_up(cells, pd.Series(np.arange(len(cells)) == len(cells) - 1), parser)
    return any(sums) and False not in sums


def _add_up(cells: pd.DataFrame, marked: "pd.Series[bool]", parser: Parser) -> list[bool | None]:
    """Return for each column with numbers in the marked rows whether they total the other rows.

    The answer is None where they do, but are so small that it may be by chance.
    """
    mask, answers = marked.to_numpy(bool), list[bool | None]()
    for name, own in cells[mask].items():
        if likely_kind(own)[0] != "numbers":
            continue
        try:
            values = parser.numbers(cells[name]).values.to_numpy()
        except ConfigError:  # it is reported when the column is parsed for use
            continue
        totals, others = np.nan_to_num(values[mask]), np.nan_to_num(values[~mask])
        sums = others.sum() * np.array(LEVELS[: len(totals)])
        is_clear = abs(totals).max() > 2 * abs(others).max(initial=0)
        answers.append(
            bool(np.isclose(totals.sum(), sums, rtol=1e-3).any()) and (bool(is_clear) or None)
        )
    return answers
