"""Where data sets are looked for, and where what is made from them is kept."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from esper.errors import ConfigError
from esper.files import full_path

# What people call the splits, in the names of folders, files and arrays.
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


def cache_folder() -> Path:
    return full_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "esper"


def data_folder(configured: str | None) -> Path:
    return full_path(configured or os.environ.get("ESPER_DATA") or cache_folder())


def users_path(path: str | None, task: str) -> Path:
    if path is None:
        raise ConfigError(f"task={task} needs task.path, the file or folder with your data.")
    if not Path(path).exists():
        raise ConfigError(f"task.path is {path}, and there is no such file or folder.")
    return Path(path)


def split_named_in(name: str) -> str | None:
    """The split in a name such as `x_test` or `TinyStories-valid.txt`. The last one counts."""
    words = reversed(re.split(r"[^a-z0-9]+", name.lower()))
    return next((SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES), None)


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The split of each name that has one.

    One such as `test_set` counts only beside one for training, since `test_tube` is a class.
    """
    named = {name: split for name in names if (split := split_named_in(name))}
    if {"train"} < set(named.values()):
        return named
    return {name: split for name, split in named.items() if name.lower() in SPLIT_NAMES}


def note_left_out(paths: Sequence[Path], reason: str) -> None:
    if paths:
        others = f" and {len(paths) - 1:,} more" if len(paths) > 1 else ""
        print(f"Left out, as {reason}: {paths[0]}{others}", file=sys.stderr)
