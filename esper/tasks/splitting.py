"""This module divides a user's data into training, validation and test splits."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from esper.config import TaskConfig
from esper.errors import ConfigError, a_few, note, note_left_out
from esper.files import visible_files
from esper.tasks.split_names import split_named_in, splits_among

KEYS = {"train": "task.train", "validation": "task.val", "test": "task.test"}
NAME_THEM = "Name the splits with task.train=, task.val= and task.test="
PAPERWORK = ("readme", "license", "licence")

Names = tuple[str, ...]  # of the folders that lead to a file, and perhaps its own
HELD_OUT_SHARE, MOST_HELD_OUT = 0.15, 5000
COMMON_SHARE, FEWEST_COMMON = 0.01, 10  # an example with more repeats than both is no copy


@dataclass(frozen=True)
class SplitAssignment:
    """This records whether a file is for training, validation or testing, and what decided that."""

    split: str
    source: Path  # the file or folder that puts a file in that split
    names: Names  # the other parts of its path, one of which may be its class


def given_splits(config: TaskConfig) -> dict[str, Path]:
    """Return the paths that `task.train`, `task.val` and `task.test` name, by split."""
    values = zip(KEYS, (config.train, config.val, config.test), strict=True)
    given = {split: Path(value) for split, value in values if value}
    if len({path.resolve() for path in given.values()}) < len(given):
        raise ConfigError("task.train, task.val and task.test must each name other data.")
    if not config.path and "train" not in given:
        raise ConfigError(
            f"task={config.dataset} needs task.path, the file or folder with your data, "
            "or task.train."
        )
    return given


def files_in(path: Path, key: str) -> list[Path]:
    """List the files at or below `path`, which the setting `key` names and which must exist."""
    if not path.exists():
        raise ConfigError(f"{key} is {path}, and there is no such file or folder.")
    return visible_files(path) if path.is_dir() else [path]


def users_files(
    config: TaskConfig, suffixes: Sequence[str], alone: Sequence[str] = ()
) -> list[Path]:
    """List the user's data files with these suffixes, under `task.path` and the splits' paths."""
    sources = {KEYS[split]: path for split, path in given_splits(config).items()}
    sources |= {"task.path": Path(config.path)} if config.path else {}
    found = {key: files_in(path, key) for key, path in sources.items()}
    kinds, used = f"{' or '.join(suffixes)} file", set()
    for key, files in found.items():
        if sources[key].is_dir():
            files = [file for file in files if file.stem.lower() not in PAPERWORK]
        accepted = suffixes if sources[key].is_dir() else (*suffixes, *alone)
        used |= {file for file in files if file.suffix.lower() in accepted}
        if used.isdisjoint(files):
            raise ConfigError(f"{sources[key]} is no {kinds}, and no folder that has one.")
    unused = {file for files in found.values() for file in files} - used
    note_left_out(sorted(unused), f"no {kinds} with data")
    return sorted(used)


def files_by_split(config: TaskConfig, files: Collection[Path]) -> dict[str, list[Path]]:
    """Return data files grouped into train, validation and test, by the settings or their names."""
    root = Path(config.path or "")
    inside = (file for file in files if config.path and root in file.parents)
    names = {file: (*file.relative_to(root).parts[:-1], file.stem) for file in inside}
    found: dict[str, list[Path]] = {}
    for file, place in place_files(config, files, names).items():
        found.setdefault(place.split, []).append(file)
    return found


def place_files(
    config: TaskConfig,
    files: Collection[Path],
    names: Mapping[Path, Names],
    classes: bool = False,
    elsewhere: Collection[str] = (),
) -> dict[Path, SplitAssignment]:
    """Return each data file's split (train, validation or test), and report files left out.

    Args:
        config: The settings.
        files: All the data files.
        names: For each file below `task.path`, the parts of its path that may name a split.
        classes: Whether some of these names are classes.
        elsewhere: The splits that the caller has filled in another way.
    """
    given, root = given_splits(config), Path(config.path or "")
    innermost_first = sorted(given.items(), key=lambda pair: -len(pair[1].parts))
    by_name, places, unnamed, spare = _named_places(root, names, classes), {}, [], []
    for file in files:
        outright = ((s, path) for s, path in innermost_first if file.is_relative_to(path))
        if found := next(outright, None):
            places[file] = SplitAssignment(*found, file.relative_to(found[1]).parts[:-1])
        elif file in by_name and by_name[file].split not in given:
            places[file] = by_name[file]
        elif file in by_name or "train" in given:
            spare.append(file)
        else:
            unnamed.append(file)
    note_left_out(spare, "not in task.train, task.val or task.test")
    sources = {place.split: place.source for place in places.values()}
    training, unlabelled = sources.get("train"), []
    for file in unnamed:
        own = names.get(file, ())
        if classes and training and len(set(own) - set(training.parts)) < min(len(sources), 2):
            unlabelled.append(file)  # loose, or in a flat folder beside two splits
        elif training:
            _refuse(file, f"is in no split, though {training} is for training", root)
        elif not classes and any(split_named_in(name) not in (None, "train") for name in own):
            _refuse(file, "may be meant for validation or testing", root)
        else:
            places[file] = SplitAssignment("train", root, own)
    note_left_out(unlabelled, "in no split and no class folder")
    _check_splits(places.values(), given, elsewhere)
    return places


def _named_places(
    root: Path, names: Mapping[Path, Names], classes: bool
) -> dict[Path, SplitAssignment]:
    """Assign files to splits by names in their paths, such as a folder called `test`."""
    distinct = set(filter(None, names.values()))
    shared = shared_depth(distinct)
    neighbours, last = defaultdict(set), defaultdict(set)
    for own in distinct:
        last[own[:-1]].add(own[-1])
        for depth, name in enumerate(own):
            neighbours[own[:depth]].add(name)
    splits = {
        above: splits_among(some, last[above] if classes else ())
        for above, some in neighbours.items()
    }

    def found_from(start: int) -> dict[Names, SplitAssignment]:
        places = {}
        for own in distinct:
            depths = (n for n in range(start, len(own)) if own[n] in splits[own[:n]])
            if (n := next(depths, None)) is not None:
                source = root.joinpath(*own[: n + 1])
                places[own] = SplitAssignment(
                    splits[own[:n]][own[n]], source, own[:n] + own[n + 1 :]
                )
        return places

    places = found_from(shared)
    if all(place.split == "train" for place in places.values()):
        # With nothing held out, a folder of pictures that is called `train` is a class.
        places = {own: p for own, p in places.items() if not classes or len(own) > shared + 1}
        places = places or {
            o: p for o, p in found_from(0).items() if o[:shared] != p.names[:shared]
        }
    return {file: places[own] for file, own in names.items() if own in places}


def shared_depth(names: Collection[Names]) -> int:
    """Return the length of the prefix that all the paths have in common."""
    levels = zip(*names, strict=False)
    return len(list(takewhile(lambda level: len(set(level)) == 1, levels)))


def _refuse(file: Path, doubt: str, root: Path) -> None:
    raise ConfigError(f"{file} {doubt}. {NAME_THEM}. To train on all of it: task.train={root}")


def _check_splits(
    places: Iterable[SplitAssignment], given: Mapping[str, Path], elsewhere: Collection[str]
) -> None:
    sources = {split: given[split] for split in elsewhere} | {p.split: p.source for p in places}
    for split in given.keys() - sources.keys():
        raise ConfigError(
            f"{KEYS[split]} is {given[split]}, which has no labelled data of its own."
        )
    if "train" not in sources:
        found = " and ".join(f"{source} for {split}" for split, source in sources.items())
        raise ConfigError(f"There is {found}, but nothing for training. {NAME_THEM}.")


def origins(sources: Mapping[str, Iterable[Path | str]]) -> str:
    """Describe where each split's data comes from, for the console."""
    listed = {split: a_few(list(dict.fromkeys(map(str, some)))) for split, some in sources.items()}
    return "".join(
        f"\n  {split}: {listed.get(split) or 'cut from the training data'}" for split in KEYS
    )


def held_out_size(count: int) -> int:
    """Return how many of `count` examples to hold out for validation or for testing."""
    return min(max(1, round(HELD_OUT_SHARE * count)), MOST_HELD_OUT)


def hold_out_with_copies(
    examples: Tensor, labels: Tensor, keys: NDArray[Any], size: int, split: str
) -> Tensor:
    """Return a mask that holds out about `size` of some shuffled examples, each with its copies.

    An example that is a large part of the data or of its class is a common case, and no copy.
    Its repeats are divided like any other examples, or the held-out split would not be typical.

    Args:
        examples: Indices into `labels` and `keys`, in random order.
        labels: The class of every example.
        keys: A value for every example, which copies share.
        size: The number of examples to hold out.
        split: The name of the held-out split, for a message.
    """
    if size >= len(examples):
        raise ConfigError(f"task.val_size must be under {len(examples):,}; got {size:,}.")
    ordered, own = examples.sort().values, labels[examples]
    _, first, group, counts = np.unique(
        keys[ordered.numpy()], return_index=True, return_inverse=True, return_counts=True
    )
    places = torch.searchsorted(ordered, examples)
    originals = ordered[torch.from_numpy(first[group])][places]
    repeats = torch.from_numpy(counts[group])[places]
    smallest = torch.full((len(labels),), len(labels))  # of the classes among an example's copies
    smallest.scatter_reduce_(0, originals, own.bincount()[own], "amin")
    is_common = repeats > max(FEWEST_COMMON, COMMON_SHARE * len(examples))
    originals = examples.where(is_common | (3 * repeats > smallest[originals]), originals)
    distinct = examples[originals == examples]
    held = _stratified(labels[distinct], size * len(distinct) / len(examples), split)
    return torch.isin(originals, distinct[held])


def note_copies(keys: Mapping[str, NDArray[Any]], what: str) -> None:
    """Say how many held-out examples are also in the training split, given each split's keys."""
    for split in (split for split in keys if split != "train"):
        if copies := np.isin(keys[split], keys["train"]).sum():
            note(
                f"warning: {copies:,} of the {len(keys[split]):,} {split} {what} are also among "
                f"the training {what}, so the {split} score may be too good for new {what}."
            )


def _stratified(labels: Tensor, size: float, split: str) -> Tensor:
    """Return a mask that holds out about `size` examples, in proportion to each class's size."""
    held = torch.zeros(len(labels), dtype=torch.bool)
    for members in labels.argsort(stable=True).split(labels.bincount().tolist()):
        share = max(1, round(len(members) * size / len(labels)))
        held[members[: min(share, len(members) - 1)]] = True
    if not held.any():
        raise ConfigError(f"There are too few examples for a {split} split. A class needs three.")
    return held
