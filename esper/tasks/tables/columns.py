"""This module encodes a table's columns as numeric model inputs, fitted on the training rows."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from esper.errors import ConfigError

MISSING = ("", "na", "n/a", "#n/a", "nan", "<na>", "null", "none", "?", "-", ".")  # among numbers
MOST_VALUES, MOST_WORDS, MOST_CATEGORIES = 100, 200, 1000  # inputs for one column
NUMBER_AS_WRITTEN = "[-+−(]?[$€£¥]?\\s?[-+]?\\d[\\d\\s.,'’\u00a0\u202f]*\\s?[%$€£)]?"  # noqa: RUF001
ISO_DATE = r"\d{4}-\d\d-\d\d(?:[ T]\d\d:.+)?"
DATE_AS_WRITTEN = (
    r"(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](?:\d\d?|[A-Za-z]{3})[-/. ]\d{4})(?:[ T].+)?"
)
IDENTIFIER = r"(?i:(?:.*[ _.])?id|index)|.*[a-z]I[dD]|Unnamed: [\d.]+"  # a column's name
HOW_TO_WRITE = {"numbers": "-1234.5", "dates": "2024-01-31"}
Quantity = Literal["numbers", "dates"]


@dataclass(frozen=True)
class Numbers:
    """This encoder standardises a column of numbers or dates, with 0 for a missing one."""

    name: str
    mean: float
    std: float
    marks_missing: bool
    kind: Quantity = "numbers"

    def encode(self, cells: "pd.Series[str]") -> NDArray[np.float32]:
        """Return the cells as standardised numbers, with a missing flag if `marks_missing`."""
        values = (quantities(cells, self.kind).to_numpy() - self.mean) / self.std
        inputs = [np.nan_to_num(values), np.isnan(values)]
        return np.stack(inputs[: 1 + self.marks_missing], axis=1, dtype=np.float32)


@dataclass(frozen=True)
class Text:
    """This encoder turns a column of text into one-hot categories or a bag of words."""

    name: str
    values: list[str]
    kind: Literal["categories", "words"]

    def encode(self, cells: "pd.Series[str]") -> NDArray[np.float32]:
        """Encode cells as 0/1 features, one for each known category or word."""
        terms = _terms(cells.reset_index(drop=True), self.kind)
        places = pd.Index(self.values).get_indexer(pd.Index(terms))
        inputs = np.zeros((len(cells), len(self.values)), np.float32)
        inputs[terms.index[places >= 0], places[places >= 0]] = 1
        return inputs


Column = Numbers | Text


def encode(columns: Sequence[Column], cells: pd.DataFrame) -> Tensor:
    """Encode a table's rows as a matrix of inputs."""
    parts = [column.encode(cells[column.name]) for column in columns]
    return torch.from_numpy(np.concatenate(parts, axis=1))


def as_numbers(cells: "pd.Series[str]") -> "pd.Series[float]":
    """Parse cells as numbers, with NaN for any that is not a finite number."""
    return pd.to_numeric(cells, errors="coerce").astype(float).replace([np.inf, -np.inf], np.nan)


def is_missing(cells: "pd.Series[str]") -> "pd.Series[bool]":
    """Flag the cells that stand for a missing number, such as `NA` or `?`."""
    return cells.str.lower().isin(MISSING)


def quantities(cells: "pd.Series[str]", kind: Quantity, remedy: str = "") -> "pd.Series[float]":
    """Return cells as numbers or days since 1970, with NaN if missing; raise on unparsable ones."""
    values = as_numbers(cells) if kind == "numbers" else _as_days(cells)
    for row, cell in cells[values.isna() & ~is_missing(cells)].items():
        raise ConfigError(
            f"The column {cells.name!r} holds {kind}, but row {row} has {cell!r}. "
            f"Write them as in {HOW_TO_WRITE[kind]}, and leave a missing one empty{remedy}."
        )
    return values


def _as_days(cells: "pd.Series[str]") -> "pd.Series[float]":
    plain = cells.where(cells.str.fullmatch(ISO_DATE))
    moments = pd.to_datetime(plain, format="ISO8601", utc=True, errors="coerce")
    return (moments - pd.Timestamp(0, tz="UTC", unit="s")) / pd.Timedelta(days=1)


def kind_of_quantity(cells: "pd.Series[str]") -> Quantity | None:
    """Return "numbers" or "dates" if nine in ten cells look like those, or else None."""
    present = cells[~is_missing(cells)]
    if present.empty:
        return None
    if present.str.fullmatch(DATE_AS_WRITTEN).mean() >= 0.9:
        return "dates"
    unusual = present[~present.str.fullmatch(NUMBER_AS_WRITTEN)]  # matching is faster than parsing
    numbers = len(present) - as_numbers(unusual).isna().sum()
    return "numbers" if numbers / len(present) >= 0.9 else None


def is_identifier(cells: "pd.Series[str]") -> bool:
    """Return whether a column only identifies rows, and so could leak a sorted label."""
    return cells.is_unique and bool(re.fullmatch(IDENTIFIER, str(cells.name)))


def fit_numbers(values: "pd.Series[float]", kind: Quantity) -> Numbers | None:
    """Return a standardising encoder for a column of numbers or dates, or None if constant."""
    if values.nunique(dropna=False) < 2:
        return None
    mean, std = float(values.mean()), float(values.std(ddof=0)) or 1.0
    return Numbers(str(values.name), mean, std, bool(values.isna().any()), kind)


def fit_text(cells: "pd.Series[str]", are_categories: bool) -> Text | None:
    """Return a one-hot or bag-of-words encoder for a text column, or None if uninformative."""
    name = str(cells.name)
    counts = _terms(cells, "categories").value_counts()
    if are_categories or (len(counts) <= MOST_VALUES and counts.median() > 1):
        common = counts.sort_index().nlargest(MOST_CATEGORIES)
        return Text(name, sorted(common.index), "categories") if len(common) > 1 else None
    counts = _terms(cells, "words").value_counts()
    common = counts[counts > 1].sort_index().nlargest(MOST_WORDS)
    return Text(name, sorted(common.index), "words") if len(common) else None


def _terms(cells: "pd.Series[str]", kind: str) -> "pd.Series[str]":
    lower = cells.str.normalize("NFKC").str.lower()
    if kind == "words":
        return lower.str.findall(r"\w+").explode().dropna()
    return lower.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)  # pandas writes 3.0 beside a gap
