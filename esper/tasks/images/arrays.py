"""This module reads images and labels from `.npz` or IDX arrays, and normalises their shapes."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from esper.errors import ConfigError, a_few, note
from esper.tasks.images.bundles import Array, is_bundle, open_bundle
from esper.tasks.images.data import check_memory
from esper.tasks.images.splits import Found
from esper.tasks.split_names import split_named_in, words_in
from esper.tasks.splitting import KEYS

ROLES = {**dict.fromkeys(("x", "images"), "x"), **dict.fromkeys(("y", "labels"), "y")}
CHANNEL_COUNTS = (1, 3, 4)
NAME_THEM = "Name a split's images and labels as in task.test=IMAGES+LABELS"
ARRAYS_SHOWN = 20

Pair = tuple[str, str]  # the names of images and of their labels


def read_arrays(root: Path | None, given: Mapping[str, Path]) -> tuple[Found, dict[str, list[str]]]:
    """Return each split's images and labels from `.npz` or IDX files, and where they came from."""
    chosen = {split: _named_pair(path, split) for split, path in given.items()}
    bundles = {path: open_bundle(path) for path, _ in chosen.values()}

    def unused(path: Path) -> list[str]:
        used = {name for source, pair in chosen.values() if source == path for name in pair}
        return [name for name in bundles[path] if name not in used]

    if root and is_bundle(root):
        bundles[root] = open_bundle(root)
        names = [name for name in unused(root) if (split_named_in(name) or "train") not in given]
        pairs = _pairs(names, root, needed="train" not in given)
        chosen |= {split: (root, pair) for split, pair in pairs.items()}
    if len({(path, pair[0]) for path, pair in chosen.values()}) < len(chosen):
        raise ConfigError("task.train, task.val and task.test must each name other arrays.")
    for path in bundles:
        if names := unused(path):
            note(f"Not used, of the arrays in {path}: {a_few(names, ARRAYS_SHOWN)}. {NAME_THEM}.")
    found = {
        split: labelled(bundles[path][x](), bundles[path][y](), f"{x} in {path}", f"{y} in {path}")
        for split, (path, (x, y)) in chosen.items()
    }
    return found, {split: [f"{x} and {y} in {path}"] for split, (path, (x, y)) in chosen.items()}


def _named_pair(path: Path, split: str) -> tuple[Path, Pair]:
    """Return the file that `path` refers to, and the names of a split's image and label arrays."""
    if is_bundle(path):
        pairs = _pairs(open_bundle(path), path, needed=True)
        if split not in pairs and len(pairs) > 1:
            raise ConfigError(f"{path} has several splits, but none for {split}. {NAME_THEM}.")
        return path, pairs.get(split) or next(iter(pairs.values()))
    if not is_bundle(path.parent):
        raise ConfigError(f"{KEYS[split]} is {path}, which is no .npz or folder of IDX files.")
    (x, _, y), names = path.name.partition("+"), list(open_bundle(path.parent))
    if x not in names or y not in names:
        raise ConfigError(
            f"{KEYS[split]} must name two arrays, as IMAGES+LABELS; got {path.name}. "
            f"{path.parent} has {a_few(names, ARRAYS_SHOWN)}."
        )
    return path.parent, (x, y)


def _pairs(names: Collection[str], source: Path, needed: bool) -> dict[str, Pair]:
    """Pair the names of image arrays with those of label arrays, by split."""
    roles: dict[str, dict[str, str]] = {}
    for name in names:
        if role := next((ROLES[word] for word in words_in(name) if word in ROLES), None):
            first = roles.setdefault(split_named_in(name) or "train", {}).setdefault(role, name)
            if first != name:
                raise ConfigError(f"{source} has both {first} and {name}. {NAME_THEM}.")
    if (needed and not roles) or any(len(pair) < 2 for pair in roles.values()):
        raise ConfigError(
            f"{source} must hold images and their labels, such as x and y; "
            f"it has {a_few(list(names), ARRAYS_SHOWN) or 'nothing'}. {NAME_THEM}."
        )
    return {split: (pair["x"], pair["y"]) for split, pair in roles.items()}


def labelled(x: Array, y: Array, x_name: str, y_name: str) -> tuple[Array, Array]:
    """Check image and label arrays for errors, and return them shaped (N, H, W, C) and (N,)."""
    pixels, labels = as_pixels(x, x_name), _labels(y, y_name)
    if len(pixels) != len(labels):
        raise ConfigError(f"{x_name} has {len(pixels):,} images, for {len(labels):,} labels.")
    return pixels, labels


def as_pixels(x: Array, name: str) -> Array:
    """Convert images to the shape (N, H, W, C), as uint8 or float32."""
    if x.ndim not in (3, 4) or not x.size or x.dtype.kind not in "buif":
        raise ConfigError(
            f"{name} must be numbers of shape (N, H, W), (N, H, W, C) or (N, C, H, W); "
            f"got {x.dtype} of shape {x.shape}."
        )
    if x.dtype != np.uint8:
        check_memory(4 * x.size, name, "Save it as bytes")
        with np.errstate(over="ignore"):
            x = x.astype(np.float32, copy=False)
        _check_finite(x, name)
    if x.ndim == 3:
        return x[..., None]
    _, first, middle, last = x.shape
    # The channel axis is the one of size 1, 3 or 4; else the one beside a square; else the shorter.
    is_first = max(
        (first in CHANNEL_COUNTS, middle == last, -first, True),
        (last in CHANNEL_COUNTS, middle == first, -last, False),
    )[-1]
    return x.transpose(0, 2, 3, 1) if is_first and first != last else x


def _labels(y: Array, name: str) -> Array:
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.dtype.kind == "f":
        _check_finite(y, name)
        if (y % 1).any():
            raise ConfigError(f"{name} must hold classes, and it has fractions.")
        y = y.astype(np.int64)
    if y.ndim == 2 and np.isin(y, (0, 1)).all() and (y.sum(1) == 1).all():  # one-hot
        y = y.argmax(1)
    if y.ndim != 1:
        raise ConfigError(f"{name} must have one label for each image; its shape is {y.shape}.")
    return y


def _check_finite(values: Array, name: str) -> None:
    if not (finite := np.isfinite(values)).all():
        entry = np.unravel_index(finite.argmin(), finite.shape)[0]
        raise ConfigError(f"{name} has NaN or infinity, first in entry {entry}.")
