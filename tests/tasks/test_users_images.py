import gzip
import struct
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from esper import ConfigError, TrainingConfig
from esper.config.presets import overlay, read_option
from esper.tasks.images import data as image_data
from esper.tasks.registry import load_task

X = np.random.default_rng(0).integers(256, size=(40, 6, 5, 3), dtype=np.uint8)
Y = np.array([0] * 30 + [1] * 10)


def load(path, **changes):
    task = overlay(read_option("task", "images"), {"path": path, **changes})
    return load_task(TrainingConfig.from_dict({"task": task}).task)


def npz(folder, **arrays):
    np.savez(folder / "data.npz", **arrays)
    return folder / "data.npz"


def as_fed(task):
    batches = [batch for split in ("validation", "test") for batch in task.scoring(split)]
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(X[0])).save(path, **options)


def class_folders(root, names=("cat", "dog"), count=3):
    for number, name in enumerate(names):
        for each in range(count):
            save(root / name / f"{each}.png", Image.fromarray(X[count * number + each]))
    return root


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (X.transpose(0, 3, 1, 2), Y),
        (X / 255, Y.astype(float)),
        (X.astype(">u2") * 257, Y + 1),
        (X.astype(np.float16), Y[:, None] * 7 - 3),
        (X, np.array(["été", "ñu"])[Y]),
        (X, np.array([b"a", b"b"])[Y]),
        (np.asfortranarray(X), np.eye(2)[Y]),
    ],
)
def test_arrays_in_any_usual_form_read_like_clean_ones(tmp_path, x, y):
    clean, found = as_fed(load(npz(tmp_path, x=X, y=Y))), load(npz(tmp_path, x=x, y=y))
    for _ in range(2):  # scoring leaves the stored floats alone
        images, labels = as_fed(found)
        assert torch.allclose(images, clean[0], atol=1e-4) and torch.equal(labels, clean[1])


def test_the_split_is_stratified_and_shares_no_image_and_the_host_fits(tmp_path):
    task = load(npz(tmp_path, x=X[..., 0], y=Y), host={"width": 5, "depth": 4})
    splits = task.train, task.validation, task.test
    assert [split.labels.bincount().tolist() for split in splits] == [[21, 7], [5, 1], [4, 2]]
    assert len(torch.cat([split.pixels for split in splits]).unique(dim=0)) == 40
    assert task.summary.splitlines()[0] == (
        "28 training, 6 validation and 6 test images of 1×6×5, in 2 classes: 0, 1"
    )
    host = task.build_host()
    assert host(task.example()[0]).shape == (2, 2)
    assert [block.conv.out_channels for block in host.blocks] == [5, 10, 20, 40]


def test_a_set_smaller_than_a_batch_trains(tmp_path, train):
    task = read_option("task", "images") | {"path": class_folders(tmp_path / "pets")}
    task["batches_per_step"] = 2
    shapeless = {"host": dict.fromkeys(("channels", "kernels", "pools"))}
    run = train(task=task | shapeless, rounds=1, budget="batches")
    assert run.history[0].train_samples == 3 * 6 * 2 * 2


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y * 0}, "one class only"),
        ({"x": np.where(X[3, 0, 0, 0] == X, np.nan, X), "y": Y}, "x in .* has NaN"),
        ({"x": X, "y": Y * np.nan}, "y in .* has NaN"),
        ({"x": X, "y": Y / 2}, "fractions"),
        ({"x": X, "y": Y[1:]}, "40 images, for 39 labels"),
        ({"x": X.reshape(40, -1), "y": Y}, r"shape \(40, 90\)"),
        ({"data": X, "y": Y}, "it has data, y"),
        ({"x": X[29:31], "y": Y[29:31]}, "too few examples"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y + 1}, "'2' is in the test split"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, arrays, message):
    with pytest.raises(ConfigError, match=message):
        load(npz(tmp_path, **arrays))


def test_an_array_of_objects_is_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    with pytest.raises(ConfigError, match="never unpickles"):
        load(npz(tmp_path, x=X, y=np.array([Marker()] * 40)))
    assert not (tmp_path / "ran").exists()


def test_a_set_too_large_for_memory_is_refused_before_it_is_read(tmp_path, monkeypatch):
    (tmp_path / "idx").mkdir()
    huge = struct.pack(">HBB3I", 0, 8, 3, 10**9, 1000, 1000)
    (tmp_path / "idx/train-images-idx3-ubyte").write_bytes(huge)
    (tmp_path / "idx/train-labels-idx1-ubyte").write_bytes(idx(Y.astype(np.uint8)))
    monkeypatch.setattr(image_data, "free_memory", lambda: 1000)
    for path in (tmp_path / "idx", npz(tmp_path, x=X, y=Y), class_folders(tmp_path / "pets")):
        with pytest.raises(ConfigError, match="too large for memory"):
            load(path)


@pytest.mark.parametrize(("pack", "suffix"), [(bytes, ""), (gzip.compress, ".gz"), (bytes, ".gz")])
def test_idx_files_keep_their_test_split(tmp_path, pack, suffix):
    grey, labels = X[..., 0], Y.astype(np.uint8)
    for split, rows in (("train", slice(None)), ("t10k", slice(28, 33))):
        (tmp_path / f"{split}-images-idx3-ubyte{suffix}").write_bytes(pack(idx(grey[rows])))
        (tmp_path / f"{split}-labels-idx1-ubyte{suffix}").write_bytes(pack(idx(labels[rows])))
    task = load(tmp_path)
    assert np.array_equal(task.test.pixels[..., 0], grey[28:33])
    assert task.test.labels.tolist() == [0, 0, 1, 1, 1]
    (tmp_path / f"t10k-images-idx3-ubyte{suffix}").write_bytes(pack(idx(grey))[:-30])
    with pytest.raises(ConfigError, match=r"t10k-images.* is cut short"):
        load(tmp_path)


def test_every_kind_of_image_file_gives_the_picture_that_a_viewer_shows(tmp_path):
    picture = np.zeros((8, 12), np.uint8)
    picture[:4, :4], picture[4:, 8:] = 255, 102
    plain, exif = Image.fromarray(picture), Image.Exif()
    exif[0x0112] = 6
    ink = Image.merge("RGBA", [Image.new("L", plain.size)] * 3 + [Image.fromarray(255 - picture)])
    here = tmp_path / "test" / unicodedata.normalize("NFD", "café")
    save(here / "grey.PNG", plain)
    save(here / "ink.png", ink)
    save(here / "palette.gif", plain.convert("P"))
    save(here / "deep.tiff", Image.fromarray(picture.astype(np.uint16) * 257))
    save(here / "turned.JPG", plain.rotate(90, expand=True), exif=exif, quality=100)
    save(here / "nested/large.bmp", plain.resize((48, 32), Image.Resampling.NEAREST))
    for name in ("café", "dog"):
        for number in range(4):
            save(tmp_path / "Train" / name / f"{number}.png", plain.convert("RGB"))
    for litter in (".DS_Store", "Thumbs.db", "._0.png", ".ipynb_checkpoints/0.png", "notes.txt"):
        for folder in (tmp_path, tmp_path / "Train", here):
            (folder / litter).parent.mkdir(exist_ok=True)
            (folder / litter).write_text("no image")
    task = load(tmp_path)
    assert task.classes == ("café", "dog") and task.test.pixels.shape == (6, 8, 12, 3)
    errors = (task.test.pixels - torch.from_numpy(picture)[..., None]).abs().mean((1, 2, 3))
    assert errors.max() < 8 and errors.median() == 0
    assert load(tmp_path, image_size=4).train.pixels.shape[1:] == (4, 4, 3)


@pytest.mark.parametrize("names", [("train", "val"), ("training_set/training_set", "Valid-2")])
def test_given_splits_are_kept(tmp_path, names):
    for split, count in zip((*names, "test"), (5, 2, 1), strict=True):
        class_folders(tmp_path / split, count=count)
    task = load(tmp_path)
    assert [len(split) for split in (task.train, task.validation, task.test)] == [10, 4, 2]
    save(tmp_path / "test/owl/0.png")
    with pytest.raises(ConfigError, match="'owl' is in the test split, but not in train"):
        load(tmp_path)


def test_a_class_may_sound_like_a_split(tmp_path):
    class_folders(tmp_path, names=("test_tube/batch 1", "train"))
    assert load(tmp_path).classes == ("test_tube", "train")


@pytest.mark.parametrize("kept_bytes", [0, 90])
def test_an_unreadable_image_is_named(tmp_path, kept_bytes):
    broken = class_folders(tmp_path) / "dog/1.png"
    broken.write_bytes(broken.read_bytes()[:kept_bytes])
    with pytest.raises(ConfigError, match=f"Cannot read the image {broken}"):
        load(tmp_path)


def test_a_path_that_is_no_data_set_is_explained(tmp_path):
    save(tmp_path / "loose.png")
    (tmp_path / "text.npz").write_text("no archive")
    for path, message in [
        (None, "needs task.path"),
        (tmp_path / "absent", "no such file"),
        (tmp_path, "no images in class folders"),
        (tmp_path / "loose.png", "is no .npz file"),
        (tmp_path / "text.npz", "Cannot read"),
    ]:
        with pytest.raises(ConfigError, match=message):
            load(path)
    with pytest.raises(ConfigError, match=r"task\.path needs task=images"):
        TrainingConfig.from_dict({"task": {"path": tmp_path}})
