import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import esper
from esper import ConfigError
from esper.cli import grow as grow_command
from esper.config import TaskConfig
from esper.tasks.registry import load_task
from tests.support import needs_data

ROWS = 120


def houses():
    random = np.random.default_rng(0)
    size, town = random.normal(100, 20, ROWS).round(1), random.choice(["Århus", "NA", ""], ROWS)
    return pd.DataFrame(
        {
            "size": size,
            "age": np.where(np.arange(ROWS) % 5, np.arange(ROWS) % 7, np.nan),
            "town": town,
            "notes": [f"{'Big, sunny' if s > 100 else 'small'} no{n}" for n, s in enumerate(size)],
            "kind": np.where(size > 100, "None", "flat"),
            "price": 3000 * size + 50_000 * (town == "NA"),
        }
    )


@pytest.fixture
def load(tmp_path):
    def load_table(table=None, name="houses.csv", save=None, **settings):
        path, table = tmp_path / name, houses() if table is None else table
        (save or (lambda table, path: table.to_csv(path, index=False)))(table, path)
        usual = {"dataset": "table", "path": str(path), "label": "kind", "val_size": None}
        return load_task(TaskConfig(**usual | settings))

    return load_table


def columns_of(task):
    return {column["name"]: column for column in task.encoding["columns"]}


def test_numbers_text_and_gaps_become_inputs(load):
    task = load(drop=["price"])
    columns, inputs = columns_of(task), task.train.inputs
    assert (len(task.train), len(task.validation), len(task.test)) == (84, 18, 18)
    assert task.encoding["label"] == {"name": "kind", "classes": ["None", "flat"]}
    assert columns["town"]["values"] == ["", "na", "århus"]
    assert columns["notes"]["values"] == ["big", "small", "sunny"]
    assert inputs.shape == (84, 1 + 2 + 3 + 3) and (inputs[:, 3:6].sum(1) == 1).all()
    assert inputs[:, 0].mean().abs() < 1e-6 and inputs[:, 0].std(correction=0) == pytest.approx(1)
    assert inputs[:, 2].any() and not inputs[inputs[:, 2] == 1, 1].any()
    sizes = inputs[:, 0] * columns["size"]["std"] + columns["size"]["mean"]
    assert torch.equal(sizes > 100.01, task.train.targets == 0)
    assert torch.equal(inputs[:, -1] == 1, task.train.targets == 0)


def around(above="", below="", **options):
    def save(table, path):
        path.write_text(above + table.to_csv(index=False, **options) + below, "utf-8")

    return save


def in_a_busy_workbook(table, path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"about": ["Houses"], "by": ["us"]}).to_excel(book, sheet_name="Cover")
        table.to_excel(book, sheet_name="Data", index=False, startrow=3, startcol=1)
        book.sheets["Data"]["A1"] = "Houses in 2024"


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.parquet", lambda table, path: table.to_parquet(path)),
        ("a.tsv", lambda table, path: table.to_csv(path, sep="\t", index=False)),
        ("a.tsv", lambda table, path: table.to_csv(path, index=False)),
        ("a.csv.gz", lambda table, path: table.to_csv(path, index=False)),
        ("a.CSV", lambda table, path: table.to_csv(path, sep=";", encoding="utf-8-sig")),
        ("a.txt", lambda table, path: table.to_csv(path, sep="\t", encoding="utf-16")),
        ("a.csv", lambda table, path: table.to_csv(path, lineterminator="\r\n")),
        ("a.csv", lambda table, path: table.to_csv(path, lineterminator="\r")),
        ("a.csv", lambda table, path: table.to_csv(path, na_rep=" N/A ", quoting=1)),
        ("a.csv", lambda table, path: table.to_csv(path, sep=";", decimal=",")),
        ("a.csv", lambda table, path: table.to_csv(path, decimal=",")),
        ("a.csv", around("Houses, 2024\n\n")),
        ("a.csv", around("Houses,,,,,\nExported:,2024-01-31,,,,\n,,,,,\n")),
        ("a.csv", around("sep=;\n", sep=";")),
        ("a.csv", around("Area,Area,Place,Place,Sale,Sale\n")),
        ("a.csv", around(below=",,,,,\nSource: the land registry\n")),
        ("a.csv", around(below=",,,,Total,99\n")),
        ("a.csv", around(below=",".join(houses()))),
        ("a.xlsx", lambda table, path: table.to_excel(path, index=False)),
        ("a.xlsx", in_a_busy_workbook),
    ],
)
def test_every_way_to_save_it_reads_the_same(load, name, save):
    clean, found = load(), load(name=name, save=save)
    for task in (clean, found):
        del task.encoding["separator"]
        for column in task.encoding["columns"]:
            column.pop("decimal", None)
    assert found.encoding == clean.encoding and torch.equal(found.test.inputs, clean.test.inputs)


def test_a_numeric_label_is_a_quantity_when_asked(load):
    task = load(label="price", regression=True)
    label = task.encoding["label"]
    splits = torch.cat([task.train.targets, task.validation.targets, task.test.targets])
    prices = (splits * label["std"] + label["mean"]).sort().values
    assert prices.tolist() == pytest.approx(sorted(houses()["price"]), rel=1e-5)
    assert task.build_host()(task.train.inputs).shape == (84, 1)
    guesses = torch.zeros(84), task.train.targets
    assert task.objective.metric([guesses]) == pytest.approx(label["std"], rel=1e-5)


def test_numbered_classes_and_categories(load, capsys):
    task = load(houses().assign(age=lambda table: table["age"] * 2), label="age")
    assert task.encoding["label"]["classes"] == ["0", "2", "4", "6", "8", "10", "12"]
    assert "no age: 24 of 120 rows" in capsys.readouterr().err
    assert load(label="town", regression=False).encoding["label"]["classes"] == ["NA", "Århus"]
    assert columns_of(load(categorical=["age"]))["age"]["kind"] == "categories"


def test_a_column_that_may_give_the_splits_is_refused_until_it_is_named(load):
    table = houses().assign(by=["train"] * 110 + ["holdout"] * 10)
    with pytest.raises(ConfigError, match=r"'holdout' is none.*task\.categorical"):
        load(table)
    assert "by" in columns_of(load(table, categorical=["by"]))


def test_splits_that_are_given_are_kept(load, tmp_path):
    task = load(houses().assign(split=["train"] * 110 + ["test"] * 10))
    assert len(task.test) == 10 and "split" not in columns_of(task)
    houses()[:7].iloc[:, ::-1].to_parquet(tmp_path / "later.parquet")
    task = load(test=str(tmp_path / "later.parquet"))
    size = columns_of(task)["size"]
    sizes = task.test.inputs[:, 0] * size["std"] + size["mean"]
    assert sorted(sizes.tolist()) == pytest.approx(sorted(houses()["size"][:7]))


def test_a_date_is_a_quantity_and_an_id_is_left_out(load, capsys):
    days = pd.Timestamp("1970-01-11") + pd.to_timedelta(np.arange(ROWS) * 40, "D")
    table = houses().assign(sold=days.where(np.arange(ROWS) > 0), HouseId=range(ROWS))
    task = load(table.assign(paid=np.arange(ROWS) / 2))
    sold = columns_of(task)["sold"]
    assert "HouseId" in capsys.readouterr().err
    assert columns_of(task).keys() - houses().keys() == {"sold", "paid"}
    found, paid = (
        each * columns_of(task)[name]["std"] + columns_of(task)[name]["mean"]
        for name, each in (("sold", task.train.inputs[:, -3]), ("paid", task.train.inputs[:, -1]))
    )
    assert torch.allclose(found[paid > 0.2], 10 + 80 * paid[paid > 0.2], atol=0.01)
    assert columns_of(load(table, "a.parquet", pd.DataFrame.to_parquet))["sold"] == sold


def test_row_numbers_that_pandas_has_read_back_are_left_out(load):
    assert columns_of(load(houses().assign(**{"Unnamed: 0": range(ROWS)}))) == columns_of(load())


def test_a_named_index_in_parquet_is_a_column(load):
    saved = load(houses().set_index("size"), "a.parquet", pd.DataFrame.to_parquet)
    assert columns_of(saved)["size"] == columns_of(load())["size"]


def test_many_categories_stay_whole_when_they_are_named(load):
    table = pd.concat([houses()] * 10).assign(code=np.arange(10 * ROWS) % 150 - 75)
    code = columns_of(load(table, categorical=["code"]))["code"]
    assert set(code["values"]) == {str(each) for each in range(-75, 75)}


def test_new_rows_are_encoded_as_the_old_were(load, tmp_path):
    task, new, about = load(categorical=["age"]), tmp_path / "new.csv", tmp_path / "inputs.json"
    about.write_text(json.dumps(task.files_for_use()["inputs.json"]))
    table = houses().drop(columns="kind").astype({"age": "Int64"}).iloc[:, ::-1]
    table.to_csv(new)
    old = torch.cat([task.train.inputs, task.validation.inputs, task.test.inputs])
    assert sorted(esper.table_inputs(new, about).tolist()) == sorted(old.tolist())
    for wrong, message in (
        (table.assign(size="big"), "'big'"),
        (table[["age"]], "no column 'size'"),
    ):
        wrong.to_csv(new)
        with pytest.raises(ConfigError, match=message):
            esper.table_inputs(new, about)


def with_cell(text):
    table = houses().astype({"size": str})
    table.loc[4, "size"] = text
    return table


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": None}, "needs task.label.*'size', 'age'"),
        ({"label": "kinds"}, "'kinds', which is no column"),
        ({"drop": ["rooms"]}, "task.drop has 'rooms'"),
        ({"label": "price"}, "task.regression=true"),
        ({"label": "notes"}, "120 classes in 120 rows"),
        ({"label": "town"}, "'NA', which may stand for an empty cell"),
        ({"table": houses().assign(kind=["a", "Flat", "flat"] * 40)}, "'Flat' and 'flat'"),
        ({"regression": True}, "needs numbers"),
        ({"table": houses().assign(kind="flat")}, "one class only"),
        ({"table": houses()[:0]}, "No row has a value"),
        ({"table": houses()[["kind"]].assign(same=1)}, "no column to learn from"),
        ({"table": houses().rename(columns={"age": "size"})}, "two columns that are named 'size'"),
        ({"table": with_cell("12 m2")}, "row 5 of houses.csv has '12 m2'"),
        ({"save": lambda _, path: path.write_text("a,kind\n1,x\n1,2,y\n")}, "Row 2 .* more cells"),
        ({"save": lambda _, path: path.write_text("\n")}, "it is empty"),
        ({"numeric": ["town"]}, "'town' holds numbers"),
        ({"numeric": ["age"], "categorical": ["age"]}, "'age' is in both"),
        ({"name": "houses.xlsx"}, "is not a table"),
        ({"name": "houses.parquet"}, "is not a table"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_explained(load, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(**settings)


@pytest.mark.slow
@needs_data
def test_the_command_grows_on_a_real_table_and_its_files_are_enough_to_predict(command, tmp_path):
    path = Path(os.environ["ESPER_DATA"], "tables/satellite.csv")
    arguments = "task=table", f"task.path={path}", "task.label=classes", "policy=heuristic"
    command(grow_command.main, *arguments, "episode_length=5", "compare=false", "out=out")
    table, about = pd.read_csv(path), json.loads((tmp_path / "out/inputs.json").read_bytes())
    inputs = esper.table_inputs(path, tmp_path / "out/inputs.json")
    model = torch.export.load(tmp_path / "out/grown.pt2").module()
    found = model(inputs).argmax(1)
    assert (np.array(about["label"]["classes"])[found] == table["classes"]).mean() > 0.8
