"""This module reads the text files that people write, and writes files atomically."""

import errno
import gzip
import io
import json
import os
import secrets
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TextIO

import webencodings
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from esper.errors import ConfigError, EsperError

MAX_SETTINGS_BYTES = 1 << 20
ZERO_BYTES = "it has zero bytes, as UTF-16 does"  # UTF-8 allows them, so decoding would pass
LITTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir")
ABANDONED_AFTER = 3600  # seconds without a write to a partial file
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class NewerFormatError(ConfigError):
    """This error is raised for a file whose format is from a newer release of Esper."""


class WriteError(EsperError):
    """This error is raised when a file cannot be written, as on a full disk."""


def full_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` as an absolute path, with `~` expanded."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (never raises)


def cache_folder() -> Path:
    """Return the folder in which Esper caches downloads and compiled kernels."""
    return full_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "esper"


def data_folder(configured: str | None) -> Path:
    """Return the folder for data sets: the configured one, `$ESPER_DATA`, or the cache."""
    return full_path(configured or os.environ.get("ESPER_DATA") or cache_folder())


def read_text(path: Path, any_size: bool = False) -> str:
    """Read a whole file of UTF-8, or of UTF-16 with a byte order mark, with any line ends.

    A file of over 1 MB is refused unless `any_size`.
    """
    with _reading(path) as file:
        content = file.read(-1 if any_size else MAX_SETTINGS_BYTES + 1)
        if len(content) > MAX_SETTINGS_BYTES and not any_size:
            raise ConfigError(f"{path} is over 1 MB, too large for a file of settings.")
        text: str = webencodings.decode(content, "utf-8", errors="strict")[0]
    if "\0" in text[: io.DEFAULT_BUFFER_SIZE]:
        raise _not_utf8(path, ZERO_BYTES)
    return text.replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def stream_text(path: Path) -> Iterator[TextIO]:
    """Open a UTF-8 file that may be too large to read whole."""
    with _reading(path) as file, io.TextIOWrapper(file, "utf-8-sig") as text:
        if b"\0" in file.peek(io.DEFAULT_BUFFER_SIZE):
            raise _not_utf8(path, ZERO_BYTES)
        yield text


@contextmanager
def _reading(path: Path) -> Iterator[io.BufferedReader]:
    """Open a plain or gzipped file, and report a failure to read or decode it by its cause."""
    try:
        opened: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with opened(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot read {path}: {cause}.") from None
    except UnicodeDecodeError as error:
        byte = error.object[error.start]
        raise _not_utf8(path, f"it has the byte {byte:#x}, which is not valid there") from None


def _not_utf8(path: Path, cause: str) -> ConfigError:
    return ConfigError(f"{path} is not UTF-8 text: {cause}. Save it as UTF-8.")


def visible_files(folder: Path) -> list[Path]:
    """List the files below `folder` in order, without hidden files and system files."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        inside = (name for name in folders if not here.is_relative_to((here / name).resolve()))
        folders[:] = [name for name in inside if not is_litter(name)]  # skips cyclic links too
        found += [Path(parent, name) for name in names if not is_litter(name)]
    return sorted(found)


def is_litter(name: str) -> bool:
    """Return whether a file is hidden, or is one that systems leave, such as `Thumbs.db`."""
    return name.startswith(".") or name.lower() in LITTER


def read_json(path: Path, any_size: bool = False) -> Any:
    """Parse a JSON file, and refuse duplicate keys. An error names the line and the cause."""
    text = read_text(path, any_size)
    try:
        return json.loads(text, object_pairs_hook=_unique_keys)
    except json.JSONDecodeError as error:
        before, rest = text[: error.pos].rstrip(), text[error.pos :]
        line, reason = error.lineno, error.msg
        if rest.startswith(("//", "/*", "#")):
            reason = "JSON allows no comments"
        elif before.endswith(",") and rest.startswith(("}", "]")):
            line, reason = before.count("\n") + 1, "JSON allows no trailing comma"
        raise ConfigError(f"{path}, line {line}: {reason}.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None


def read_yaml(path: Path) -> Any:
    """Parse a file as YAML 1.2, in which `3e-4` is a number and duplicate keys are an error."""
    text = read_text(path)
    try:
        return YAML(typ="safe", pure=True).load(text)
    except MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.") from None
    except (ValueError, TypeError, YAMLError) as error:
        raise ConfigError(f"{path}: {error}") from None


def as_yaml(value: Any, inline_leaves: bool = False) -> str:
    """Format `value` as YAML. With `inline_leaves`, each innermost collection takes one line."""
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.default_flow_style, yaml.width = None if inline_leaves else False, 200
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(value, text)
    return text.getvalue()


def check_format(found: Any, newest: int, path: Path) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if found not in range(1, newest + 1):
        newer = isinstance(found, int) and found > newest
        remedy = "upgrade Esper to open it" if newer else f"Esper's own have the number {newest}"
        raise (NewerFormatError if newer else ConfigError)(
            f"{path} has format {found!r}; {remedy}."
        )


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that a reader, or a crash, finds either the old content or the new.

    Several processes may write to one path at once, as the ranks of a distributed run do.
    """
    _remove_abandoned_writes(path.parent)
    partial = path.with_name(f".esper-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        with suppress(OSError):
            partial.unlink()


@cache
def _remove_abandoned_writes(folder: Path) -> None:
    """Remove the partial files that killed processes have left in a folder."""
    with suppress(OSError):
        for partial in folder.glob(".esper-*.partial"):
            if time.time() - partial.stat().st_mtime > ABANDONED_AFTER:
                partial.unlink()


def cannot_write(path: Path, error: OSError) -> WriteError:
    """Build the error for a failed write, with its likely remedy."""
    remedy = "Free some space." if error.errno in NO_ROOM else "Check the folder's permissions."
    return WriteError(f"Cannot write {path}: {error.strerror}. {remedy}")


def write_json(path: Path, value: Any) -> None:
    """Write `value` to a JSON file atomically."""
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    # A file name's undecodable byte becomes JSON's own escape, and reads back as it was.
    write_atomically(path, f"{text}\n".encode(errors="backslashreplace"))


def fresh_folder_name(label: str = "") -> str:
    """Make a unique folder name from `label`, the time and a random suffix."""
    stamp = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
    return f"{label}_{stamp}" if label else stamp


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice. Keep one.")
        mapping[key] = value
    return mapping
