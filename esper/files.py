"""Reading the files that people write, and writing files that are never seen half done."""

import codecs
import errno
import json
import os
import re
import secrets
import time
from collections.abc import Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from esper.errors import ConfigError, EsperError

MAX_TEXT_BYTES = 1 << 20
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def full_path(path: str | os.PathLike[str]) -> Path:
    """Absolute, with `~` expanded, so that it means the same from any folder."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (never raises)


def read_text(path: Path) -> str:
    """Decode UTF-8 or UTF-16, with or without a byte order mark."""
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    if len(raw) > MAX_TEXT_BYTES:
        raise ConfigError(f"{path} is over 1 MB, too large for a file of settings.")
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    else:
        encoding = {0: "utf-16-be", 1: "utf-16-le"}.get(raw.find(b"\0"), "utf-8-sig")
    try:
        return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None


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
        raise ConfigError(f"{path} has format {found!r}; {remedy}.")


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` in one move: a reader, or a crash, finds the old content or the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise cannot_write(path, error) from None


def cannot_write(path: Path, error: OSError) -> EsperError:
    remedy = "Free some space." if error.errno in NO_ROOM else "Check the folder's permissions."
    return EsperError(f"Cannot write {path}: {error.strerror}. {remedy}")


def write_json(path: Path, value: Any) -> None:
    text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
    write_atomically(path, f"{text}\n".encode())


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
