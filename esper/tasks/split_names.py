"""This module recognises names of files, folders or columns that mean train, validation or test."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from esper.errors import ConfigError

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
MOST_SPLITS = 3
_WORD = rf"(?<![a-z])({'|'.join(SPLIT_NAMES)})"
_FILLER = r"(?:[\W_\d]*(?:data|set|image|split)s?)*"
_ANYWHERE = re.compile(rf"{_WORD}{_FILLER}(?![a-z])")
_AT_THE_END = re.compile(rf"{_WORD}{_FILLER}[\W_\d]*$")


def words_in(name: str) -> list[str]:
    """Split a name into lower-case words, at punctuation and at changes of case."""
    return re.findall(r"[^\W_]+", _lowered(name))


def _lowered(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


def split_named_in(name: str) -> str | None:
    """Return the one split that a name such as `x_test` or `TestSet2` mentions, if any."""
    splits = {SPLIT_NAMES[word] for word in _ANYWHERE.findall(_lowered(name))}
    return splits.pop() if len(splits) == 1 else None


def splits_among(names: Iterable[str], maybe_classes: Collection[str] = ()) -> dict[str, str]:
    """Return which of some file or folder names denote train, validation or test data, as a map.

    `seg_test` and `test_set` do. `test_tube` does only beside a name for training, and if it
    may be a class, only beside `train_tube`.
    """
    named = {name: split for name in names if (split := split_named_in(name))}
    groups: dict[str | None, set[str]] = defaultdict(set)
    for name in named:
        groups[_ANYWHERE.sub("", _lowered(name))].add(name)
    groups[None] = {name for name in named if name not in maybe_classes}
    paired = {
        n for group in groups.values() if {"train"} < set(map(named.get, group)) for n in group
    }
    return {
        n: split for n, split in named.items() if n in paired or _AT_THE_END.search(_lowered(n))
    }


def splits_in_column(
    name: str, cells: Iterable[str], path: Path, keys: str = ""
) -> dict[str, str] | None:
    """Map a table column's values to train/validation/test, or return None if it is ordinary data.

    An ambiguous column is refused. `keys` names the settings that mark it as an ordinary column.
    """
    values, flagged = set(cells), splits_among([name]).get(name)
    if flagged and words_in(name)[0] in ("is", *SPLIT_NAMES):
        flags = {value: FLAGS.get(value.lower().removesuffix(".0")) for value in values}
        if None not in flags.values():
            others = "test" if flagged == "train" else "train"
            return {value: flagged if flag else others for value, flag in flags.items()}
    exact = {SPLIT_NAMES[word] for word in SPLIT_NAMES.keys() & map(str.lower, values)}
    is_short = 1 < len(values) <= MOST_SPLITS
    is_marked = name.lower() in SPLIT_NAMES and "" in values  # as by an x in some rows
    is_likely = {"train"} < exact or (is_short and (is_marked or splits_among(values)))
    if name.lower() != "split" and not is_likely:
        return None
    splits = {value: split for value in values if (split := split_named_in(value))}
    if unknown := values - splits.keys():
        raise ConfigError(
            f"{name!r} in {path} seems to give the splits, and {min(unknown)!r} is none. "
            f"Write train, val or test there{f', or name the column in {keys}' if keys else ''}."
        )
    return splits
