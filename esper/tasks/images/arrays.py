"""Images in arrays: an `.npz`, or IDX files as MNIST ships them."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esper.errors import ConfigError
from esper.files import visible_files
from esper.tasks.folders import split_named_in
from esper.tasks.images.sizes import check_memory
from esper.tasks.images.splits import Found

Array = NDArray[Any]
ROLES = {**dict.fromkeys(("x", "images"), "x"), **dict.fromkeys(("y", "labels"), "y")}
IDX_NAME = re.compile(r"idx\d-ubyte(\.gz)?$", re.IGNORECASE)
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
CHANNEL_COUNTS = (1, 3, 4)


def read_npz(path: Path) -> Found:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {name.removesuffix(".npy"): name for name in archive.namelist()}
            pairs = _pairs(members, path)
            used = {name: members[name] for pair in pairs.values() for name in pair}
            size = sum(archive.getinfo(member).file_size for member in used.values())
            check_memory(size, str(path), "Save fewer or smaller images")
            arrays = {name: _read_member(archive, member, path) for name, member in used.items()}
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"Cannot read {path} as an .npz file: {error}.") from None
    return {
        split: labelled(arrays[x], arrays[y], f"{x} in {path}", f"{y} in {path}")
        for split, (x, y) in pairs.items()
    }


def _read_member(archive: zipfile.ZipFile, member: str, path: Path) -> Array:
    try:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, MemoryError) as error:
        pickled = "it holds Python objects, which Esper never unpickles. Save numbers or strings"
        cause = pickled if "pickle" in str(error) else error
        raise ConfigError(f"Cannot read {member} in {path}: {cause}.") from None


def idx_files(folder: Path) -> dict[str, Path]:
    """By name. Where a file is there both plain and gzipped, one of them."""
    files = (path for path in visible_files(folder) if IDX_NAME.search(path.name))
    found: dict[str, Path] = {}
    for path in files:
        first = found.setdefault(path.name.lower().removesuffix(".gz"), path)
        if first.parent not in path.parents and path.parent not in first.parents:
            raise ConfigError(f"There are two sets: {first} and {path}. Name the folder of one.")
    return found


def read_idx(files: Mapping[str, Path]) -> Found:
    pairs = _pairs(files, next(iter(files.values())).parent)
    paths = {split: (files[x], files[y]) for split, (x, y) in pairs.items()}
    return {s: labelled(_read_idx(x), _read_idx(y), str(x), str(y)) for s, (x, y) in paths.items()}


def _read_idx(path: Path) -> Array:
    try:
        with path.open("rb") as raw:
            # By content, since a browser may unpack a file and leave its name.
            file: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            _, code, rank = struct.unpack(">HBB", file.read(4))
            shape, dtype = (
                struct.unpack(f">{rank}I", file.read(4 * rank)),
                np.dtype(IDX_TYPES[code]),
            )
            size = math.prod(shape) * dtype.itemsize
            check_memory(size, str(path), "Use a part of it")
            return np.frombuffer(file.read(size), dtype).reshape(shape)
    except ConfigError:
        raise
    except (OSError, EOFError, KeyError, ValueError, struct.error, zlib.error):
        raise ConfigError(f"{path} cannot be read, is cut short, or is no IDX file.") from None


def _pairs(names: Iterable[str], source: Path) -> dict[str, tuple[str, str]]:
    """By split, the names of its images and of its labels."""
    roles: dict[str, dict[str, str]] = {}
    for name in names:
        words = re.split(r"[^a-z0-9]+", name.lower())
        if role := next((ROLES[word] for word in words if word in ROLES), None):
            first = roles.setdefault(split_named_in(name) or "train", {}).setdefault(role, name)
            if first != name:
                raise ConfigError(f"{source} has both {first} and {name}. Keep one.")
    if not roles or any(len(pair) < 2 for pair in roles.values()):
        raise ConfigError(
            f"{source} must hold images and their labels, such as x and y; "
            f"it has {', '.join(names) or 'nothing'}."
        )
    return {split: (pair["x"], pair["y"]) for split, pair in roles.items()}


def labelled(x: Array, y: Array, x_name: str, y_name: str) -> tuple[Array, Array]:
    pixels, labels = _pixels(x, x_name), _labels(y, y_name)
    if len(pixels) != len(labels):
        raise ConfigError(f"{x_name} has {len(pixels):,} images, for {len(labels):,} labels.")
    return pixels, labels


def _pixels(x: Array, name: str) -> Array:
    """(N, H, W, C), as bytes or as float32."""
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
    # The channels are a usual number of them, else the odd one out of a square, else the fewer.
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
