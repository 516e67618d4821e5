"""This module decodes image files into arrays of one size."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from esper.errors import ConfigError
from esper.tasks.images.data import check_memory, common_size
from esper.tasks.images.splits import Found

# Not all that Pillow knows: it would hand PostScript to another program.
FORMATS = {
    "JPEG": (".jpg", ".jpeg", ".jfif", ".jpe"),
    "PNG": (".png",),
    "BMP": (".bmp",),
    "GIF": (".gif",),
    "TIFF": (".tif", ".tiff"),
    "WEBP": (".webp",),
    "PPM": (".ppm", ".pgm", ".pbm", ".pnm"),
}
SUFFIXES = {suffix for suffixes in FORMATS.values() for suffix in suffixes}
SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


@dataclass(frozen=True)
class _Header:
    """This records an image file's size and colour format, read without decoding its pixels."""

    size: tuple[int, int]  # height and width, once upright
    is_grey: bool
    is_deep: bool  # more than 8 bits


def read_pictures(labels: Mapping[str, Mapping[Path, str]], image_size: int | None) -> Found:
    """Decode each split's image files, and return arrays of same-sized images and their labels."""
    headers = [_header(path) for paths in labels.values() for path in paths]
    size = common_size([header.size for header in headers], image_size)
    channels = 1 if all(header.is_grey for header in headers) else 3
    dtype = np.dtype(np.float32 if any(header.is_deep for header in headers) else np.uint8)
    needed = len(headers) * size[0] * size[1] * channels * dtype.itemsize
    check_memory(needed, f"The set of {len(headers):,} images", "Lower task.image_size")
    found = {}
    with ThreadPoolExecutor(8) as threads:  # Pillow decodes without the interpreter's lock
        for split, paths in labels.items():
            pixels = np.empty((len(paths), *size, channels), dtype)
            for row, image in enumerate(threads.map(partial(read_picture, size, channels), paths)):
                pixels[row] = image
            found[split] = pixels, np.array(list(paths.values()))
    return found


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=list(FORMATS)) as image:
            yield image
    except Exception as error:  # a broken image fails in many ways
        raise ConfigError(f"Cannot read the image {path} ({error}). Fix or remove it.") from None


def _header(path: Path) -> _Header:
    with _opened(path) as image:
        # A PNG's own `getexif` decodes all its pixels, to look for a tag after them.
        turned = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in SIDEWAYS
        size = image.size if turned else (image.height, image.width)
        return _Header(size, _is_deep(image) or image.mode in ("1", "L", "LA"), _is_deep(image))


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def read_picture(size: tuple[int, int], channels: int, path: Path) -> NDArray[Any]:
    """Decode an image to the shape (H, W, 1 or `channels`), with white at 255."""
    with _opened(path) as opened:
        image = ImageOps.exif_transpose(opened)
        if _is_deep(image):
            values = np.asarray(image, np.float32) / (1 if image.mode == "F" else 257)
            if not np.isfinite(values).all():
                raise ValueError("it has NaN or infinity")
            image = Image.fromarray(values)
        else:
            if image.has_transparency_data:  # on white, as a viewer shows it
                paper = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(paper, image.convert("RGBA"))
            image = image.convert("L" if channels == 1 else "RGB")
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR)
        return np.atleast_3d(np.asarray(image))
