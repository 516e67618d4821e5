"""This module takes images' classes, and perhaps their splits, from the names of their folders."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from esper.config import TaskConfig
from esper.errors import ConfigError, note, note_left_out
from esper.tasks.split_names import split_named_in
from esper.tasks.splitting import (
    KEYS,
    NAME_THEM,
    Names,
    SplitAssignment,
    given_splits,
    place_files,
    shared_depth,
)

# An image's split and source, with its class as the only name.
Labelled = dict[Path, SplitAssignment]

USE_A_TABLE = "If a table has the labels, name it with task.labels=FILE"


def folder_names(config: TaskConfig, images: Collection[Path]) -> dict[Path, Names]:
    """Return the folder names on each image's path, from which its class and split are inferred."""
    root = Path(config.path or "")
    inside = (image for image in images if config.path and image.is_relative_to(root))
    names = {image: image.relative_to(root).parts[:-1] for image in inside}
    in_folders = any(split_named_in(name) for own in set(names.values()) for name in own)
    if in_folders or not all(split_named_in(image.stem) for image in names):
        return names
    return {image: (*own, f"*{split_named_in(image.stem)}*") for image, own in names.items()}


def label_by_folders(config: TaskConfig, images: Collection[Path]) -> Labelled:
    """Return each image file's class and train/validation/test split, read from folder names."""
    given, root = given_splits(config), Path(config.path or "")
    places = _unwrapped(place_files(config, images, folder_names(config, images), classes=True))
    labelled = {image: place for image, place in places.items() if place.names}
    sources = {place.source for place in labelled.values()}
    flat = {place.source: place.split for place in places.values() if place.source not in sources}
    for source, split in flat.items():
        is_all = split == "train" and all(place.split != split for place in labelled.values())
        if is_all or source in given.values():
            raise ConfigError(
                f"{source} has no images in class folders, such as cats/1.jpg. {USE_A_TABLE}."
            )
        if root in sources and source != root:
            raise ConfigError(
                f"{source} may be a class, or {split} images without labels. {USE_A_TABLE}. "
                f"If every folder is a class, say so with task.train={root}"
            )
    if "train" not in given:
        _check_classes([place.names for place in labelled.values() if place.source == root], root)
        _check_file_names(labelled, root)
    for split in KEYS:
        unlabelled = [i for i, place in places.items() if place.split == split and not place.names]
        note_left_out(unlabelled, f"{split} images in no class folder")
    return {image: replace(place, names=place.names[:1]) for image, place in labelled.items()}


def _unwrapped(places: Mapping[Path, SplitAssignment]) -> dict[Path, SplitAssignment]:
    """Return files' split assignments without the outer folder names that a whole split shares."""
    above: dict[Path, set[Names]] = defaultdict(set)
    for place in places.values():
        if place.names:
            above[place.source].add(place.names[:-1])
    wrappers = {source: shared_depth(some) for source, some in above.items()}
    return {i: replace(p, names=p.names[wrappers.get(p.source, 0) :]) for i, p in places.items()}


def _check_classes(names: Collection[Names], root: Path) -> None:
    """Raise an error if a supposed class folder seems to be a train/test split holding classes."""
    inside: dict[str, set[str]] = defaultdict(set)
    for name, *below in sorted(set(names)):
        inside[name].update(below[:1])
    nested = {name: own for name, own in inside.items() if len(own) > 1}
    for name, own, others in (
        *((name, own, inside.keys() - {name}) for name, own in nested.items()),
        *((a, nested[a], nested[b]) for a, b in combinations(nested, 2)),
    ):
        if len(common := sorted(own & others)) > 1:
            raise ConfigError(
                f"{name} in {root} looks like a split and not a class: {common[0]} and {common[1]} "
                f"are in it, and elsewhere too. {NAME_THEM}. If it is a class: task.train={root}"
            )
    for name in inside:
        if split := split_named_in(name):
            note(f"{name} is read as a class. If it is a split, name it with {KEYS[split]}=.")


def _check_file_names(labelled: Labelled, root: Path) -> None:
    """Raise an error if names such as `test_1.jpg` suggest test images in the training data."""
    training = {
        image: place.names[0] for image, place in labelled.items() if place.split == "train"
    }
    marked = [image for image in training if split_named_in(image.stem) not in (None, "train")]
    if marked and set(map(training.get, marked)) == set(training.values()):
        raise ConfigError(
            f"{marked[0]} and others may be meant for validation or testing. {NAME_THEM}, as "
            f"folders or as lists of files. To train on all of it: task.train={root}"
        )
