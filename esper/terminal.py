"""Text on its way to a terminal, which may know only ASCII, or be a pipe that nobody reads."""

import codecs
import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import TextIO

WINDOWS = sys.platform == "win32"
NEAREST = "esper.nearest"  # an error handler for encoders
_STAND_INS = {"−": "-", "–": "-", "×": "x", "±": "+/-", "α": "alpha", "→": "->", "…": "..."}
# Control characters but for tab and newline, and the bytes of a file name that were no UTF-8.
_UNSHOWABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def _nearest(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    unknown = error.object[error.start : error.end]
    return "".join(_STAND_INS.get(each, ascii(each)[1:-1]) for each in unknown), error.end


codecs.register_error(NEAREST, _nearest)


def legible(text: str) -> str:
    """With what a terminal would obey, or an encoder refuse, spelled out as Python does."""
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class Screen:
    """`sys.stdout` or `sys.stderr`, as a file that no write fails on."""

    def __init__(self, name: str = "stdout") -> None:
        self._name = name

    @property
    def _stream(self) -> TextIO:
        stream: TextIO = getattr(sys, self._name)
        return getattr(stream, "rich_proxied_file", stream)  # a progress bar puts a proxy there

    @property
    def encoding(self) -> str:
        return getattr(self._stream, "encoding", None) or "utf-8"

    def write(self, text: str) -> int:
        with self._forgiving():
            self._stream.write(text.encode(self.encoding, NEAREST).decode(self.encoding))
            self._stream.flush()
        return len(text)

    def flush(self) -> None:
        """Every write has."""

    def isatty(self) -> bool:
        with self._forgiving():
            return self._stream.isatty()
        return False

    def fileno(self) -> int:
        return self._stream.fileno()

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:  # as after `| head`; Python would fail on it again as it exits
            with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self.fileno())
        except (OSError, ValueError, AttributeError):  # hung up, closed, or None
            pass


def note(message: str) -> None:
    """A line on stderr, from code that has no console."""
    Screen("stderr").write(f"{legible(message)}\n")


@cache
def note_once(message: str) -> None:
    """For a fault in a file that one command reads several times."""
    note(message)


def shell_word(text: str) -> str:
    """One argument of a command that the user may paste."""
    return f'"{text}"' if WINDOWS else shlex.quote(text)  # cmd.exe keeps single quotes
