"""This module prepares new images for a trained model, as its `inputs.json` describes them."""

from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from esper.errors import ConfigError, a_few, note_left_out
from esper.files import check_format
from esper.tasks.images.arrays import ROLES, as_pixels
from esper.tasks.images.bundles import open_bundle
from esper.tasks.images.data import CHUNK, resize
from esper.tasks.images.pictures import SUFFIXES, read_picture
from esper.tasks.images.task import INPUTS_FORMAT
from esper.tasks.split_names import words_in
from esper.tasks.splitting import files_in


def read_new_images(
    path: Path, about: Mapping[str, Any], source: Path
) -> tuple[Sequence[Any], Generator[Tensor, None, None]]:
    """Return the names of the images at `path` in order, and batches of them as a model's inputs.

    `about` is the content of the `inputs.json` at `source`. An array's images are numbered from 1.
    """
    check_format(about.get("format"), INPUTS_FORMAT, source)
    channels, height, width = about["shape"]
    files = files_in(path, "INPUT")
    names: Sequence[Any]
    if path.suffix.lower() == ".npz":
        array = _only_array(path, channels)
        names = range(1, len(array) + 1)
        chunks = (resize(chunk, (height, width)) for chunk in array.split(CHUNK))
    else:
        images = [file for file in files if file.suffix.lower() in SUFFIXES]
        if not images:
            raise ConfigError(f"The model reads images, and {path} has none.")
        note_left_out([file for file in files if file.suffix.lower() not in SUFFIXES], "no image")
        names = [file.relative_to(path if path.is_dir() else path.parent) for file in images]
        groups = (images[n : n + CHUNK] for n in range(0, len(images), CHUNK))
        decoded = ([read_picture((height, width), channels, f) for f in some] for some in groups)
        # A grey image of 16 bits comes with one channel, whatever was asked.
        chunks = (
            torch.from_numpy(
                np.stack([np.broadcast_to(x, (height, width, channels)) for x in some])
            )
            for some in decoded
        )
    scaled = ((chunk.float() - about["mean"]) / about["std"] for chunk in chunks)
    return names, (chunk.permute(0, 3, 1, 2).contiguous() for chunk in scaled)


def _only_array(path: Path, channels: int) -> Tensor:
    """Return the pixels of the one array of images in an `.npz` file."""
    arrays = open_bundle(path)
    names = [name for name in arrays if "x" in map(ROLES.get, words_in(name))] or list(arrays)
    if len(names) != 1:
        raise ConfigError(f"{path} must hold one array of images; it has {a_few(names, 5)}.")
    pixels = as_pixels(arrays[names[0]](), f"{names[0]} in {path}")
    if pixels.shape[-1] != channels:
        raise ConfigError(f"The model reads {channels} channels; {path} has {pixels.shape[-1]}.")
    return torch.from_numpy(np.require(pixels, requirements=["C", "W"]))
