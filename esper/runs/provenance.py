"""This module records which command, code, data and machine made a run or another result."""

import ast
import hashlib
import inspect
import json
import os
import platform
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from functools import cache, partial
from importlib import metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from esper.errors import note_once
from esper.files import check_format, write_json

PROVENANCE_FILE = "provenance.json"
PROVENANCE_FORMAT = 2  # 1 has no `race_rounds`, `source` or `no_sizing`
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
    race_rounds: int | None = None  # the length of its race; None if that was not recorded
    source: str | None = None  # a SHA-256 of the file that `policy.recipe` or `init_from` named
    no_sizing: str | None = None  # why `start_small` had no effect, if it was set and had none


def read_provenance(run_dir: Path) -> Provenance | None:
    """Return the run's record of commands, code and data, or None if it is missing or damaged."""
    path = run_dir / PROVENANCE_FILE
    if not path.is_file():
        return None
    try:
        stored = json.loads(path.read_bytes())
        check_format(stored["format"], PROVENANCE_FORMAT, path)
        launches = [Launch(**each) for each in stored["launches"]]
        later = {key: stored.get(key) for key in ("race_rounds", "source", "no_sizing")}
        return Provenance(stored["data"], launches, **later)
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


def code_fingerprint(*code: ModuleType | Callable[..., Any]) -> str:
    """Return a hash of some code that ignores its comments, docstrings, layout and place.

    A package stands for all of its files. A function or a class stands for its own definition, and
    not for what it calls. One without source, such as a built-in, stands for its name.
    """
    trees = [_outline(ast.parse(source)) for each in code for source in _sources(each)]
    return hashlib.sha256(ascii(trees).encode()).hexdigest()[:16]


def about_other_code(what: str, made_by: Iterable[str | None], now: str) -> str | None:
    """Return a sentence on the stored results whose code's fingerprint is not `now`, if any."""
    counts = Counter("unknown" if each is None else "other" for each in made_by if each != now)
    kinds = " and ".join(f"{kind} code ({count:,})" for kind, count in sorted(counts.items()))
    if not kinds:
        return None
    return (
        f"Some {what} were made by {kinds}. They are used as they are, "
        "though a blueprint or a host may have changed. Delete them to measure again."
    )


def _sources(code: Any) -> list[str] | list[bytes]:
    while isinstance(code, partial):
        code = code.func
    if folders := getattr(code, "__path__", None):
        files = (file for folder in folders for file in Path(folder).rglob("*.py"))
        return [file.read_bytes() for file in sorted(files, key=Path.as_posix)]
    code = code if hasattr(code, "__name__") else type(code)
    try:
        if code.__name__ == "<lambda>":  # its lines alone may not parse
            return ["".join(inspect.findsource(code)[0])]
        source = inspect.getsource(code)
    except (OSError, TypeError):
        return [f"_ = {code.__name__!r}"]
    return [f"if True:\n{source}" if source.startswith((" ", "\t")) else source]


def _outline(node: Any) -> Any:
    """Return a syntax tree as plain values. Unlike `ast.dump`, it is the same in each Python."""
    if isinstance(node, ast.Constant):
        return [node.value]
    if isinstance(node, ast.JoinedStr):  # some versions pad an f-string with empty text
        return "f", [each for each in _outline(node.values) if each != [""]]
    if isinstance(node, ast.AST):  # a later Python adds fields, which older syntax leaves empty
        fields = ((name, _outline(value)) for name, value in sorted(ast.iter_fields(node)))
        return type(node).__name__, [each for each in fields if each[1] not in (None, [])]
    if isinstance(node, list):
        return [_outline(each) for each in node if not _is_docstring(each)]
    return node


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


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
