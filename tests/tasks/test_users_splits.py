"""What is plain is read, what is ambiguous is refused, and test data is never trained on."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from esper import ConfigError, TrainingConfig
from esper.cli.train import main
from esper.config.presets import overlay, read_option
from esper.tasks.registry import load_task
from esper.tasks.text.documents import END
from tests.support import marked, stories, text_task, tiny_config

# A picture's grey tells what it was meant for, and its class.
TRAIN, VAL, TEST, DOG = 10, 100, 200, 1


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def images(path="data", **changes):
    task = overlay(read_option("task", "images"), {"path": path, **changes})
    return load_task(TrainingConfig.from_dict({"task": task}).task)


def pictures(pattern, grey, count=4):
    """`{c}` is the class, and `{n}` a number: even for a cat. Returns each file's class."""
    made = {}
    for number in range(2 * count):
        name = ("cat", "dog")[number % 2]
        file = pattern if "{n" in pattern else pattern + "/{n}"
        path = Path("data", f"{file.format(c=name, n=number)}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), grey + DOG * (name == "dog")).save(path)
        made[path] = name
    return made


def meant_for(task):
    """What each split's pictures were meant for, once their labels have been checked."""
    assert task.classes == ("cat", "dog")
    splits = task.train, task.validation, task.test
    return [set((split.pixels[:, 0, 0, 0] - DOG * split.labels).tolist()) for split in splits]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train/{c}", "seg_test/{c}"),
        ("seg_train/seg_train/{c}", "seg_test/seg_test/{c}"),
        ("archive/TrainSet/{c}", "archive/TestSet/{c}"),
        ("training_data/train/images/{c}", "training_data/test/images/{c}"),
        ("train_test_split/trainset/{c}", "train_test_split/testset/{c}"),
        ("train_2020/{c}", "test_final/{c}"),
        ("{c}/train", "{c}/test"),
        ("{c}", "test/{c}"),
        ("photos/{c}", "my_test/{c}"),
        ("{c}/train_{n}", "{c}/test_{n}"),
    ],
)
def test_splits_that_are_plain_are_read(train, test):
    pictures(train, TRAIN), pictures(test, TEST)
    task = images()
    assert meant_for(task) == [{TRAIN}, {TRAIN}, {TEST}] and len(task.test) == 8
    assert "validation: cut from the training data\n  test: /" in task.summary


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ("train/{c}", "holdout/{c}", "holdout.* is in no split.*task.test="),
        ("{c}/train", "{c}/holdout", "holdout.* is in no split"),
        ("a/{c}", "b/{c}", "looks like a split.*task.test="),
        ("{c}", "holdout/{c}", "holdout .* looks like a split"),
        ("{c}", "test_images", "may be a class, or test images.*task.train="),
        ("seg_train", "seg_test", "task.labels=FILE"),
        ("train_photos", "test_photos", "task.labels=FILE"),
        ("{c}", "{c}/test_{n}", "test_0.png and others may be meant for .*task.train="),
        ("val/{c}", "test/{c}", "nothing for training"),
    ],
)
def test_ambiguous_folders_are_refused_with_the_setting(first, second, message):
    pictures(first, TRAIN), pictures(second, TEST)
    with pytest.raises(ConfigError, match=message):
        images()


def test_the_settings_name_the_splits_outright(capsys):
    for name, grey in {"a": TRAIN, "b": VAL, "a/c": TEST, "d": 0}.items():
        pictures(name + "/{c}", grey)
    Path("b").mkdir()  # the one in task.path goes first
    wanted = [{TRAIN}, {VAL}, {TEST}]
    assert meant_for(images(train="a", val="b", test="data/a/c")) == wanted
    assert "data/d/cat/0.png" in capsys.readouterr().err
    assert meant_for(images(None, train="data/a", val="data/b", test="data/a/c")) == wanted
    for changes, message in [
        ({"train": "a", "test": "data/a"}, "must each name other data"),
        ({"train": "a", "test": "typo"}, "task.test is .*typo, and there is no such"),
        ({"train": "a", "test": Path("b").resolve()}, "task.test is .* no labelled data"),
        ({"train": "a", "test": "b/cat"}, "has no images in class folders"),
    ]:
        with pytest.raises(ConfigError, match=message):
            images(**changes)


def test_a_split_is_named_inside_the_path_on_the_command_line(command, monkeypatch):
    pictures("été/{c}", TRAIN)
    monkeypatch.setattr("esper.train", lambda config, **_: sys.exit(config.task.train))
    with pytest.raises(SystemExit, match=f"^{Path('data/été').resolve()}$"):
        command(main, "task=images", "task.path=data", "task.train=été")


def test_task_train_settles_that_folders_are_classes():
    pictures("valid", TRAIN), pictures("invalid", TRAIN)
    with pytest.raises(ConfigError, match="may be a class"):
        images()
    assert images(train="data").classes == ("invalid", "valid")


def test_test_images_without_labels_are_mentioned(capsys):
    pictures("train/{c}", TRAIN), pictures("test", TEST), pictures("seg_pred", 0)
    assert meant_for(images()) == [{TRAIN}] * 3
    said = capsys.readouterr().err
    assert "Left out, as test images in no class folder" in said and "seg_pred" in said


def table(name, header, row, *made, **options):
    lines = (row.format(f=file, c=label) for some in made for file, label in some.items())
    Path("data", name).write_text("\n".join([header, *lines]), **options)


@pytest.mark.parametrize(
    ("header", "row", "label"),
    [
        ("file,label", "{f.name},{c}", None),
        ("species;id", " {c} ;{f.stem}", None),
        (",path,size,Class", r"0,C:\pets\{f.parent.name}\{f.name},3,{c}", None),
        ("image,label,kind", "{f},1,{c}", "kind"),
    ],
)
def test_a_table_gives_the_labels(header, row, label):
    table("labels.csv", header, row, pictures("a/00{n}", TRAIN), pictures("test/1{n}", TEST))
    assert meant_for(images(labels="labels.csv", label=label)) == [{TRAIN}, {TRAIN}, {TEST}]


def test_a_table_that_has_been_through_a_spreadsheet_means_the_same(capsys):
    pictures("{n:03}", TRAIN, count=5)
    rows = (f"{n},{'NA' if n == 9 else f'{n % 2:.{n % 3}f}'}" for n in range(10))  # 0, 1.0, 0.00
    Path("labels.csv").write_text("\n".join(["id,label", *rows]), "utf-8-sig", newline="\r\n")
    task = images(labels="labels.csv")
    assert task.classes == ("0", "1") and "009.png" in capsys.readouterr().err
    assert (task.train.pixels[:, 0, 0, 0] == TRAIN + DOG * task.train.labels).all()


def test_two_flat_folders_beside_a_table_are_not_two_classes():
    made = pictures("part_1/a{n}", TRAIN), pictures("part_2/b{n}", TRAIN)
    table("meta.csv", "file,label", "{f.name},{c}", *made)
    with pytest.raises(ConfigError, match=r"task\.labels=.*meta\.csv"):
        images()
    assert meant_for(images(labels="meta.csv")) == [{TRAIN}] * 3
    assert images(train="data").classes == ("part_1", "part_2")


def test_a_table_that_agrees_with_the_folders_or_names_no_image_changes_nothing():
    table("meta.csv", "file,label", "{f.name},{c}", pictures("{c}", TRAIN))
    Path("data/results.csv").write_text("epoch,loss\nfirst,0.5\n")
    assert meant_for(images()) == [{TRAIN}] * 3


@pytest.mark.parametrize(
    "column",
    [
        ("split", "Train", "test"),
        ("is_test", "False", "True"),
        ("is_test", "no", "yes"),
        ("test", "", "1.0"),
        ("Usage", "Training", "PublicTest"),
    ],
)
def test_a_column_or_a_table_for_each_gives_the_splits(column):
    made = pictures("a{n}", TRAIN), pictures("b{n}", TEST)
    marks = ({f: f"{c},{s}" for f, c in m.items()} for m, s in zip(made, column[1:], strict=True))
    table("all.csv", f"file,kind,{column[0]}", "{f.name},{c}", *marks)
    for name, some in zip(("a.csv", "b.csv"), made, strict=True):
        table(name, "file,kind", "{f.name},{c}", some)
    for changes in ({"labels": "all.csv"}, {"train": "a.csv", "test": "b.csv"}):
        assert meant_for(images(**changes)) == [{TRAIN}, {TRAIN}, {TEST}]


def test_a_column_that_gives_no_splits_is_dropped_or_named(capsys):
    made = {f: f"{c},{c.replace('cat', 'train')}" for f, c in pictures("a{n}", TRAIN).items()}
    table("all.csv", "file,label,by,fold", "{f.name},{c},1", made)
    assert meant_for(images(labels="all.csv", drop=["by"])) == [{TRAIN}] * 3
    assert "all.csv: fold\n" in capsys.readouterr().err
    assert images(labels="all.csv", label="by").classes == ("dog", "train")


def test_a_slip_in_a_label_is_mentioned(capsys):
    made = pictures("a{n}", TRAIN) | {Path("data/a0.png"): "Cat"}
    table("all.csv", "file,label", "{f.name},{c}", made)
    images(labels="all.csv")
    said = capsys.readouterr().err
    assert (
        "'Cat' and 'cat', which may be one" in said and "single image has the class 'Cat'" in said
    )


def test_a_table_of_test_images_is_not_trained_on():
    made = pictures("a{n}", TRAIN), pictures("b{n}", TEST)
    table("all.csv", "file,label", "{f.name},{c}", *made)
    table("test.csv", "file,label", "{f.name},{c}", made[1])
    with pytest.raises(ConfigError, match="may be meant for test"):
        images(labels="test.csv")
    with pytest.raises(ConfigError, match=r"seems to hold out .* task\.test=.*test\.csv"):
        images(labels="all.csv")
    assert meant_for(images(labels="all.csv", test="test.csv")) == [{TRAIN}, {TRAIN}, {TEST}]


@pytest.mark.parametrize("line", ["{c}/{f.stem}", "{f.name} 1 2"])
def test_lists_of_files_give_the_splits(line, capsys):
    for name, grey in {"train": TRAIN, "test": TEST}.items():
        table(f"{name}.txt", "# a list", line, pictures(f"images/{{c}}/{grey}_{{n}}", grey))
    with pytest.raises(ConfigError, match=r"seems to hold out .* task\.test=.*test\.txt"):
        images()
    assert meant_for(images(test="test.txt")) == [{TRAIN}, {TRAIN}, {TEST}]
    pictures("images/{c}/spare{n}", 0)
    assert meant_for(images(train="train.txt", test="test.txt")) == [{TRAIN}, {TRAIN}, {TEST}]
    assert "Left out, as in no list" in capsys.readouterr().err
    for content, message in {"10_0": "is in both", "gone": "no such", "": "lists no"}.items():
        Path("data/test.txt").write_text(content)
        with pytest.raises(ConfigError, match=message):
            images(train="train.txt", test="test.txt")


def test_images_of_one_name_are_told_apart_by_their_split(capsys):
    table("train.csv", "id,label", "{f.stem},{c}", pictures("train", TRAIN))
    table("test.csv", "id,label", "{f.stem},{c}", pictures("test", TEST))
    assert meant_for(images(labels="train.csv")) == [{TRAIN}] * 3
    assert "data/test with no label" in capsys.readouterr().err
    assert meant_for(images(train="train.csv", test="test.csv"))[2] == {TEST}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a0.png,cat\na1.png,dog", "Add a row of names"),
        ("file,label\na0.png,cat\ngone.png,dog", "row 2 names 'gone.png', and there is no such"),
        ("file,label\na0.png,cat\na0.png,dog", "again, with another label"),
        ("file,label\n0.png,cat", "may be .*x/0.png or .*y/0.png"),
        ("file,age,kind\na0.png,3,cat", "task.label=NAME.*age, kind"),
        ("name,label\nrex,dog", "No column .* names the images"),
        ("file,label,split\na0.png,cat,holdout", "'holdout' is none"),
        ("file,label,set\na0,cat,train\na1,dog,holdout", "'holdout' is none.*task.drop"),
        ("file,label,test\na0,cat,\na1,dog,x", "'test' in .* seems to give the splits"),
    ],
)
def test_a_table_that_leaves_a_doubt_is_refused(content, message):
    pictures("a{n}", TRAIN, 1), pictures("x", TRAIN, 1), pictures("y", TRAIN, 1)
    Path("data/labels.csv").write_text(content)
    with pytest.raises(ConfigError, match=message):
        images(labels="labels.csv")


def arrays(grey):
    labels = np.arange(8) % 2
    return np.tile(grey + DOG * labels[:, None, None], (4, 4)), np.array(["cat", "dog"])[labels]


def test_arrays_that_go_unused_are_named_and_can_be_asked_for(capsys):
    np.savez("set.npz", *arrays(TEST), **dict(zip("xy", arrays(TRAIN), strict=True)))
    assert "train: x and y in" in images("set.npz").summary
    assert "set.npz: arr_0, arr_1. Name" in capsys.readouterr().err
    assert meant_for(images("set.npz", test="arr_0+arr_1")) == [{TRAIN}, {TRAIN}, {TEST}]
    assert "Not used" not in capsys.readouterr().err
    with pytest.raises(ConfigError, match=r"LABELS; got arr_0\. .* has x, y, arr_0, arr_1"):
        images("set.npz", test="arr_0")


def test_each_split_may_have_a_file_of_arrays():
    for name, grey in (("a", TRAIN), ("b", TEST)):
        np.savez(name, **dict(zip("xy", arrays(grey), strict=True)))
    for changes in ({"path": None, "train": "a.npz"}, {"path": "a.npz"}):
        assert meant_for(images(test="b.npz", **changes)) == [{TRAIN}, {TRAIN}, {TEST}]


HELD = ["A story that nobody may train on, and that is long enough to be scored."]


def texts(first, second, **changes):
    for name, documents in ((first, stories()), (second, HELD)):
        (path := Path("data", name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(marked(documents), "utf-8")
    return held_for_test("data", **changes)


def held_for_test(path, **changes):
    task = load_task(tiny_config(task=text_task(path, **changes)).task)
    train, test = (
        task.tokenizer.decode(split.tokens.ids.tolist(), False).split(END)[:-1]
        for split in (task.train, task.test)
    )
    return [document for document in test if document not in train]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("corpus.txt", "my_test.txt"),
        ("trainset.txt", "testset.txt"),
        ("train-0-of-1.txt", "test-0-of-2.txt"),
        ("train_data/train.txt", "train_data/test.txt"),
    ],
)
def test_text_that_is_plainly_for_testing_is_the_test_split(first, second):
    assert texts(first, second) == HELD


@pytest.mark.parametrize(
    ("first", "second"),
    [("train.txt", "holdout.txt"), ("corpus.txt", "test_final.txt"), ("val.txt", "test.txt")],
)
def test_ambiguous_text_is_refused_until_the_splits_are_named(first, second):
    with pytest.raises(ConfigError, match=r"task\.train=, task\.val= and task\.test="):
        texts(first, second)
    assert texts(first, second, train=first, test=second) == HELD


def test_a_json_line_may_name_its_split():
    records = [{"text": s, "split": "train"} for s in stories()] + [
        {"text": HELD[0], "split": "test"}
    ]
    Path("all.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert held_for_test("all.jsonl") == HELD


def test_copies_of_an_image_stay_in_one_split_or_are_counted(capsys):
    pixels, labels = np.arange(40, dtype=np.uint8).repeat(16).reshape(40, 4, 4), np.arange(40) % 2
    np.savez("copies.npz", x=np.tile(pixels, (3, 1, 1)), y=np.tile(labels, 3))
    task = images("copies.npz")
    greys = [
        set(each.pixels.flatten().tolist()) for each in (task.train, task.validation, task.test)
    ]
    assert list(map(len, greys)) == [28, 6, 6] and not capsys.readouterr().err
    given = {"x_val": pixels + 100, "y_val": labels, "x_test": pixels + 35, "y_test": labels}
    np.savez("given.npz", x=pixels, y=labels, **given)
    assert len(images("given.npz").test) == 40
    assert "5 of the 40 test images are also among the training" in capsys.readouterr().err
