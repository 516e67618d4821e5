"""torchvision's own readers, on small files in the official layouts."""

import hashlib
import pickle
from urllib.error import URLError

import numpy as np
import pytest
from scipy.io import savemat
from torchvision import datasets

from esper import EsperError
from esper.config import TaskConfig
from esper.tasks.registry import load_task
from tests.tasks.test_users_images import idx

PIXELS = np.random.default_rng(0).integers(256, size=(20, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 2


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    def refuse(_):
        raise URLError("no network")

    for dataset in (datasets.MNIST, datasets.CIFAR10, datasets.SVHN):
        monkeypatch.setattr(dataset, "download", refuse)


def load(name, folder):
    return load_task(TaskConfig("torchvision", data_dir=folder, name=name, val_size=None))


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("name", "first"), [("MNIST", "0 - zero"), ("FashionMNIST", "T-shirt/top")]
)
def test_the_mnists(tmp_path, name, first):
    (raw := tmp_path / name / "raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(idx(PIXELS[:, 0]))
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(idx(LABELS))
    task = load(name, tmp_path)
    assert task.classes[0] == first and np.array_equal(task.test.pixels[..., 0], PIXELS[:, 0])


def test_cifar100(tmp_path, monkeypatch):
    (folder := tmp_path / "cifar-100-python").mkdir()
    batch = {"data": PIXELS.reshape(20, -1), "fine_labels": LABELS.tolist()}
    (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": ["apple", "bear"]}))
    monkeypatch.setitem(datasets.CIFAR100.meta, "md5", md5(folder / "meta"))
    for split in ("train", "test"):
        (folder / split).write_bytes(pickle.dumps(batch))
    with pytest.raises(EsperError, match="is damaged"):  # only the official files are unpickled
        load("CIFAR100", tmp_path)
    for split in ("train", "test"):
        monkeypatch.setattr(datasets.CIFAR100, f"{split}_list", [[split, md5(folder / split)]])
    task = load("CIFAR100", tmp_path)
    assert task.classes == ("apple", "bear")
    assert np.array_equal(task.test.pixels.permute(0, 3, 1, 2), PIXELS)


def test_svhn(tmp_path, monkeypatch):
    for split in ("train", "test"):
        path = tmp_path / f"{split}_32x32.mat"
        savemat(path, {"X": PIXELS.transpose(2, 3, 1, 0), "y": 10 - LABELS[:, None]})
        monkeypatch.setitem(datasets.SVHN.split_list, split, ["", path.name, md5(path)])
    task = load("SVHN", tmp_path)
    assert task.classes == ("0", "9") and task.test.labels.tolist() == LABELS.tolist()
    assert np.array_equal(task.test.pixels.permute(0, 3, 1, 2), PIXELS)


def test_an_absent_set_and_a_missing_name_are_explained(tmp_path):
    with pytest.raises(EsperError, match=r"(?s)MNIST is not in .*no network.*task\.data_dir"):
        load("MNIST", tmp_path)
    with pytest.raises(EsperError, match=r"needs task\.name, one of CIFAR100"):
        load(None, tmp_path)
