"""This module records a run's command, code, data and machine in `provenance.json`."""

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
    """A launch records the command, code and hardware of one start or resume of a run."""

    first_round: int
    command: list[str]
    version: str
    commit: str | None
    plugins: dict[str, str | None]  # by module: the SHA-256 of its source, if that can be had
    blueprints: list[str]
    hardware: dict[str, Any]


@dataclass(frozen=True)
class Provenance:
    """This class records how a run was produced: its data's hash and each command that ran it."""

    data: str  # a SHA-256 of the three splits
    launches: list[Launch]


def read_provenance(run_dir: Path) -> Provenance | None:
    """Return the run's record of commands, code and data, or None if it is missing or damaged."""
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
    """Write `provenance.json` into a run's folder."""
    write_json(run_dir / PROVENANCE_FILE, {"format": PROVENANCE_FORMAT, **asdict(provenance)})


@contextmanager
def launched_by(command: Sequence[str]) -> Iterator[None]:
    """Record `command` as the command line of any run that starts inside the block."""
    token = _command.set(command)
    try:
        yield
    finally:
        _command.reset(token)


def command_line() -> list[str]:
    """Return the command line to record for the current run."""
    # JSON cannot hold the bytes of a file name that is not UTF-8.
    return [os.fsencode(word).decode(errors="replace") for word in _command.get(sys.orig_argv)]


def naming_code(words: Iterable[str]) -> list[str]:
    """Return the `plugins=` and `trust=` arguments, which must be repeated to resume a run."""
    return [word for word in words if word.lstrip("+").startswith(("plugins=", "trust="))]


@cache
def commit() -> str | None:
    """Return the git commit of Esper's checkout or wheel, with `-dirty` if it was edited."""
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / ".git").exists():
        with suppress(OSError, subprocess.CalledProcessError):
            describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            found = subprocess.run(describe, cwd=checkout, capture_output=True, check=True)
            return found.stdout.decode().strip()
    return metadata.distribution(DISTRIBUTION).read_text("extra_metadata/commit")


def this_machine() -> dict[str, Any]:
    """Describe this machine's operating system, processor and memory."""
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
