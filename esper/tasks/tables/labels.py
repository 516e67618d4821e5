"""This module encodes the column to predict, as class indices or as standardised numbers."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from esper.errors import ConfigError, note
from esper.tasks.tables.quantities import (
    GAPS,
    MARKS_FOR_GAPS,
    SPREADSHEET_ERRORS,
    Parser,
    as_numbers,
    likely_kind,
)

MOST_NUMBERED_CLASSES = 30
WHICH_KIND = (
    "Add task.regression=true to predict a quantity, or task.regression=false if they are classes."
)


def has_label(cells: "pd.Series[str]", more_gaps: Collection[str] = ()) -> "pd.Series[bool]":
    """Return a mask of the rows whose label cell is not empty or a missing number."""
    present = ~cells.str.lower().isin([*GAPS, *SPREADSHEET_ERRORS, *more_gaps])
    return present if as_numbers(cells[present]).notna().all() else cells != ""


def class_names(cells: "pd.Series[str]", is_sure: bool) -> pd.Categorical:
    """Return a label column as categories; unless `is_sure`, raise on typos or quantities."""
    numbers, about = as_numbers(cells), f"task.label={cells.name}"
    if numbers.notna().all():
        is_quantity = (numbers % 1 != 0).any() or numbers.nunique() > MOST_NUMBERED_CLASSES
        if is_quantity and not is_sure:
            raise ConfigError(f"{about} has {numbers.nunique():,} different numbers. {WHICH_KIND}")
        padded = cells.str.fullmatch(r"0\d+").to_numpy(bool)  # a code, whose zeros belong to it
        written = dict(zip(numbers[padded], cells[padded], strict=True))
        names = pd.Categorical(numbers).rename_categories(
            lambda n: written.get(n, repr(n).removesuffix(".0"))
        )
    else:
        names = pd.Categorical(cells)
        is_many = len(names.categories) > MOST_NUMBERED_CLASSES
        if is_many and not is_sure and likely_kind(cells)[0] in ("numbers", "times"):
            raise ConfigError(f"{about} has numbers such as {cells.iloc[0]!r}. {WHICH_KIND}")
        if not is_sure and (doubt := doubt_about(names.categories.to_series())):
            raise ConfigError(
                f"{about} has {doubt}. Fix the table, name a gap in task.missing, or add "
                "task.regression=false to take the classes as they are written."
            )
    if len(names.categories) < 2:
        raise ConfigError(f"{about} has one class only, {names[0]!r}. Add another.")
    if 2 * len(names.categories) > len(cells):
        raise ConfigError(
            f"{about} has {len(names.categories):,} classes in {len(cells):,} rows, such as "
            f"{names[0]!r}. To predict a quantity, add task.regression=true."
        )
    return names


def doubt_about(names: "pd.Series[str]") -> str | None:
    """Describe a class that looks like a missing value or a misspelling of another, if any does."""
    gaps = names[names.str.lower().isin({*GAPS, *SPREADSHEET_ERRORS, *MARKS_FOR_GAPS} - {"none"})]
    if not all(any(map(str.isalnum, name)) for name in names[~names.isin(gaps)]):
        gaps = gaps[gaps.str.contains("[A-Za-z]")]  # beside a `+`, a `-` is a class
    if len(gaps):
        return f"the class {gaps.iloc[0]!r}, which may stand for an empty cell"
    plain = names[names.str.len() > 1].str.normalize("NFKC").str.casefold().str.rstrip(".")
    for repeated in plain[plain.duplicated()]:
        first, second = plain.index[plain == repeated][:2]
        return f"the classes {first!r} and {second!r}, which may be one"
    return None


def class_targets(
    names: pd.Categorical, training: NDArray[np.bool_]
) -> tuple[Tensor, dict[str, Any]]:
    """Return each row's class index, and the classes' names."""
    if untrained := set(names.categories) - set(names[training]):
        raise ConfigError(f"The class {min(untrained)!r} is not among the training rows.")
    return torch.tensor(names.codes).long(), {"classes": list(names.categories)}


def label_quantities(cells: "pd.Series[str]", parser: Parser) -> NDArray[np.float64]:
    """Return a label column as numbers, and refuse one that is text or that ends in its total."""
    kind = "numbers" if as_numbers(cells).notna().all() else likely_kind(cells)[0]
    if kind not in ("numbers", "times"):
        raise ConfigError(f"task.regression needs numbers, and task.label={cells.name} has text.")
    parsed = parser.quantities(cells, kind)
    if parsed.kind == "times":
        unit = "the unit after its colon" if parsed.unit == "n:nn" else "seconds"
        note(f"{cells.name!r} is predicted in {unit}.")
    values: NDArray[np.float64] = parsed.values.to_numpy()
    last, others = values[-1], values[:-1]
    if abs(last) > 3 * abs(others).max(initial=0) and np.isclose(last, others.sum(), rtol=1e-3):
        raise ConfigError(f"Row {cells.index[-1]} holds the total of {cells.name}. Remove it.")
    return values


def quantity_targets(
    values: NDArray[np.float64], training: NDArray[np.bool_], label: str
) -> tuple[Tensor, dict[str, Any]]:
    """Return each row's standardised target, and the training rows' mean and deviation."""
    mean, std = float(values[training].mean()), float(values[training].std())
    if not std:
        raise ConfigError(f"task.label={label} is {mean:g} in every training row.")
    return torch.tensor((values - mean) / std).float(), {"mean": mean, "std": std}


def rmse(predictions: Tensor, targets: Tensor, std: float) -> Tensor:
    """Return the root mean squared error, in the label's own units."""
    return std * (predictions - targets).square().mean().sqrt()
