import hashlib
import os
import pickle
import shutil
import socket
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR10

import esper
from esper import EsperError, TrainingConfig
from esper.files import data_folder
from esper.tasks.images import cifar, vision_sets
from tests.support import needs_data

COUNT = 4
RECORDS = np.random.default_rng(0).integers(0, 10, (6, COUNT, 3073), dtype=np.uint8)


@pytest.fixture
def small_files(monkeypatch):
    monkeypatch.setattr(cifar, "IMAGES_PER_FILE", COUNT)


def write_binary(folder):
    (folder / cifar.BINARY_FOLDER).mkdir(parents=True)
    for stem, records in zip(cifar.FILES, RECORDS, strict=True):
        records.tofile(folder / cifar.BINARY_FOLDER / f"{stem}.bin")


def write_pickled(folder):
    (folder / cifar.PYTHON_FOLDER).mkdir(parents=True)
    for stem, records in zip(cifar.FILES, RECORDS, strict=True):
        content = {"data": records[:, 1:].copy(), "labels": records[:, 0].tolist()}
        (folder / cifar.PYTHON_FOLDER / stem).write_bytes(pickle.dumps(content, protocol=3))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The archive, served on loopback in the place of the official one."""
    write_pickled(tmp_path / "source")
    archive = Path(shutil.make_archive(tmp_path / "served/cifar", "gztar", tmp_path / "source"))
    handler = partial(SimpleHTTPRequestHandler, directory=archive.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(CIFAR10, "url", f"http://127.0.0.1:{server.server_port}/{archive.name}")
        monkeypatch.setattr(CIFAR10, "tgz_md5", hashlib.md5(archive.read_bytes()).hexdigest())
        yield archive
        server.shutdown()


@pytest.mark.parametrize("write", [write_binary, write_pickled])
def test_both_layouts_give_the_same_images(small_files, tmp_path, write):
    write(tmp_path)
    train, test = cifar.load_cifar10(tmp_path)
    assert train.labels.tolist() == RECORDS[:5, :, 0].flatten().tolist()
    assert test.pixels[1, 2, 3].tolist() == RECORDS[5, 1, 1 + 2 * 32 + 3 :: 1024].tolist()


@pytest.mark.parametrize("write", [write_binary, write_pickled])
@pytest.mark.parametrize("keep", [0, 5000, 3073, None])
def test_a_damaged_or_missing_file_is_named(small_files, tmp_path, write, keep):
    write(tmp_path)
    (path,) = tmp_path.glob("*/data_batch_3*")
    if keep is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(EsperError, match=r"data_batch_3\S* is (damaged|missing)"):
        cifar.load_cifar10(tmp_path)


def test_a_pickle_cannot_call_anything_but_numpy(small_files, tmp_path):
    write_pickled(tmp_path)
    (tmp_path / cifar.PYTHON_FOLDER / "test_batch").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(EsperError, match=r"asks for \w+\.getcwd"):
        cifar.load_cifar10(tmp_path)


def test_a_broken_download_says_what_to_put_where_and_the_next_try_works(
    small_files, tmp_path, mirror
):
    whole, folder = mirror.read_bytes(), tmp_path / "data"
    mirror.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(EsperError, match=f"test_batch lie in {folder / cifar.PYTHON_FOLDER}"):
        cifar.load_cifar10(folder)
    mirror.write_bytes(whole)
    assert len(cifar.load_cifar10(folder)[0]) == 5 * COUNT
    assert [path.name for path in folder.glob("[!.]*")] == [cifar.PYTHON_FOLDER]


def test_a_server_that_never_answers_is_given_up_on(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(CIFAR10, "url", f"http://127.0.0.1:{silent.getsockname()[1]}/c.tar.gz")
        monkeypatch.setattr(vision_sets, "LONGEST_SILENCE", 0.05)
        with pytest.raises(EsperError, match=r"downloading it there failed \(.*timed out"):
            cifar.load_cifar10(tmp_path)
    assert socket.getdefaulttimeout() is None


def test_a_data_folder_that_cannot_be_made_is_named(tmp_path, mirror):
    (tmp_path / "file").touch()
    with pytest.raises(EsperError, match=r"file/data.*\n.*task\.data_dir"):
        cifar.load_cifar10(tmp_path / "file" / "data")


def test_the_setting_beats_the_variable_which_beats_the_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    monkeypatch.delenv("ESPER_DATA", raising=False)
    assert data_folder(None) == Path("/cache/esper")
    monkeypatch.setenv("ESPER_DATA", "/data")
    assert data_folder(None) == Path("/data")
    assert data_folder("~/mine") == Path.home() / "mine"


@pytest.mark.slow
@needs_data
def test_real_cifar10_is_whole():
    train, test = cifar.load_cifar10(data_folder(None))
    assert torch.bincount(train.labels).tolist() == [5000] * 10
    assert torch.bincount(test.labels).tolist() == [1000] * 10
    assert train.labels[:5].tolist() == [6, 9, 9, 4, 1]


@pytest.mark.slow
@needs_data
@pytest.mark.parametrize(
    ("preset", "least"), [("cifar10_seeds", 35), ("cifar10_blind", 22), ("cifar10_deep", 35)]
)
def test_hosts_learn_real_cifar10(tmp_path, preset, least):
    config = getattr(TrainingConfig, f"for_{preset}")()
    config.n_episodes, config.n_envs, config.max_epochs = 1, 2, 8
    config.policy.name = "never"  # an untrained policy grows at random, which may do any harm
    config.budget, config.task.batch_size, config.task.batches_per_step = "batches", 32, 32
    (record,) = esper.train(config, run_dir=tmp_path, quiet=True).history
    assert record.quality > least
    assert record.train_samples == 3 * 8 * 32 * 32
