"""Text files that list the images of a split, one a line, as Food-101's `test.txt` does."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from esper.errors import ConfigError
from esper.files import open_text
from esper.tasks.folders import note_left_out
from esper.tasks.images.class_folders import Labelled
from esper.tasks.images.index import ImageIndex, only_image
from esper.tasks.split_names import split_named_in
from esper.tasks.splitting import KEYS

LISTS = (".txt", ".lst")


def placed_by_lists(labelled: Labelled, lists: Mapping[str, Path]) -> Labelled:
    """Given a list for training, an image that would train and is in no list is left out."""
    index, placed = ImageIndex(labelled), Labelled()
    for split, path in lists.items():
        if not (lines := list(_lines(path, index))):
            raise ConfigError(f"{KEYS[split]} is {path}, which lists no image.")
        for naming, found in lines:
            image = only_image(found, split, naming)
            before = placed.get(image, labelled[image])
            if before.split != split and (image in placed or before.split != "train"):
                raise ConfigError(f"{image} is in both {before.source} and {path}.")
            placed[image] = replace(before, split=split, source=path)
    rest = {image: place for image, place in labelled.items() if image not in placed}
    spare = [image for image, place in rest.items() if place.split == "train" and "train" in lists]
    note_left_out(spare, "in no list")
    return placed | {image: rest[image] for image in rest.keys() - spare}


def check_none_is_held_out(
    labelled: Labelled, files: Iterable[Path], images: Collection[Path]
) -> None:
    """A list or a table such as `test.txt`, that no setting names, may hold some images out."""
    training = {image for image, place in labelled.items() if place.split == "train"}
    for path in files:
        split = split_named_in(path.stem)
        if split in (None, "train") or path.suffix.lower() not in (*LISTS, ".csv", ".tsv"):
            continue
        listed = []
        with suppress(ConfigError):  # no text, and so no list
            listed = [found for _, found in _lines(path, ImageIndex(images))]
        trained = [found[0] for found in listed if found and training.issuperset(found)]
        if 2 * len(trained) > len(listed):
            raise ConfigError(
                f"{path} seems to hold out images such as {trained[0]}. To use it: "
                f"{KEYS[split]}={path}\nTo train on them, name their folder with task.train=."
            )


def _lines(path: Path, index: ImageIndex) -> Iterator[tuple[str, list[Path]]]:
    """Each one's description, and the images that it or its first field may name."""
    with open_text(path) as file:
        for number, line in enumerate(map(str.strip, file), start=1):
            if line and not line.startswith("#"):
                first = re.split(r"[\s,;]", line)[0].strip('"')
                yield f"{path}, row {number} names {line!r}", index.find(line) or index.find(first)
