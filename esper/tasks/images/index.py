"""Which image a row of a table, or a line of a list, stands for."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path, PureWindowsPath

from esper.errors import ConfigError
from esper.tasks.split_names import split_named_in


class ImageIndex:
    """Finds images as a table names them: by any end of their paths, with or without the suffix."""

    def __init__(self, images: Collection[Path]) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        for image in images:
            for name in (image.name, image.stem):
                self._by_name[_folded(name)].append(image)
        for name in filter(str.isdecimal, list(self._by_name)):  # a spreadsheet makes 7 of 007
            self._by_name.setdefault(str(int(name)), self._by_name[name])

    def find(self, cell: str) -> list[Path]:
        """Those whose folders agree with most of the cell's, which may be another machine's."""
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
    if len(found) > 1 and split:
        own = [i for i in found if split in map(split_named_in, i.parts[-3:-1])]
        found = own or found
    if not found:
        raise ConfigError(f"{naming}, and there is no such image. Mend or remove that row.")
    if len(found) > 1:
        raise ConfigError(f"{naming}, which may be {found[0]} or {found[1]}. Give its whole path.")
    return found[0]
