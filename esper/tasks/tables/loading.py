"""This module loads a user's table as a classification or regression task."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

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
    files_in,
    given_splits,
    held_out_size,
    hold_out_with_copies,
    note_copies,
    origins,
    users_files,
)
from esper.tasks.tables import earlier_rules
from esper.tasks.tables.columns import Column, Text, check_memory, encode, fit_numbers, fit_text
from esper.tasks.tables.kinds import Parsed, Texts, parse_column
from esper.tasks.tables.labels import (
    class_names,
    class_targets,
    has_label,
    label_quantities,
    quantity_targets,
    rmse,
)
from esper.tasks.tables.leaks import NAMES_SHOWN, row_keys, without_leaks
from esper.tasks.tables.quantities import MARKS_FOR_GAPS, Notation, Parser
from esper.tasks.tables.reading import PACKED, SUFFIXES, UNNAMED, Table, read_table, tidy
from esper.tasks.tables.task import TableTask
from esper.tasks.tables.totals import without_totals

NO_SPLIT = "task.categorical or task.drop"  # where to name a column that gives no splits
ODD_CELL = "; or add it to task.missing, or name the column in task.categorical or task.drop"


def users_table(config: TaskConfig) -> TableTask:
    """Read a user's table, split and encode its rows, and build the task."""
    decimal = config.decimal or ("point" if config.read_as else None)  # 0.2.0 knew no other
    notation = Notation(decimal, config.day_first, config.missing or [])
    table, given, sources = _read(config, notation)
    is_earlier = config.read_as is not None
    label, parser = tidy(config.label or ""), Parser(table, notation)
    written = table.cells[label]
    if is_earlier:
        labelled = earlier_rules.has_label(written)
    elif config.regression:
        labelled = ~parser.is_missing(written)
    else:
        labelled = has_label(written, [*MARKS_FOR_GAPS, *map(str.lower, notation.missing)])
    labelled = (labelled & ~written.isin(notation.missing)).to_numpy(bool)
    if not labelled.any():
        raise ConfigError(f"No row has a value for task.label={label}.")
    if empty := set(given) - set(given[labelled]):
        raise ConfigError(f"No row of the {min(empty)} split has a value for task.label={label}.")
    if not labelled.all():
        note(f"Left out, as they have no {label}: {(~labelled).sum():,} of {len(given):,} rows")
    cells, given = table.cells[labelled], given[labelled]

    are_classes = config.regression is False or is_earlier
    names = None if config.regression else class_names(cells[label], are_classes)
    labels = label_quantities(cells[label], parser) if names is None else names.codes
    named = pd.Series(labels if names is None else names, name=label)
    parsed = _inputs(cells.drop(columns=label), named, replace(parser, remedy=ODD_CELL), config)
    if not parsed:
        _refuse_for_want_of_columns(label)
    strata = torch.zeros(len(cells)) if names is None else torch.tensor(names.codes)
    rows = _split_rows(strata.long(), given, *row_keys(parsed), config)
    training = np.isin(np.arange(len(cells)), rows[0])
    if names is None:
        targets, about = quantity_targets(labels, training, label)
        metric = Metric(partial(rmse, std=about["std"]), higher_is_better=False)
        objective = Objective(Measure.LOSS, mean_squared_error, unit=loss_unit(1.0), metric=metric)
        goal = f"predicting {label}; the loss is the squared error, as a share of its variance"
    else:
        targets, about = class_targets(names, training)
        objective = Objective(Measure.ACCURACY)
        goal = f"in {len(names.categories):,} classes: {a_few(about['classes'], NAMES_SHOWN)}"

    if not (columns := _fitted(parsed, training, is_earlier)):
        _refuse_for_want_of_columns(label)
    check_memory(columns, len(cells), "Name columns in task.drop, or use fewer rows")
    values = {name: column.values for name, column in parsed.items()}
    train, validation, test = (
        Pairs(encode(columns, values, each.numpy()), targets[each]) for each in rows
    )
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
        encoding={
            "columns": list(map(asdict, columns)),
            "label": {"name": label, **about},
            "notation": asdict(notation),
            "separator": table.separator,
        },
    )


def _read(
    config: TaskConfig, notation: Notation
) -> tuple[Table, NDArray[np.str_], Mapping[str, list[Path]]]:
    """Return the rows of all the files, each row's split, and each split's files."""
    tables, splits, wholes = {}, [], []
    sources: dict[str, list[Path]] = {}
    found = files_by_split(config, _files(config))
    settled = _named(config, "label", "categorical", "numeric")
    read = earlier_rules.read_table if config.read_as else read_table
    for split in KEYS:  # the columns get the order that they have for training
        for file in found.get(split, ()):
            whole = read(file, [*settled, *_named(config, "drop")])
            wholes.append(whole)
            _check_named_columns(whole.cells, file, config)
            table = whole.cells
            if not config.read_as:
                table = without_totals(whole.filled_rows(), Parser(whole, notation), file)
            table = table.drop(columns=_named(config, "drop"))
            table = table if config.read_as else _without_index(table, settled, file)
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
    # The numbers of all the files are read as those of the file that leaves the most doubt.
    separator = max((whole.separator for whole in wholes), key=lambda mark: (mark == ";", mark))
    typed = frozenset.intersection(*(whole.typed for whole in wholes))
    return Table(pd.concat(tables.values()), separator, typed), np.array(splits), sources


def _files(config: TaskConfig) -> list[Path]:
    """List the table's files. A workbook or `.gz` beside others is taken for their source."""
    paths = [*given_splits(config).values(), *([Path(config.path)] if config.path else [])]
    inside = (file for path in paths if path.is_dir() for file in files_in(path, "task.path"))
    suffixes = {file.suffix.lower() for file in inside} - {".txt"}
    if suffixes.isdisjoint(SUFFIXES):
        return users_files(config, (*SUFFIXES, *PACKED))
    return users_files(config, SUFFIXES, alone=PACKED)


def _named(config: TaskConfig, *keys: str) -> list[str]:
    """Return the names of the columns that some `task.` settings give."""
    values = ([config.label] if key == "label" else getattr(config, key) or () for key in keys)
    return [tidy(name) for names in values for name in names if name]


def _check_named_columns(table: pd.DataFrame, file: Path, config: TaskConfig) -> None:
    """Check that every column that the settings name exists."""
    known = f"The header of {file} names {', '.join(map(repr, table.columns[:40]))}"
    if not config.label:
        raise ConfigError(f"task=table needs task.label, the column to predict. {known}.")
    if config.label in (config.drop or ()):
        raise ConfigError(f"task.drop has {config.label!r}, which is task.label.")
    if both := set(_named(config, "categorical")) & set(_named(config, "numeric")):
        raise ConfigError(f"{min(both)!r} is in both task.categorical and task.numeric.")
    for key in ("label", "categorical", "numeric", "drop"):
        if unknown := [name for name in _named(config, key) if name not in table]:
            raise ConfigError(f"task.{key} has {unknown[0]!r}, which is no column. {known}.")


def _without_index(table: pd.DataFrame, settled: list[str], file: Path) -> pd.DataFrame:
    """Drop a first column with no name that holds the rows' names, as pandas and R write it."""
    name = f"{UNNAMED}0"
    if name in table and name not in settled:
        cells = table[name]
        is_measured = cells.str.fullmatch(r"-?\d*[.,]\d+").any()
        if cells.str.isdigit().all() or (cells.is_unique and not is_measured):
            note(f"Left out, as it only names the rows: the first column of {file}, {name!r}")
            return table.drop(columns=name)
    return table


def _inputs(
    cells: pd.DataFrame, labels: "pd.Series[Any]", parser: Parser, config: TaskConfig
) -> dict[str, Parsed]:
    """Parse the columns beside the label, and leave out those that would give it away."""
    categorical, numeric = _named(config, "categorical"), _named(config, "numeric")
    if config.read_as:
        return earlier_rules.parse_columns(cells, categorical)
    parsed = {
        name: Texts(column, "categories")
        if name in categorical
        else parse_column(column, parser, name in numeric)
        for name, column in cells.items()
    }
    return without_leaks(parsed, cells, labels, [*categorical, *numeric])


def _split_rows(
    strata: Tensor,
    given: NDArray[np.str_],
    keys: NDArray[np.uint64],
    has_copies: bool,
    config: TaskConfig,
) -> list[Tensor]:
    """Return the indices of the training, validation and test rows, the same in every run."""
    order = torch.randperm(len(given), generator=torch.Generator().manual_seed(0))
    rows = {split: order[given[order] == split] for split in KEYS}
    if not len(rows["train"]):
        raise ConfigError("No row is for training.")
    usual, val_size = held_out_size(len(rows["train"])), config.val_size
    groups = keys if has_copies and not config.read_as else np.arange(len(keys))
    for split, size in (("test", usual), ("validation", val_size or usual)):
        if not len(rows[split]):
            held = hold_out_with_copies(rows["train"], strata, groups, size, split)
            rows[split], rows["train"] = rows["train"][held], rows["train"][~held]
    rows["validation"] = rows["validation"][:val_size]
    counted = KEYS if has_copies else {"train", *given}
    note_copies(
        {split: keys[own.numpy()] for split, own in rows.items() if split in counted}, "rows"
    )
    return list(rows.values())


def _fitted(
    parsed: Mapping[str, Parsed], training: NDArray[np.bool_], is_earlier: bool
) -> list[Column]:
    """Return an encoder for each column that tells the training rows apart."""
    fit = earlier_rules.fit_any_text if is_earlier else fit_text
    fitted = {
        name: fit(column.values[training], column.kind)
        if isinstance(column, Texts)
        else fit_numbers(column, training)
        for name, column in parsed.items()
    }
    if idle := [name for name, column in fitted.items() if column is None]:
        note(f"Left out, as all rows agree there, or none do: {a_few(idle, NAMES_SHOWN)}")
    return [column for column in fitted.values() if column]


def _refuse_for_want_of_columns(label: str) -> NoReturn:
    raise ConfigError(f"Beside task.label={label}, there is no column to learn from.")
