"""This module encodes a table's columns as numeric model inputs, fitted on the training rows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from esper.errors import ConfigError
from esper.machine import free_memory, gigabytes
from esper.tasks.tables.quantities import Kind, Parser, Quantities, where

MOST_VALUES, MOST_WORDS, MOST_CATEGORIES = 100, 200, 1000  # inputs for one column
BETWEEN_WORDS = r"[^\pL\pM\pN_\x{200c}\x{200d}]+"  # marks and joiners belong to their word
UNSPACED = "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]+"  # Thai, kana and the like
TAG = r"""(?:'[^']*'|"[^"]*")"""
FEW_FORMS, NEARLY_ALL = 3, 0.9
TextKind = Literal["categories", "codes", "tags", "words"]


@dataclass(frozen=True)
class Numbers:
    """This encoder standardises a column of numbers, dates or times, with 0 for a missing one."""

    name: str
    mean: float
    std: float
    marks_missing: bool
    kind: Kind = "numbers"
    unit: str = ""
    decimal: str | None = None
    order: str | None = None

    @property
    def width(self) -> int:
        """Return the number of inputs that the column becomes."""
        return 1 + self.marks_missing

    def parse(self, cells: "pd.Series[str]", parser: Parser) -> "pd.Series[float]":
        """Return the values of new cells, which must be of the kind and unit of training's."""
        if self.kind == "dates":
            return parser.dates(cells).values
        if self.kind == "times":
            return parser.times(cells, self.unit).values
        return parser.numbers(cells, self.unit).values

    def write(self, values: "pd.Series[float]", inputs: NDArray[np.float32]) -> None:
        """Fill `inputs` with the standardised values, and a missing flag if `marks_missing`."""
        scaled = (values.to_numpy() - self.mean) / self.std
        inputs[:, 0], inputs[:, 1:] = np.nan_to_num(scaled), np.isnan(scaled)[:, None]


@dataclass(frozen=True)
class Text:
    """This encoder turns a column of text into one-hot categories or a bag of words."""

    name: str
    values: list[str]
    kind: TextKind
    whole_words: bool = False  # format 1 of `inputs.json` ends a word at a combining mark

    @property
    def width(self) -> int:
        """Return the number of inputs that the column becomes."""
        return len(self.values)

    def parse(self, cells: "pd.Series[str]", parser: Parser) -> "pd.Series[str]":
        """Return new cells as they are."""
        return cells

    def write(self, cells: "pd.Series[str]", inputs: NDArray[np.float32]) -> None:
        """Set to 1 each of the zeroed `inputs` whose category or word a cell has."""
        found = terms(cells.reset_index(drop=True), self.kind, self.whole_words)
        places = pd.Index(self.values).get_indexer(pd.Index(found))
        inputs[found.index[places >= 0], places[places >= 0]] = 1


Column = Numbers | Text


def encode(columns: Sequence[Column], values: Mapping[str, Any], rows: Any) -> Tensor:
    """Encode some `rows` of a table, given each column's parsed values, as a matrix of inputs."""
    chosen = [values[column.name].iloc[rows] for column in columns]
    ends = np.cumsum([column.width for column in columns])
    inputs = np.zeros((len(chosen[0]), ends[-1]), np.float32)
    for column, own, end in zip(columns, chosen, ends, strict=True):
        column.write(own, inputs[:, end - column.width : end])
    return torch.from_numpy(inputs)


def check_memory(columns: Sequence[Column], rows: int, remedy: str) -> None:
    """Raise a `ConfigError` if that many rows would not fit in memory once they are encoded."""
    width, widest = sum(each.width for each in columns), max(columns, key=lambda each: each.width)
    if (size := 4 * rows * width) > (free := free_memory()):
        raise ConfigError(
            f"The table is too large for memory: {rows:,} rows of {width:,} inputs take "
            f"{gigabytes(size)}, and {gigabytes(free)} are free. The widest column is "
            f"{widest.name!r}, with {widest.width:,}. {remedy}."
        )


def fit_numbers(column: Quantities, training: NDArray[np.bool_]) -> Numbers | None:
    """Return a standardising encoder for a column of numbers or dates, or None if constant."""
    values = column.values[training]
    if values.nunique(dropna=False) < 2:
        return None
    mean, std = float(values.mean()), float(values.std(ddof=0)) or 1.0
    about = bool(values.isna().any()), column.kind, column.unit, column.decimal, column.order
    return Numbers(str(values.name), mean, std, *about)


def fit_text(cells: "pd.Series[str]", kind: TextKind | None) -> Text | None:
    """Return a one-hot or bag-of-words encoder for a text column, or None if uninformative.

    Without a `kind`, the number of different cells decides.
    """
    name = str(cells.name)
    counts = terms(cells, kind or "categories").value_counts()
    if kind or are_categories(counts):
        counts = counts[counts > 1] if kind == "codes" else counts
        common = counts.sort_index().nlargest(MOST_CATEGORIES)
        return Text(name, sorted(common.index), kind or "categories") if len(common) > 1 else None
    words = terms(cells, "words")
    counts = words.value_counts()
    common = counts[counts > 1].sort_index().nlargest(MOST_WORDS)
    digits = common[[word[0].isdigit() for word in common.index]].sum()
    if 0 < common.sum() <= 2 * digits or _differ_by_numbers(cells[cells != ""]):
        example = next(cell for cell in cells if any(map(str.isdigit, cell)))
        raise ConfigError(
            f"The column {name!r} is mostly digits, but holds no numbers, dates or times: "
            f"{where(cells, example)}. Give each number a column of its own, "
            "or name the column in task.categorical or task.drop."
        )
    return Text(name, sorted(common.index), "words", whole_words=True) if len(common) else None


def _differ_by_numbers(cells: "pd.Series[str]") -> bool:
    """Return whether the cells are a few phrases around different numbers, as `about 12` is."""
    forms = without_numbers(cells)
    are_few = forms.value_counts().iloc[:FEW_FORMS].sum() >= NEARLY_ALL * len(cells)
    return bool(are_few and 2 * (forms != cells).sum() > len(cells))


def without_numbers(cells: "pd.Series[str]") -> "pd.Series[str]":
    """Return cells with a `#` for each number that begins a word."""
    return cells.str.replace(r"\b[0-9][0-9.,]*", "#", regex=True)


def are_categories(counts: "pd.Series[int]") -> bool:
    """Return whether a column's values are few and repeat, given how often each occurs."""
    return bool(len(counts) <= MOST_VALUES and counts.median() > 1)


def terms(cells: "pd.Series[str]", kind: TextKind, whole_words: bool = True) -> "pd.Series[str]":
    """Return each cell's category, or its words or tags under the cell's index, in lower case."""
    places, distinct = pd.factorize(cells)
    lower = pd.Series(distinct, dtype="string").str.normalize("NFKC").str.lower()
    if kind != "words":
        lower = lower.str.replace(r"^(-?\d+)\.0$", r"\1", regex=True)  # pandas' 3.0 beside a gap
    if kind == "codes":
        lower = lower.str.replace(r"^0+(\d)", r"\1", regex=True)  # a spreadsheet drops these zeros
    if kind == "words" and whole_words and lower.str.contains(UNSPACED).any():
        lower = lower.str.replace(UNSPACED, _in_pairs, regex=True)
    lower = lower.iloc[places].set_axis(cells.index)
    if kind == "tags":
        return lower.str.findall(TAG).explode().dropna().astype("string").str[1:-1]
    if kind != "words":
        return lower
    if not whole_words:
        return lower.str.findall(r"\w+").explode().dropna()
    spaced = pc.replace_substring_regex(pa.array(lower), r"(\p{Han})", r" \1 ")  # it has no spaces
    lists = pc.split_pattern_regex(spaced, BETWEEN_WORDS)
    owners = cells.index[pc.list_parent_indices(lists).to_numpy()]
    words = pc.list_flatten(lists).to_pandas().set_axis(owners)
    return words[words != ""]


def _in_pairs(run: re.Match[str]) -> str:
    """Split text of a script that has no spaces into overlapping pairs of characters."""
    return f" {' '.join(map(''.join, pairwise(run[0]))) or run[0]} "
