"""This module reads text files that list a split's images, and finds the files that they name."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from esper.errors import ConfigError, note_left_out
from esper.files import read_text
from esper.tasks.images.class_folders import Labelled
from esper.tasks.split_names import split_named_in
from esper.tasks.splitting import KEYS

LISTS = (".txt", ".lst")


class ImageIndex:
    """This index looks up image files by name or partial path, with or without the extension."""

    def __init__(self, images: Collection[Path]) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            for name in (image.name, image.stem):
                self._by_name[_folded(name)].append(image)
        for name in filter(str.isdecimal, list(self._by_name)):  # a spreadsheet makes 7 of 007
            self._by_name.setdefault(str(int(name)), self._by_name[name])

    def find(self, cell: str) -> list[Path]:
        """Return the image files that best match a file name or partial path, `cell`."""
        *folders, name = PureWindowsPath(_folded(cell)).parts or ("",)  # takes either slash
        found = self._by_name.get(name, [])
        for depth, folder in enumerate(reversed(folders), start=2):
            agreeing = [i for i in found if _folded("".join(i.parts[-depth:][:1])) == folder]
            if not agreeing:
                # It is another split's image of the same name, and not one that has been moved.
                is_other = depth == 2 and split_named_in(folder)
                return [i for i in found if not (is_other and split_named_in(i.parent.name))]
            found = agreeing
        return found


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def only_image(found: list[Path], split: str | None, naming: str) -> Path:
    """Return the single image file that matches a listed name; raise if none or several match."""
    if len(found) > 1 and split:
        own = [i for i in found if split in map(split_named_in, i.parts[-3:-1])]
        found = own or found
    if not found:
        raise ConfigError(f"{naming}, and there is no such image. Fix or remove that row.")
    if len(found) > 1:
        raise ConfigError(f"{naming}, which may be {found[0]} or {found[1]}. Give its whole path.")
    return found[0]


def placed_by_lists(labelled: Labelled, lists: Mapping[str, Path]) -> Labelled:
    """Return the images reassigned to splits according to list files such as `test.txt`."""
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
    """Raise an error if training images appear in an unused list file such as `test.txt`."""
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
    """Yield, for each line of a file of image names, a label for errors and the matching images."""
    lines = read_text(path, any_size=True).split("\n")
    for number, line in enumerate(map(str.strip, lines), start=1):
        if line and not line.startswith("#"):
            first = re.split(r"[\s,;]", line)[0].strip('"')
            yield f"{path}, row {number} names {line!r}", index.find(line) or index.find(first)
