"""This module holds the errors that a user can fix, and prints Esper's notes to stderr."""

import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache

# Control characters other than tab and newline, and a file name's bytes that were not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class EsperError(Exception):
    """This is the base class of the errors that a user can fix, whose messages say how."""


class ConfigError(EsperError, ValueError):
    """This error is raised for an invalid setting, or an invalid file of settings."""


def not_registered(key: str, name: str, known: list[str]) -> ConfigError:
    """Build the error for a setting whose value is not a registered name."""
    return ConfigError(
        f"{key} must be one of {', '.join(known)}; got {name!r}. "
        "If it is your own, import the module that registers it, or name that in plugins=."
    )


@contextmanager
def users_code(problem: str, advice: str = "") -> Iterator[None]:
    """Turn any exception from a user's code into a `ConfigError` that states `problem`."""
    try:
        yield
    except EsperError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ConfigError(f"{problem} ({cause}). {advice}".strip()) from error


def note(message: str) -> None:
    """Print a line to stderr, unless stderr has been closed."""
    with suppress(OSError):
        print(legible(message), file=sys.stderr, flush=True)


@cache
def note_once(message: str) -> None:
    """Print a line to stderr, unless this process has printed it before."""
    note(message)


def note_left_out(paths: Sequence[object], reason: str) -> None:
    """Tell the user which files or columns go unused, if any do, and why."""
    if paths:
        note(f"Left out, as {reason}: {a_few(paths)}")


def a_few(names: Sequence[object], most: int = 2) -> str:
    """List the first few names and count the rest, as in `a, b and 3 more`."""
    others = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + others


def legible(text: str) -> str:
    """Escape terminal control characters, and characters that UTF-8 cannot encode."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def shell_word(text: str) -> str:
    """Quote one argument of a command that the user may paste into a shell."""
    return f'"{text}"' if sys.platform == "win32" else shlex.quote(text)
