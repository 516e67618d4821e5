"""This module finds a user's images, whether in arrays, in class folders or named by a table."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from esper.config import TaskConfig
from esper.errors import ConfigError, note_left_out
from esper.tasks.images.arrays import read_arrays
from esper.tasks.images.bundles import is_bundle
from esper.tasks.images.class_folders import Labelled, label_by_folders
from esper.tasks.images.listings import LISTS, check_none_is_held_out, placed_by_lists
from esper.tasks.images.pictures import SUFFIXES, read_pictures
from esper.tasks.images.splits import Found
from esper.tasks.splitting import KEYS, files_in, given_splits

TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls")


def find_images(config: TaskConfig) -> tuple[Found, Mapping[str, list[str]]]:
    """Read the images and labels of each split that exists, and say where each came from."""
    given, root = given_splits(config), Path(config.path) if config.path else None
    source = root or given["train"]
    if is_bundle(source) or any(path.suffix.lower() == ".npz" for path in given.values()):
        if config.labels or config.label or config.drop:
            raise ConfigError("task.labels, task.label and task.drop are not for arrays.")
        return read_arrays(root, given)

    sources = {"task.path": root, "task.labels": config.labels and Path(config.labels)}
    sources |= {KEYS[split]: path for split, path in given.items()}
    files = sorted({file for key, path in sources.items() if path for file in files_in(path, key)})
    images = [file for file in files if file.suffix.lower() in SUFFIXES]
    if source.is_file() or not images:
        raise ConfigError(
            f"{source} is no .npz file, and no folder of images or IDX files. task.path takes "
            "those. For a file of each split, add task.train= and task.test=."
        )
    others = [file for file in files if file.suffix.lower() not in SUFFIXES]
    tables = [file for file in others if file.suffix.lower() in TABLES]
    lists = {split: path for split, path in given.items() if path.suffix.lower() in LISTS}
    unset: dict[str, Any] = {KEYS[split].removeprefix("task."): None for split in lists}
    labelled = _label(replace(config, **unset), images, tables)
    labelled = placed_by_lists(labelled, lists) if lists else labelled
    unused = [file for file in others if file not in sources.values()]
    if not config.train:
        check_none_is_held_out(labelled, unused, images)
    note_left_out(unused, "no image")
    labels: dict[str, dict[Path, str]] = {}
    origins: dict[str, list[str]] = {}
    for image, place in sorted(labelled.items()):
        labels.setdefault(place.split, {})[image] = place.names[0]
        origins.setdefault(place.split, []).append(str(place.source))
    return read_pictures(labels, config.image_size), origins


def _label(config: TaskConfig, images: list[Path], tables: list[Path]) -> Labelled:
    given = given_splits(config)
    by_split = {split: path for split, path in given.items() if path in tables}
    if config.labels or by_split:
        from esper.tasks.images.label_tables import label_by_tables  # pandas is slow to load

        if not config.labels and (by_split != given or "train" not in given):
            raise ConfigError("Name a table for each split, or add task.labels for the others.")
        return label_by_tables(config, images, by_split)
    if config.label or config.drop:
        raise ConfigError("task.label and task.drop name columns, so they need task.labels=FILE.")
    labelled = label_by_folders(config, images)
    if tables and not config.train:
        from esper.tasks.images.label_tables import check_folders_are_the_classes

        for table in tables:
            check_folders_are_the_classes(table, labelled, config)
    return labelled
