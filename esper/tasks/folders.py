"""Where data sets are looked for, and what is said of the files there that go unused."""

import os
from collections.abc import Sequence
from pathlib import Path

from esper.errors import note
from esper.files import cache_folder, full_path


def data_folder(configured: str | None) -> Path:
    return full_path(configured or os.environ.get("ESPER_DATA") or cache_folder())


def note_left_out(paths: Sequence[Path | str], reason: str) -> None:
    if paths:
        note(f"Left out, as {reason}: {a_few(paths)}")


def a_few(names: Sequence[Path | str], most: int = 2) -> str:
    others = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + others
