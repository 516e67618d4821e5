"""This module turns labelled arrays into three splits with numbered classes."""

import unicodedata
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from esper.config import TaskConfig
from esper.errors import ConfigError
from esper.tasks.images.data import Images
from esper.tasks.splitting import held_out_size, hold_out_with_copies, note_copies

# By split: pixels, (N, H, W, C), and labels of any kind, (N,). Only "train" need be there.
Found = Mapping[str, tuple[NDArray[Any], NDArray[Any]]]


def three_splits(
    found: Found, config: TaskConfig, finds_copies: bool
) -> tuple[list[Images], tuple[str, ...]]:
    """Return train, validation and test images and class names, holding out any missing split.

    If it `finds_copies`, it holds out an image with its copies, and counts those in given splits.
    """
    if "train" not in found:
        raise ConfigError(f"The data has {' and '.join(found)} images, but none for training.")
    if len(shapes := {pixels.shape[1:] for pixels, _ in found.values()}) > 1:
        raise ConfigError(f"The splits' images must have one shape; got {sorted(shapes)}.")
    classes = tuple(dict.fromkeys(_names(np.unique(found["train"][1]))))
    if len(classes) < 2:
        raise ConfigError(f"The training images have one class only, {classes[0]!r}. Add another.")
    dtype = np.result_type(*(pixels for pixels, _ in found.values()))
    stream, splits = torch.Generator().manual_seed(0), {}
    for split, (pixels, labels) in found.items():
        own = torch.from_numpy(np.require(pixels, dtype, ["C", "W"]))
        splits[split] = Images(own, _numbered(labels, classes, split))

    everything = splits["train"]
    rest = torch.randperm(len(everything), generator=stream)
    usual, val_size = held_out_size(len(everything)), config.val_size
    keys = _hashes(everything) if finds_copies else np.arange(len(everything))
    groups = np.arange(len(everything)) if config.read_as else keys
    for split, size in (("test", usual), ("validation", val_size or usual)):
        if split not in splits:
            held = hold_out_with_copies(rest, everything.labels, groups, size, split)
            splits[split], rest = everything[rest[held]], rest[~held]
    # Shuffled, since only its first part is scored after each step.
    order = torch.randperm(len(splits["validation"]), generator=stream)[:val_size]
    held_out = {"validation": splits["validation"][order], "test": splits["test"]}
    if finds_copies:
        others = {split: _hashes(images) for split, images in held_out.items()}
        note_copies({"train": keys[rest.numpy()], **others}, "images")
    return [everything[rest], *held_out.values()], classes


def _hashes(images: Images) -> NDArray[np.int64]:
    """Return a hash of each image's pixels."""
    return np.array([hash(image.tobytes()) for image in images.pixels.numpy()], np.int64)


def _names(labels: NDArray[Any]) -> list[str]:
    """Convert labels to text in Unicode's NFC form, since macOS decomposes accents."""
    texts = (
        x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in labels.tolist()
    )
    return [unicodedata.normalize("NFC", text) for text in texts]


def _numbered(labels: NDArray[Any], classes: tuple[str, ...], split: str) -> Tensor:
    distinct, inverse = np.unique(labels, return_inverse=True)
    numbers, names = {name: number for number, name in enumerate(classes)}, _names(distinct)
    for name in names:
        if name not in numbers:
            raise ConfigError(f"The class {name!r} is in the {split} split, but not in train.")
    return torch.tensor([numbers[name] for name in names])[torch.from_numpy(inverse)]
