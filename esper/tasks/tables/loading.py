"""This module loads a user's CSV, TSV or Parquet table as a classification or regression task."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from esper.config import TaskConfig
from esper.errors import ConfigError, a_few, note
from esper.leyline.measures import Measure, loss_unit
from esper.tasks.custom import Pairs
from esper.tasks.losses import mean_squared_error
from esper.tasks.metric import Metric
from esper.tasks.objective import Objective
from esper.tasks.split_names import splits_in_column
from esper.tasks.splitting import (
    KEYS,
    files_by_split,
    held_out_size,
    origins,
    stratified,
    users_files,
)
from esper.tasks.tables.columns import (
    Column,
    Text,
    encode,
    fit_numbers,
    fit_text,
    is_identifier,
    kind_of_quantity,
    quantities,
)
from esper.tasks.tables.labels import class_names, class_targets, has_label, quantity_targets, rmse
from esper.tasks.tables.reading import SUFFIXES, read_table, tidy
from esper.tasks.tables.task import TableTask

NAMES_SHOWN = 12
NO_SPLIT = "task.categorical or task.drop"  # where to name a column that gives no splits


def users_table(config: TaskConfig) -> TableTask:
    """Read a user's table, split and encode its rows, and build the task."""
    cells, given, sources = _read(config)
    label = tidy(config.label or "")
    if (unlabelled := ~has_label(cells[label]).to_numpy()).all():
        raise ConfigError(f"No row has a value for task.label={label}.")
    if empty := set(given) - set(given[~unlabelled]):
        raise ConfigError(f"No row of the {min(empty)} split has a value for task.label={label}.")
    if unlabelled.any():
        note(f"Left out, as they have no {label}: {unlabelled.sum():,} of {len(cells):,} rows")
    cells, given = cells[~unlabelled], given[~unlabelled]

    names = None if config.regression else class_names(cells[label], config.regression is False)
    strata = torch.zeros(len(cells)) if names is None else torch.tensor(names.codes)
    rows = _split_rows(strata.long(), given, config.val_size)
    training = np.isin(np.arange(len(cells)), rows[0])
    if names is None:
        targets, about = quantity_targets(cells[label], training)
        metric = Metric(partial(rmse, std=about["std"]), higher_is_better=False)
        objective = Objective(Measure.LOSS, mean_squared_error, unit=loss_unit(1.0), metric=metric)
        goal = f"predicting {label}; the loss is the squared error, as a share of its variance"
    else:
        targets, about = class_targets(names, training)
        objective = Objective(Measure.ACCURACY)
        goal = f"in {len(names.categories):,} classes: {a_few(about['classes'], NAMES_SHOWN)}"

    columns = _columns(cells.drop(columns=label), training, config)
    pairs = Pairs(encode(columns, cells), targets)
    train, validation, test = (pairs[each] for each in rows)
    texts = [column.name for column in columns if isinstance(column, Text)]
    as_text = f" (as text: {a_few(texts, NAMES_SHOWN)})" if texts else ""
    return TableTask(
        config=config,
        objective=objective,
        summary=f"{len(train):,} training, {len(validation):,} validation and {len(test):,} test "
        f"rows of {len(columns):,} columns{as_text}, {goal}{origins(sources)}",
        train=train,
        validation=validation,
        test=test,
        outputs=1 if names is None else len(names.categories),
        encoding={"columns": list(map(asdict, columns)), "label": {"name": label, **about}},
    )


def _read(config: TaskConfig) -> tuple[pd.DataFrame, NDArray[np.str_], Mapping[str, list[Path]]]:
    """Return the rows of all the files, each row's split, and each split's files."""
    tables, splits = {}, []
    sources: dict[str, list[Path]] = {}
    found = files_by_split(config, users_files(config, SUFFIXES))
    settled = list(map(tidy, [config.label or "", *(config.categorical or ())]))
    for split in KEYS:  # the columns get the order that they have for training
        for file in found.get(split, ()):
            table = _with_named_columns(read_table(file), file, config)
            own = [split] * len(table)
            for name in table.columns.drop(settled, errors="ignore") if split == "train" else ():
                values = table[name].unique().tolist()
                if by_cell := splits_in_column(name, values, file, NO_SPLIT):
                    own = list(table.pop(name).map(by_cell))
                    note(f"{name!r} in {file} gives the splits. If not, name it in {NO_SPLIT}.")
            tables[file] = table.set_axis([f"{row} of {file.name}" for row in table.index])
            splits += own
            for each in set(own):
                sources.setdefault(each, []).append(file)
    (first, example), *others = tables.items()
    for file, table in others:
        if odd := set(table.columns) ^ set(example.columns):
            raise ConfigError(f"Only one of {first} and {file} has the column {min(odd)!r}.")
    return pd.concat(tables.values()), np.array(splits), sources


def _with_named_columns(table: pd.DataFrame, file: Path, config: TaskConfig) -> pd.DataFrame:
    """Check that every column that the settings name exists, and drop those of `task.drop`."""
    known = f"The first row of {file} names {', '.join(map(repr, table.columns[:40]))}"
    if not config.label:
        raise ConfigError(f"task=table needs task.label, the column to predict. {known}.")
    if config.label in (config.drop or ()):
        raise ConfigError(f"task.drop has {config.label!r}, which is task.label.")
    named = {"label": [config.label], "categorical": config.categorical, "drop": config.drop}
    for key, names in named.items():
        if unknown := [name for name in names or () if tidy(name) not in table]:
            raise ConfigError(f"task.{key} has {unknown[0]!r}, which is no column. {known}.")
    return table.drop(columns=list(map(tidy, config.drop or ())))


def _split_rows(strata: Tensor, given: NDArray[np.str_], val_size: int | None) -> list[Tensor]:
    """Return the indices of the training, validation and test rows, the same in every run."""
    order = torch.randperm(len(given), generator=torch.Generator().manual_seed(0))
    rows = {split: order[given[order] == split] for split in KEYS}
    if not len(rows["train"]):
        raise ConfigError("No row is for training.")
    usual = held_out_size(len(rows["train"]))
    for split, size in (("test", usual), ("validation", val_size or usual)):
        if not len(rows[split]):
            held = stratified(strata[rows["train"]], size, split)
            rows[split], rows["train"] = rows["train"][held], rows["train"][~held]
    return [rows["train"], rows["validation"][:val_size], rows["test"]]


def _columns(cells: pd.DataFrame, training: NDArray[np.bool_], config: TaskConfig) -> list[Column]:
    categorical = set(map(tidy, config.categorical or ()))
    remedy = "; or name the column in task.categorical or task.drop"
    if identifiers := [name for name in cells.columns if is_identifier(cells[name])]:
        note(f"Left out, as it only names the rows: {a_few(identifiers, NAMES_SHOWN)}")
    fitted: dict[str, Column | None] = {}
    for name in cells.columns.drop(identifiers):
        if name not in categorical and (kind := kind_of_quantity(cells[name])):
            fitted[name] = fit_numbers(quantities(cells[name], kind, remedy)[training], kind)
        else:
            fitted[name] = fit_text(cells[name][training], name in categorical)
    if idle := [name for name, column in fitted.items() if column is None]:
        note(f"Left out, as all rows agree there, or none do: {a_few(idle, NAMES_SHOWN)}")
    if len(idle) == len(fitted):
        raise ConfigError(f"Beside task.label={config.label}, there is no column to learn from.")
    return [column for column in fitted.values() if column]
