"""`esper-predict` answers for every input, in order, as the model that was grown does."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from esper.cli import grow, predict
from esper.cli.predicting import as_text

SHORT = "policy=never", "compare=false", "out=run", "episode_length=2", "task.lr=0.02"
X = np.random.default_rng(0).uniform(-1, 1, 200).round(3)


@pytest.fixture
def predicted(command):
    def run(*arguments):
        command(predict.main, "run", *arguments)
        found = pd.read_csv("predictions.csv", dtype={"prediction": str})
        Path("predictions.csv").unlink()
        return found

    return run


def test_each_row_gets_its_class_as_text(command, predicted):
    pd.DataFrame({"x": X, "y": np.where(X > 0, "=1+1", "Öl")}).to_csv("t.csv", index=False)
    command(grow.main, "task=table", "task.path=t.csv", "task.label=y", *SHORT)
    Path("new.csv").write_text("name;x\na;0,9\n;\nc;-0,9\n")
    found = predicted("new.csv")
    assert list(found["row"]) == [1, 2, 3] and list(found["prediction"][::2]) == ["'=1+1", "Öl"]
    assert (found["probability"][::2] > 0.8).all()

    Path("one.csv").write_text("name;x\na;-1.000\n")
    with pytest.raises(SystemExit, match="--decimal=point"):
        predicted("one.csv")
    assert list(predicted("one.csv", "--decimal=point")["prediction"]) == ["Öl"]
    with pytest.raises(SystemExit, match=r"would overwrite .*new\.csv"):
        predicted("new.csv", "--out=new.csv")
    shutil.rmtree("run")
    with pytest.raises(SystemExit, match="Name a folder that esper-grow wrote"):
        predicted("new.csv")


def test_a_quantity_is_in_its_own_units(command, predicted):
    table = pd.DataFrame({"a": X, "b": X[::-1], "y": 1000 + 100 * X + 50 * X[::-1]})
    table.to_csv("t.csv", index=False)
    data = "task=table", "task.path=t.csv", "task.label=y", "task.regression=true"
    command(grow.main, *data, *SHORT)
    found = predicted("t.csv")
    assert list(found) == ["row", "prediction"]
    assert (found["prediction"].astype(float) - table["y"]).abs().mean() < 15


def test_images_of_any_size_get_their_class(command, predicted):
    random = np.random.default_rng(0)
    pixels = (random.integers(0, 50, (40, 8, 8)) + [[[0]], [[200]]] * 20).astype(np.uint8)
    np.savez("all.npz", x=pixels, y=["dark", "light"] * 20)
    command(grow.main, "task=images", "task.path=all.npz", "task.batches_per_step=20", *SHORT)
    assert list(predicted("all.npz")["prediction"]) == ["dark", "light"] * 20
    Path("new/b").mkdir(parents=True)
    Image.fromarray(pixels[1]).convert("RGB").resize((20, 12)).save("new/a.png")
    Image.fromarray(pixels[0]).save("new/b/c.png")
    found = predicted("new")
    assert list(map(Path, found["image"])) == [Path("a.png"), Path("b/c.png")]
    assert list(found["prediction"]) == ["light", "dark"]
    assert list(predicted("new/a.png")["prediction"]) == ["light"]


def test_only_labels_that_a_spreadsheet_would_change_get_an_apostrophe():
    for label in ("=A1", "+ve", "-", "@home", "007", "1-2", "3/4", "1E5", "MARCH1", "1.10", "5%"):
        assert as_text(label) == f"'{label}"
    for label in ("cat", "7", "-1", "0.5", "May", "B12", "1.png"):
        assert as_text(label) == label
