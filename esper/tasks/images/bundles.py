"""This module reads bundles of named arrays: an `.npz` file, or a folder of MNIST's IDX files."""

import gzip
import math
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from esper.errors import ConfigError
from esper.files import visible_files
from esper.tasks.images.data import check_memory

Array = NDArray[Any]
Bundle = dict[str, Callable[[], Array]]  # by name, what reads each array
IDX_NAME = re.compile(r"idx\d-ubyte(\.gz)?$", re.IGNORECASE)
IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


def is_bundle(path: Path) -> bool:
    """Return whether a path is an `.npz` file or a folder of IDX files."""
    return bool(_idx_files(path)) if path.is_dir() else _is_npz(path)


def open_bundle(path: Path) -> Bundle:
    """Map the name of each array in an `.npz` file or IDX folder to a function that reads it."""
    if not _is_npz(path):
        return {name: partial(_read_idx, file) for name, file in _idx_files(path).items()}
    with _archive(path) as archive:
        return {n.removesuffix(".npy"): partial(_read_member, path, n) for n in archive.namelist()}


def _is_npz(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and path.is_file()


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ConfigError(f"Cannot read {path} as an .npz file: {error}.") from None


def _read_member(path: Path, member: str) -> Array:
    with _archive(path) as archive, archive.open(member) as file:
        check_memory(archive.getinfo(member).file_size, str(path), "Save fewer or smaller images")
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except (ValueError, MemoryError) as error:
            pickled = "it holds Python objects, which Esper never unpickles"
            cause = f"{pickled}. Save numbers or strings" if "pickle" in str(error) else error
            raise ConfigError(f"Cannot read {member} in {path}: {cause}.") from None


def _idx_files(folder: Path) -> dict[str, Path]:
    """Map names to the IDX files below a folder, counting a file and its gzipped copy once."""
    files = (path for path in visible_files(folder) if IDX_NAME.search(path.name))
    found: dict[str, Path] = {}
    for path in files:
        first = found.setdefault(path.name.lower().removesuffix(".gz"), path)
        if first.parent not in path.parents and path.parent not in first.parents:
            raise ConfigError(f"There are two sets: {first} and {path}. Name the folder of one.")
    return found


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
