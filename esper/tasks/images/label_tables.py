"""This module takes images' classes from a table that has a row for each image."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from esper.config import TaskConfig
from esper.errors import ConfigError, a_few, note, note_left_out
from esper.tasks.images.class_folders import Labelled, folder_names
from esper.tasks.images.listings import ImageIndex, only_image
from esper.tasks.images.pictures import SUFFIXES
from esper.tasks.split_names import split_named_in, splits_among, splits_in_column, words_in
from esper.tasks.splitting import NAME_THEM, SplitAssignment, given_splits, place_files
from esper.tasks.tables import earlier_rules
from esper.tasks.tables.labels import doubt_about, has_label
from esper.tasks.tables.quantities import as_numbers
from esper.tasks.tables.reading import UNNAMED, read_table, tidy

LABEL_WORDS = {"label", "labels", "class", "target"}


@dataclass(frozen=True)
class Row:
    """This is what one row of a label table says of an image: its class, and perhaps its split."""

    label: str
    split: str | None  # if the table has a column for it


def label_by_tables(
    config: TaskConfig, images: Collection[Path], by_split: Mapping[str, Path]
) -> Labelled:
    """Return each image file's class and train/validation/test split, read from CSV-like tables."""
    index, labelled = ImageIndex(images), Labelled()
    for split, table in by_split.items():
        for image, row in read_labels(table, index, config, split).items():
            if image in labelled:
                raise ConfigError(f"{image} is in both {labelled[image].source} and {table}.")
            labelled[image] = SplitAssignment(split, table, (row.label,))
    if config.labels:
        table = Path(config.labels)
        rows = read_labels(table, index, config, split_named_in(table.stem))
        rows = {image: row for image, row in rows.items() if image not in labelled}
        labelled |= _placed(config, rows, table, by_split)
    missing = [image for image in images if image not in labelled]
    if unlabelled := sorted({image.parent for image in missing}):
        note_left_out(missing, f"images in {a_few(unlabelled)} with no label or no split")
    _warn_of_typos(Counter(place.names[0] for place in labelled.values()))
    return labelled


def _warn_of_typos(counts: Counter[str]) -> None:
    """Warn of classes that look like typing mistakes."""
    if doubt := doubt_about(pd.Series(list(counts), index=list(counts), dtype="string")):
        note(f"warning: the labels have {doubt}.")
    if lone := [repr(name) for name, count in counts.items() if count == 1]:
        note(f"warning: a single image has the class {a_few(lone, 5)}.")


def _placed(
    config: TaskConfig, rows: Mapping[Path, Row], table: Path, by_split: Mapping[str, Path]
) -> Labelled:
    """Return the label and split of each image in a label table, going by its row or its folder."""
    labelled, given = Labelled(), given_splits(config)
    places = place_files(config, rows, folder_names(config, rows), elsewhere=by_split)
    for image, place in places.items():
        split, source = place.split, place.source
        if (listed := rows[image].split) not in (None, split):
            if split == "train":
                split, source = listed or split, table
            elif source not in given.values():
                raise ConfigError(f"{image} is for {listed} in {table}, but lies in {source}.")
        labelled[image] = SplitAssignment(split, source, (rows[image].label,))
    meant = splits_among([table.stem]).get(table.stem, "train")
    if meant != "train" and not config.train and {p.split for p in labelled.values()} == {"train"}:
        raise ConfigError(
            f"{table} may be meant for {meant}. {NAME_THEM}. To train on it: task.train={table}"
        )
    return labelled


def check_folders_are_the_classes(table: Path, labelled: Labelled, config: TaskConfig) -> None:
    """Raise an error if a table beside the images contradicts the labels from folder names."""
    try:
        is_consistent = _agrees(table, labelled, config)
    except ConfigError:  # class folders inside splits' folders are plain enough without it
        is_consistent = all(str(place.source) != config.path for place in labelled.values())
    if not is_consistent:
        raise ConfigError(
            f"{table} may have these images' labels or splits. To use it: task.labels={table}\n"
            "To take the folders as the classes, name the one that holds them with task.train=."
        )


def _agrees(table: Path, labelled: Labelled, config: TaskConfig) -> bool:
    index, split = ImageIndex(labelled), split_named_in(table.stem)
    if not _file_columns(read_table(table).cells, index):
        return True
    rows = read_labels(table, index, config, split)
    pairs = {(labelled[image].names, row.label) for image, row in rows.items()}
    is_one_to_one = all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))
    trained = (row.split or split for i, row in rows.items() if labelled[i].split == "train")
    return is_one_to_one and set(trained) <= {None, "train"}


def read_labels(
    path: Path, index: ImageIndex, config: TaskConfig, split: str | None
) -> dict[Path, Row]:
    """Read a label table, and map each image file that it names to its class and split."""
    read = earlier_rules.read_table if config.read_as else read_table
    table = read(path, [config.label] if config.label else ()).filled_rows()
    table = table.drop(columns=list(map(tidy, config.drop or ())), errors="ignore")
    files, column = _file_column(table, index, path), config.label
    splits = {
        name: found
        for name in table.columns.drop([files, column], errors="ignore")
        if not _is_label(name)
        and (found := splits_in_column(name, table[name], path, "task.label or task.drop"))
    }
    if len(splits) > 1:
        raise ConfigError(f"{path} gives the splits twice, in {' and '.join(splits)}. Keep one.")
    label = _label_column(table.drop(columns=[files, *splits]), column, path)
    if config.label or config.labels or config.train:
        unused = table.columns.drop([files, label, *splits])
        note_left_out(list(unused), f"other columns of {path}")
    listed = next((table[name].map(found) for name, found in splits.items()), [None] * len(table))
    rows: dict[Path, Row] = {}
    for number, cell, name, own_split in zip(
        table.index, table[files], _classes(table[label]), listed, strict=True
    ):
        row, where = Row(name, own_split), f"{path}, row {number}"
        image = only_image(index.find(cell), row.split or split, f"{where} names {cell!r}")
        if row.label and rows.setdefault(image, row) != row:
            raise ConfigError(f"{where} names {cell!r} again, with another label or split.")
    if not rows:
        raise ConfigError(f"The column {label!r} of {path} has no labels.")
    return rows


def _classes(cells: "pd.Series[str]") -> "pd.Series[str]":
    """Return each cell's class, or "" if it has none. `1.0` and `1` are the same class."""
    cells = cells.where(has_label(cells), "")
    numbers = as_numbers(cells[cells != ""])
    if numbers.isna().any() or cells.str.fullmatch(r"\d*").all():
        return cells
    if (numbers % 1).any():
        raise ConfigError(f"The column {cells.name!r} must hold classes, and it has fractions.")
    return numbers.map("{:.0f}".format).reindex(cells.index, fill_value="")


def _file_columns(table: pd.DataFrame, index: ImageIndex) -> dict[str, int]:
    """Return, for each table column that holds image file names, how many images it matches."""
    counts = {name: sum(map(bool, map(index.find, set(table[name])))) for name in table.columns}
    return {name: count for name, count in counts.items() if count}


def _file_column(table: pd.DataFrame, index: ImageIndex, path: Path) -> str:
    counts = _file_columns(table, index)
    if not counts:
        raise ConfigError(
            f"No column of {path} names the images; its first row must name the columns, "
            f"and has {a_few(list(table), 8)}."
        )
    # Row numbers can pass for files that are named by numbers, so whole names go first.
    whole = [n for n in counts if table[n].str.lower().str.endswith(tuple(SUFFIXES)).any()]
    names = whole or [name for name in counts if not _is_index(name)] or list(counts)
    best, *tied = (name for name in names if counts[name] == max(map(counts.__getitem__, names)))
    for other in tied:
        if list(map(index.find, table[other])) != list(map(index.find, table[best])):
            raise ConfigError(f"Both {best!r} and {other!r} in {path} name images. Keep one.")
    if (own := index.find(best)) and own not in map(index.find, table[best]):
        raise ConfigError(f"{path} begins with {best}. Add a row of names, such as file,label.")
    return best


def _is_index(name: str) -> bool:
    return name.startswith(UNNAMED)  # such as the row numbers that pandas saves


def _is_label(name: str) -> bool:
    return "_".join(words_in(name)) in LABEL_WORDS


def _label_column(table: pd.DataFrame, column: str | None, path: Path) -> str:
    names = [name for name in table.columns if name == column or not _is_index(name)]
    if column:
        candidates = [name for name in names if name == column]
    else:
        candidates = list(filter(_is_label, names)) or names
    if len(candidates) != 1:
        raise ConfigError(
            f"Say which column of {path} has the classes, with task.label=NAME. "
            f"Beside the images it has {a_few(names, 8) or 'none'}."
        )
    return str(candidates[0])
