"""Reading the files that people write, and writing files that are never seen half done."""

import codecs
import errno
import io
import json
import os
import re
import secrets
import time
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import yaml

from esper.errors import ConfigError, EsperError
from esper.terminal import WINDOWS

MAX_TEXT_LENGTH = 1 << 20
LITTER = ("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir")
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
REPLACE_TRIES, REPLACE_PAUSE = 100, 0.1  # seconds


class NewerFormatError(ConfigError):
    """A later release wrote the file, so it is not to be taken for damaged."""


class WriteError(EsperError):
    """A file could not be written, as on a full disk."""


def full_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, with `~` expanded, so that it means the same from any folder."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (never raises)


def cache_folder() -> Path:
    return full_path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "esper"


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """UTF-8 or UTF-16, with or without a byte order mark, and with any line ends."""
    try:
        with path.open("rb") as file, io.TextIOWrapper(file, _encoding(file.peek(4096))) as text:
            yield text
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows in the zero bytes of its spaces and Latin letters.
    even, odd = start[::2].count(0), start[1::2].count(0)
    if even + odd <= len(start) // 50:
        return "utf-8-sig"
    return "utf-16-be" if even > odd else "utf-16-le"


def read_text(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(MAX_TEXT_LENGTH + 1)
    if len(text) > MAX_TEXT_LENGTH:
        raise ConfigError(f"{path} is over 1 MB, too large for a file of settings.")
    return text


def visible_files(folder: Path) -> list[Path]:
    """Every file below `folder`, in order, but for what systems and editors leave there."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        here = Path(parent).resolve()
        inside = (name for name in folders if not here.is_relative_to((here / name).resolve()))
        folders[:] = [name for name in inside if not is_litter(name)]  # and no link that loops
        found += [Path(parent, name) for name in names if not is_litter(name)]
    return sorted(found)


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in LITTER


def read_json(path: Path) -> Any:
    text = read_text(path)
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
    text = read_text(path)
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line}: {error.problem}.") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply.") from None
    except (ValueError, TypeError, yaml.YAMLError) as error:
        raise ConfigError(f"{path}: {error}") from None


def check_format(found: Any, newest: int, path: Path) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if found not in range(1, newest + 1):
        newer = isinstance(found, int) and found > newest
        remedy = "upgrade Esper to open it" if newer else f"Esper's own have the number {newest}"
        raise (NewerFormatError if newer else ConfigError)(
            f"{path} has format {found!r}; {remedy}."
        )


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` in one move: a reader, or a crash, finds the old content or the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        move_over(partial, path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise cannot_write(path, error) from None


def move_over(source: Path, target: Path) -> None:
    """Windows refuses while a reader, such as a virus scanner, has either open. Wait for it."""
    for _ in range(REPLACE_TRIES if WINDOWS else 0):
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(REPLACE_PAUSE)
    source.replace(target)


def cannot_write(path: Path, error: OSError) -> WriteError:
    remedy = "Free some space." if error.errno in NO_ROOM else "Check the folder's permissions."
    if WINDOWS and isinstance(error, PermissionError):
        remedy = "Close the program that has it open, or check the folder's permissions."
    return WriteError(f"Cannot write {path}: {error.strerror}. {remedy}")


def write_json(path: Path, value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    # A file name's undecodable byte becomes JSON's own escape, and reads back as it was.
    write_atomically(path, f"{text}\n".encode(errors="backslashreplace"))


def fresh_folder_name(label: str = "") -> str:
    """Differs even between runs that start in the same second."""
    stamp = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}"
    return f"{label}_{stamp}" if label else stamp


def _unique_keys(pairs: Iterable[tuple[Hashable, Any]]) -> dict[Hashable, Any]:
    mapping: dict[Hashable, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} is given twice. Keep one.")
        mapping[key] = value
    return mapping


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        return _unique_keys(self.construct_pairs(node, deep=True))


# YAML 1.1 would read 3e-4 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+\.?\d*[eE][-+]?\d+$"), list("-+0123456789")
)
