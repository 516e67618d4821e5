"""This module reads data sets through torchvision, and downloads them if they are absent."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from esper.config import VISION_SETS
from esper.errors import ConfigError, EsperError, note
from esper.tasks.images.arrays import labelled
from esper.tasks.images.splits import Found

LONGEST_SILENCE = 30.0  # seconds


def read_vision_set(name: str | None, folder: Path) -> Found:
    """Read the training and test images of one of torchvision's data sets."""
    if name is None:
        raise ConfigError(f"task=torchvision needs task.name, one of {', '.join(VISION_SETS)}.")
    found = {}
    for split in ("train", "test"):
        data = _open(name, split, folder)
        labels = np.asarray(data.labels if name == "SVHN" else data.targets)
        names = np.array(getattr(data, "classes", range(10)))
        found[split] = labelled(np.asarray(data.data), names[labels], name, name)
    return found


def torchvision_datasets(use: str) -> Any:
    """Import and return `torchvision.datasets`, or raise an error that says to install it."""
    if not find_spec("torchvision"):
        raise EsperError(f"{use} needs torchvision. Run: pip install torchvision")
    return import_module("torchvision.datasets")


@contextmanager
def downloading_to(folder: Path) -> Iterator[None]:
    """Lock a folder for one of torchvision's downloads, and give up on a server that is silent."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        before = socket.getdefaulttimeout()
        socket.setdefaulttimeout(LONGEST_SILENCE)  # torchvision takes no timeout of its own
        try:
            yield
        finally:
            socket.setdefaulttimeout(before)


def _open(name: str, split: str, folder: Path) -> Any:
    which = {"split": split} if name == "SVHN" else {"train": split == "train"}
    dataset = getattr(torchvision_datasets(f"Reading {name}"), name)
    try:
        return dataset(folder, **which)  # first, since the folder may be read-only
    except RuntimeError:
        note(f"Downloading {name} to {folder}")
    try:
        with downloading_to(folder):
            return dataset(folder, **which, download=True)
    except (OSError, RuntimeError, HTTPException) as error:
        raise EsperError(
            f"{name} is not in {folder}, or is damaged, and downloading it failed ({error}).\n"
            "Point task.data_dir or ESPER_DATA at a folder where torchvision has put it."
        ) from None
