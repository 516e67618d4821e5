"""This module saves and loads files of tensors, which open on any device and never run code."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch

from esper.errors import ConfigError
from esper.files import check_format, write_atomically


class DamagedFileError(ConfigError):
    """This error is raised for a file of tensors that is corrupt, or that Esper did not write."""


def save_tensors(content: dict[str, Any], *paths: Path) -> None:
    """Save a dict with `torch.save`, atomically, to each of the paths."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    for path in paths:
        write_atomically(path, buffer.getvalue())


def load_tensors(path: Path, newest_format: int) -> dict[str, Any]:
    """Load a file of tensors onto the CPU, after checking its checksums and its format."""
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch itself does not look at the checksums
                raise zipfile.BadZipFile
        content = dict(torch.load(path, map_location="cpu", weights_only=True))
    except Exception:  # a broken archive fails in many ways
        raise DamagedFileError(f"{path} is damaged or is not Esper's.") from None
    check_format(content.get("format"), newest_format, path)
    return content
