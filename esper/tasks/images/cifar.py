"""This module reads CIFAR-10 in its binary or Python layout, and downloads it if it is absent."""

import pickle
import tarfile
import tempfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from esper.errors import EsperError, note
from esper.tasks.images.data import Images
from esper.tasks.images.vision_sets import downloading_to, torchvision_datasets

BINARY_FOLDER, PYTHON_FOLDER = "cifar-10-batches-bin", "cifar-10-batches-py"
FILES = (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch")
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
IMAGES_PER_FILE = 10_000
IMAGE_BYTES = 3 * 32 * 32

Reader = Callable[[Path], tuple[NDArray[Any], NDArray[Any]]]  # pixels (N, 3072), labels (N,)


def load_cifar10(folder: Path) -> tuple[Images, Images]:
    """Return CIFAR-10's training images and test images."""
    paths, read = _find(folder) or _download(folder)
    *train, test = (_load(path, read) for path in paths)
    pixels = torch.cat([part.pixels for part in train])
    return Images(pixels, torch.cat([part.labels for part in train])), test


def _find(folder: Path) -> tuple[list[Path], Reader] | None:
    layouts = ((BINARY_FOLDER, ".bin", _read_binary), (PYTHON_FOLDER, "", _read_pickled))
    missing = []
    for name, suffix, read in layouts:
        for parent in (folder / name, folder):
            paths = [parent / f"{stem}{suffix}" for stem in FILES]
            absent = [path for path in paths if not path.is_file()]
            if not absent:
                return paths, read
            if len(absent) < len(paths):
                missing.append(absent[0])
    if missing:
        raise EsperError(
            f"CIFAR-10 is incomplete: {missing[0]} is missing. "
            "Put it back, or remove the other files to have them all downloaded."
        )
    return None


def _load(path: Path, read: Reader) -> Images:
    try:
        pixels, labels = read(path)
        if pixels.shape != (IMAGES_PER_FILE, IMAGE_BYTES) or labels.shape != (IMAGES_PER_FILE,):
            raise ValueError(f"it does not hold {IMAGES_PER_FILE:,} images")
        if labels.min() < 0 or labels.max() > 9:
            raise ValueError("it has labels outside 0 to 9")
    except OSError as error:
        raise EsperError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, EOFError, pickle.UnpicklingError) as error:
        raise EsperError(
            f"{path} is damaged ({error}). Replace it, or remove {path.parent} to download afresh."
        ) from None
    channels_last = pixels.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy()
    return Images(torch.from_numpy(channels_last), torch.from_numpy(labels.astype(np.int64)))


def _read_binary(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    raw = np.fromfile(path, np.uint8)
    if len(raw) % (1 + IMAGE_BYTES):
        raise ValueError("it ends in the middle of an image")
    records = raw.reshape(-1, 1 + IMAGE_BYTES)
    return records[:, 1:], records[:, 0]


class _ArrayUnpickler(pickle.Unpickler):
    """This unpickler builds only NumPy arrays, so that a data file cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        """Look up one of NumPy's array constructors, and refuse anything else."""
        if module.partition(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return np.empty(0).__reduce__()[0] if name == "_reconstruct" else getattr(np, name)


def _read_pickled(path: Path) -> tuple[NDArray[Any], NDArray[Any]]:
    with path.open("rb") as file:
        content = _ArrayUnpickler(file, encoding="latin1").load()
    return np.asarray(content["data"], np.uint8), np.asarray(content["labels"])


def _download(folder: Path) -> tuple[list[Path], Reader]:
    datasets = torchvision_datasets(f"CIFAR-10 is not in {folder}, and downloading it")
    url, md5 = datasets.CIFAR10.url, datasets.CIFAR10.tgz_md5
    try:
        # Unpacked aside and moved in whole, so that an interrupted try leaves no half of a set.
        with downloading_to(folder), tempfile.TemporaryDirectory(dir=folder) as scratch:
            if found := _find(folder):  # another job of a sweep was first
                return found
            note(f"Downloading CIFAR-10 (170 MB) to {folder}")
            datasets.utils.download_and_extract_archive(url, scratch, md5=md5)
            if (folder / PYTHON_FOLDER).exists():  # with none of the images, or they would be found
                (folder / PYTHON_FOLDER).replace(tempfile.mkdtemp(prefix="leftover-", dir=folder))
            Path(scratch, PYTHON_FOLDER).replace(folder / PYTHON_FOLDER)
    except (OSError, RuntimeError, HTTPException, tarfile.TarError) as error:
        raise EsperError(
            f"CIFAR-10 is not in {folder}, and downloading it there failed ({error}).\n"
            f"Unpack {url} so that data_batch_1 to data_batch_5 and test_batch lie in "
            f"{folder / PYTHON_FOLDER} (or the .bin files in {folder / BINARY_FOLDER}), "
            "or point task.data_dir or ESPER_DATA at a copy."
        ) from None
    return [folder / PYTHON_FOLDER / stem for stem in FILES], _read_pickled
