"""`provenance.json`: where a run came from, as far as its settings do not say."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from esper.errors import note_once
from esper.files import check_format, write_json

PROVENANCE_FILE = "provenance.json"
PROVENANCE_FORMAT = 1
DISTRIBUTION = "esper-morph"

_command: ContextVar[Sequence[str]] = ContextVar("command")


@dataclass(frozen=True)
class Launch:
    """One process's share of a run. A resume adds another."""

    first_round: int
    command: list[str]
    version: str
    commit: str | None
    plugins: dict[str, str | None]  # by module: the SHA-256 of its source, if that can be had
    blueprints: list[str]
    hardware: dict[str, Any]


@dataclass(frozen=True)
class Provenance:
    data: str  # a SHA-256 of the three splits
    launches: list[Launch]


def read_provenance(run_dir: Path) -> Provenance | None:
    """None for a run that was begun before Esper kept one, or whose own is damaged."""
    path = run_dir / PROVENANCE_FILE
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], PROVENANCE_FORMAT, path)
        return Provenance(stored["data"], [Launch(**each) for each in stored["launches"]])
    except (UnicodeError, json.JSONDecodeError, KeyError, TypeError):
        note_once(f"warning: {path} is damaged, so the run's data and plugins are not known.")
        return None


def write_provenance(run_dir: Path, provenance: Provenance) -> None:
    write_json(run_dir / PROVENANCE_FILE, {"format": PROVENANCE_FORMAT, **asdict(provenance)})


@contextmanager
def launched_by(command: Sequence[str]) -> Iterator[None]:
    """Credit runs to `command`. A sweep's job may be in a process that was started otherwise."""
    token = _command.set(command)
    try:
        yield
    finally:
        _command.reset(token)


def command_line() -> list[str]:
    # JSON cannot hold the bytes of a file name that is not UTF-8.
    return [os.fsencode(word).decode(errors="replace") for word in _command.get(sys.orig_argv)]


def naming_code(words: Iterable[str]) -> list[str]:
    """The arguments that a resume needs again: they run code, so no file may supply them."""
    return [word for word in words if word.lstrip("+").startswith(("plugins=", "trust="))]


@cache
def commit() -> str | None:
    """A checkout's, with `-dirty` if it has been edited; else that of the wheel's build."""
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            found = subprocess.run(describe, cwd=checkout, capture_output=True, check=True)
            return found.stdout.decode().strip()
    return metadata.distribution(DISTRIBUTION).read_text("extra_metadata/commit")


def this_machine() -> dict[str, Any]:
    return {
        "system": platform.platform(),
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_gb": round(psutil.virtual_memory().total / 2**30, 1),
    }


def _processor() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:  # `platform` has none on Linux
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
