"""This module finds the rows of a table that sum up the others, and so are no examples."""

import re

import numpy as np
import pandas as pd

from esper.errors import ConfigError, a_few, note
from esper.tasks.tables.quantities import Parser, likely_kind

SUMMARY = r"(?i)(?:grand )?(?:totals?|sum|average|mean|summe|gesamt|totaal|totale|合计|合計):?"
SUBTOTAL = r"sub[- ]?total\b"


def without_totals(cells: pd.DataFrame, parser: Parser, source: object) -> pd.DataFrame:
    """Return a table without its subtotals, or the totals and footnotes at its end."""
    rest = cells
    while len(rest) > 3 and _ends_in_summary(rest, parser):
        rest = rest.iloc[:-1]
    for name in cells.columns[:2]:
        if (marked := rest[name].str.match(SUBTOTAL, case=False)).any():
            rest = rest[~marked] if _add_up(rest, marked, parser) else rest
    if rows := list(cells.index.difference(rest.index)):
        note(f"Left out, as totals or footnotes: row {a_few(rows, 5)} of {source}")
    return rest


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
    return _add_up(cells, pd.Series(np.arange(len(cells)) == len(cells) - 1), parser)


def _add_up(cells: pd.DataFrame, marked: "pd.Series[bool]", parser: Parser) -> bool:
    """Return whether the marked rows have numbers, and each column's sum to that of the others."""
    mask, is_shown = marked.to_numpy(bool), False
    for name, own in cells[mask].items():
        if likely_kind(own)[0] != "numbers":
            continue
        try:
            values = parser.numbers(cells[name]).values.to_numpy()
        except ConfigError:  # it is reported when the column is parsed for use
            continue
        total, others = np.nansum(values[mask]), np.nan_to_num(values[~mask])
        if not np.isclose(total, others.sum(), rtol=1e-3):
            return False
        is_shown |= abs(total) > 2 * abs(others).max(initial=0)
    return is_shown
