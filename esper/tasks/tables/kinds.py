"""This module decides whether a table's column holds numbers, dates, times, codes or text."""

import re
from dataclasses import dataclass

import pandas as pd

from esper.errors import a_few, note
from esper.tasks.split_names import words_in
from esper.tasks.tables.columns import TAG, TextKind, are_categories
from esper.tasks.tables.dates import read_moment
from esper.tasks.tables.quantities import (
    GAPS,
    OddCellError,
    Parser,
    Quantities,
    as_numbers,
    likely_kind,
)

PLAIN_NUMBER = r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:e[-+][0-9]+)?"
CODE = r"\d+(?:[- ]\d{3,4}|\.0)?"
POSTAL = (  # in a column's name
    r"\b(?:zip|(?:zip|pin|post|postal) ?(?:code|cd)s?|postal|postleitzahl|postnummer|postnr"
    r"|plz|cep)\d*\b|郵便番号|邮编|邮政编码|우편번호"
)
TAGS = rf"\[\s*(?:{TAG},?\s*)*\]"  # a list, as Python, NumPy or JSON writes it
MOST_NUMBERED_CATEGORIES = 20  # such as 1, 2 and 3 beside `more`
NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Texts:
    """This is a column that holds no quantities. Without a `kind`, the training rows decide it."""

    values: "pd.Series[str]"
    kind: TextKind | None = None


Parsed = Quantities | Texts


def parse_column(cells: "pd.Series[str]", parser: Parser, is_numeric: bool) -> Parsed:
    """Parse a column by what most of its cells hold, or as a quantity if `is_numeric`."""
    if cells.str.fullmatch(PLAIN_NUMBER).all() and (is_numeric or not _may_be_no_number(cells)):
        return parser.numbers(cells)  # the usual case, quickly
    missing = parser.is_missing(cells)
    present, name = cells[~missing], str(cells.name)
    kind, share = likely_kind(present)
    if is_numeric and as_numbers(present).notna().all():
        kind = "numbers"  # even if they look like dates
    if not is_numeric:
        if kind != "dates" and _are_codes(present):
            note(
                f"{name!r} is read as codes, such as {present.min()!r}. "
                "If it is a quantity, name it in task.numeric."
            )
            return Texts(cells, "codes")
        if not kind:
            are_tags = len(present) and present.str.fullmatch(TAGS).all()
            return Texts(cells, "tags" if are_tags else None)
    try:
        parsed = parser.quantities(cells, kind)
    except OddCellError:
        if is_numeric or (kind != "numbers" and share >= NEARLY_ALL) or not _are_levels(present):
            raise
        return Texts(cells)
    if words := [repr(cell) for cell in cells[missing].unique() if cell.lower() not in GAPS]:
        note(f"Read as missing in {name!r}: {a_few(words, 5)}")
    return parsed


def _may_be_no_number(plain: "pd.Series[str]") -> bool:
    return _is_postal(plain) or bool(read_moment(plain.iloc[0]))


def _are_codes(present: "pd.Series[str]") -> bool:
    """Return whether cells are digits that name something, as zip codes do."""
    if present.empty or not (_is_postal(present) or present.str.match(r"0\d").any()):
        return False
    return bool(present.str.fullmatch(CODE).all())


def _is_postal(cells: "pd.Series[str]") -> bool:
    return bool(re.search(POSTAL, " ".join(words_in(str(cells.name)))))


def _are_levels(present: "pd.Series[str]") -> bool:
    """Return whether cells that resemble quantities are a few categories, as `2` and `3+` are."""
    counts = present.value_counts()
    plain = counts[as_numbers(counts.index.to_series()).notna()]
    is_mixed = len(plain) <= MOST_NUMBERED_CATEGORIES and plain.sum() < NEARLY_ALL * len(present)
    return is_mixed and are_categories(counts)
