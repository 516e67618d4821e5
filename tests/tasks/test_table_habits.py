"""What people write in tables is read at its right value, or refused with what settles it."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import esper
from esper import ConfigError
from esper.config import TaskConfig
from esper.files import write_json
from esper.tasks.registry import load_task

ROWS = 200
LABELS = np.random.default_rng(0).choice(["no", "yes"], ROWS)
NOISE = np.random.default_rng(1).normal(50, 10, ROWS).round(2)
COUNTS = np.random.default_rng(2).integers(500, 5000, ROWS)
DAYS = pd.Timestamp("2023-01-01") + pd.to_timedelta(COUNTS % 700, "D")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def load(table=None, sep=",", path="t.csv", **settings):
    """Load a table, given as text or as the columns beside a label, and write `inputs.json`."""
    if isinstance(table, dict):
        table = pd.DataFrame({"y": LABELS} | table)
    if table is not None:
        text = table if isinstance(table, str) else table.to_csv(index=False, sep=sep)
        Path(path).write_text(text, "utf-8")
    usual = {"dataset": "table", "path": str(Path(path).resolve()), "label": "y", "val_size": None}
    task = load_task(TaskConfig(**usual | settings))
    write_json(Path("inputs.json"), task.files_for_use()["inputs.json"])
    return task


def names(task):
    return [column["name"] for column in task.encoding["columns"]]


def count(task):
    return len(task.train) + len(task.validation) + len(task.test)


def values(task, table="t.csv", **options):
    """Return the numbers that the first column's inputs stand for."""
    column, inputs = (
        task.encoding["columns"][0],
        esper.table_inputs(table, "inputs.json", **options),
    )
    found = inputs[:, 0].double() * column["std"] + column["mean"]
    return (
        found.masked_fill(inputs[:, 1] == 1, np.nan) if column["marks_missing"] else found
    ).numpy()


def approx(expected):
    return pytest.approx(np.asarray(expected, float), abs=1e-3, nan_ok=True)


@pytest.mark.parametrize(
    ("first", "written"),
    [
        (1234.5, ["{:,.2f}", "${:,.2f}", "₹{}", "USD {}", "{} kg", "{}%", "{} m²", "{} km/h"]),
        (-1234.5, ["{} °C", "${}"]),
    ],
)
def test_numbers_with_a_unit_or_thousands_are_numbers(first, written):
    numbers = [first, *NOISE[1:]]
    for form in written:
        assert values(load({"x": map(form.format, numbers)})) == approx(numbers), form


@pytest.mark.parametrize(
    ("cell", "value"),
    [
        *[(cell, -1234.5) for cell in ("(1,234.50)", "−1234.5", "1234.5-", "-1'234.5")],
        *[(cell, 1234.5) for cell in ("1.234,5", "1\u202f234,5", "1,2345e3")],
        ("1,23,456", 123456),
        *[(cell, np.nan) for cell in ("unknown", "--", "\\N", "#DIV/0!", "—")],
    ],
)
def test_a_cell_among_numbers_has_its_value(cell, value):
    task = load({"x": [cell] * 40 + list(NOISE[40:])})
    assert values(task) == pytest.approx([value] * 40 + list(NOISE[40:]), abs=0.02, nan_ok=True)


@pytest.mark.parametrize("cell", ["<0.5", "pending", "12 kg", "1.2.3", "inf"])
def test_a_word_among_numbers_is_a_gap_when_it_is_named(cell):
    table = {"x": list(NOISE[40:]) + [cell] * 40}
    with pytest.raises(ConfigError, match=rf"'x' .* row 161 of t.csv has '{cell}'.*task\.missing"):
        load(table)
    assert values(load(table, missing=[cell])) == approx(list(NOISE[40:]) + [np.nan] * 40)


@pytest.mark.parametrize(
    "cells",
    [
        {"1234 sq ft": 1234, "950 sq. ft.": 950},
        {"45 years old": 45, "1 year old": 1},
        {"$120 per month": 120, "$1,025 per month": 1025},
        {"1 inch": 1, "2 inches": 2},
        {"1.2k": 1200, "950": 950, "3M": 3e6, "2 million": 2e6},
        {"£1.2m": 1.2e6, "£300K": 3e5},
        {"3m": 3, "4 m": 4},
        {"300 K": 300, "280 K": 280},
        {"5'10\"": 70, "6'": 72, "5 ft 3 in": 63, "5\u2032 4\u2033": 64},
        {"$(1,025.00)": -1025, "$ -": 0, "$ 3.50": 3.5},
        {"(3,50) €": -3.5, "- €": 0},
        {"$1,025": 1025, "$950": 950},
        {"20240318": 20240318, "20241318": 20241318},
    ],
)
def test_units_multipliers_and_accounts_have_their_value(cells):
    task = load({"x": np.resize(list(cells), ROWS)})
    assert values(task)[: len(cells)] == pytest.approx(list(cells.values()), abs=0.2)


def test_a_number_within_a_phrase_is_refused_and_an_address_is_text():
    with pytest.raises(ConfigError, match=r"'x' is mostly digits.*'about 4269 or so'.*task\.drop"):
        load({"x": [f"about {n} or so" for n in COUNTS]})
    streets = [f"{n} {'ABCDEFG'[n % 7]}ton Street" for n in COUNTS]
    assert load({"x": streets}).encoding["columns"][0]["kind"] == "words"


@pytest.mark.parametrize(
    ("sep", "form", "least"), [("\t", "{}", 0), (",", "{}", 0), (",", "{} €", 1000)]
)
def test_a_point_that_may_separate_thousands_needs_the_decimal_mark(sep, form, least):
    table = {"x": [form.format(f"{n:,}".replace(",", ".")) for n in COUNTS + least]}
    with pytest.raises(ConfigError, match=r"'x', row 1 .*task\.decimal=comma"):
        load(table, sep)
    assert values(load(table, sep, decimal="comma")) == approx(COUNTS + least)
    assert values(load({"x": [f"{n / 1000 + 1:.3f}" for n in COUNTS]}, sep))[0] == approx(5.269)


@pytest.mark.parametrize("sep", [";", "\t", ","])
def test_new_rows_have_the_decimal_mark_of_their_column_in_training(sep):
    task = load({"x": [f"{n},5" for n in COUNTS], "z": NOISE}, sep)
    Path("new.csv").write_text(f"x{sep}z\n1.234{sep}1.234\n")
    z, inputs = task.encoding["columns"][1], esper.table_inputs("new.csv", "inputs.json")
    assert values(task, "new.csv") == approx([1234])
    assert inputs[0, 1].item() * z["std"] + z["mean"] == approx(1.234)
    assert values(task, pd.DataFrame({"x": ["1.234"], "z": [1]})) == approx([1234])
    assert values(task, pd.DataFrame({"x": [1.234], "z": ["1.234"]})) == approx([1.234])


def test_new_rows_that_are_saved_another_way_are_not_read_as_the_old_were():
    task = load({"x": NOISE, "z": NOISE[::-1]})
    Path("new.csv").write_text("x;z\n1,234;0,5\n")
    assert values(task, "new.csv") == approx([1.234])
    Path("new.csv").write_text("x;z\n1,234;5\n")
    with pytest.raises(ConfigError, match="decimal=comma"):
        values(task, "new.csv")


def test_numbers_among_a_commoner_word_are_no_bag_of_words():
    table = {"x": ["not measured"] * 140 + list(NOISE[140:])}
    with pytest.raises(ConfigError, match=r"'x' holds numbers.*'not measured'.*task\.missing"):
        load(table)
    task = load(table, missing=["not measured"])
    assert values(task) == approx([np.nan] * 140 + list(NOISE[140:]))


def test_a_header_in_another_case_names_the_same_columns():
    task = load(pd.DataFrame({"Size": NOISE, "Y": LABELS}))
    assert values(task, pd.DataFrame({"SIZE": [3]})) == approx([3])
    assert names(load({"Y": NOISE})) == ["Y"]


def test_new_rows_must_have_the_unit_of_the_old():
    task = load({"x": [f"{each} kg" for each in NOISE]})
    assert values(task, pd.DataFrame({"x": ["3 kg", "4"]})) == approx([3, 4])
    with pytest.raises(ConfigError, match="numbers in kg, but row 1 has '3 lb'"):
        values(task, pd.DataFrame({"x": ["3 lb"]}))


@pytest.mark.parametrize(
    ("mark", "sep", "as_thousands"), [(".", ";", "comma"), (",", ",", "point")]
)
def test_a_number_with_two_readings_needs_the_decimal_mark(mark, sep, as_thousands):
    table = {"x": [f"{each:,}".replace(",", mark) for each in COUNTS]}
    with pytest.raises(ConfigError, match=r"'x', row 1 of t.csv has '4.269'.*task\.decimal=comma"):
        load(table, sep)
    assert values(load(table, sep, decimal=as_thousands)) == approx(COUNTS)
    (other,) = {"point", "comma"} - {as_thousands}
    assert values(load(table, sep, decimal=other)) == approx(
        np.where(COUNTS < 1000, COUNTS, COUNTS / 1000)
    )
    shown = [str(each).replace(".", "," if mark == "." else ".") for each in NOISE]
    assert values(load(table | {"z": shown}, sep)) == approx(COUNTS)


@pytest.mark.parametrize(
    "form",
    [
        *("%m/%d/%y", "%d/%m/%Y", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y", "%Y/%m/%d", "%a, %d %b %Y"),
        *(
            "%y-%m-%d",
            "%d/%m/%y",
            "%y.%m.%d",
            "%Y年%m月%d日",
            "%Y년 %-m월 %-d일",
            "%Y%m%d",
            "%Y-%b-%d",
        ),
        *("%d. %m. %Y", "%d%^b%Y", "%d-%^b-%y", "%-dth of %B %Y", "%d %m %Y"),
    ],
)
def test_dates_are_days(form):
    days = (DAYS - pd.Timestamp(0)).days
    assert values(load({"x": DAYS.strftime(form)})) == approx(days)
    assert values(load({"x": DAYS.strftime(f"{form} 6:00 PM")})) == approx(days + 0.75)


@pytest.mark.parametrize(
    ("form", "hours"),
    [
        ("%Y-%m-%d 06:00:00 EST", 11),
        ("%a %b %e 06:00:00 %Y", 6),
        ("%a %b %d 06:00:00 PDT %Y", 13),
        ("%a %b %d %Y 06:00:00 GMT+0130 (Some Time)", 4.5),
        ("%B %d, %Y at 6:00 PM", 18),
        ("%m/%d/%Y 6 pm -5", 23),
        ("%d%^b%Y:06:00:00", 6),
        ("%d-%^b-%y 06.00.00.000000 PM", 18),
        ("%Y%m%d060000", 6),
    ],
)
def test_a_dates_time_and_zone_count(form, hours):
    days = (DAYS - pd.Timestamp(0)).days
    assert values(load({"x": DAYS.strftime(form)})) == approx(days + hours / 24)


@pytest.mark.parametrize(
    ("form", "meant"),
    [
        *[
            (form, "%Y-%m-01")
            for form in ("%b-%y", "%m/%Y", "%m.%Y", "%Y年%-m月", "%B %Y", "%y-%b")
        ],
        *[(form, "2000-%m-%d") for form in ("%d-%b", "%b %d")],
    ],
)
def test_a_date_may_lack_its_day_or_its_year(form, meant):
    days = (pd.to_datetime(DAYS.strftime(meant)) - pd.Timestamp(0)).days
    assert values(load({"x": DAYS.strftime(form)})) == approx(days)


def test_a_year_that_may_be_a_day_needs_the_order():
    table = {"x": ["24-03-18", "24-03-19"] * 100}
    with pytest.raises(ConfigError, match=r"=true if that is 24 Mar 2018, .*false .* 18 Mar 2024"):
        load(table)
    assert values(load(table, day_first=True))[0] == approx(17_614)
    task = load(table, day_first=False)
    assert values(task, pd.DataFrame({"x": ["24-03-18", "01-01-02"]})) == approx([19_800, 11_324])


def test_another_column_shows_the_order_of_dates():
    table = {"x": ["01/02/1970", "01/03/1970"] * 100}
    assert values(load(table | {"z": DAYS.strftime("%d/%m/%Y")}))[:2] == approx([31, 59])
    task = load(table | {"z": DAYS.strftime("%m/%d/%Y")})
    for other, day in (("01/02/1970", 1), ("13/02/1970", 31)):
        assert values(task, pd.DataFrame({"x": ["01/02/1970"], "z": [other]})) == approx([day])


def test_a_date_with_two_readings_needs_the_order():
    table = {"x": ["01/02/1970", "01/03/1970"] * 100}
    with pytest.raises(ConfigError, match=r"'01/02/1970'.*task\.day_first=true"):
        load(table)
    assert values(load(table, day_first=True))[:2] == approx([31, 59])
    assert values(load(table, day_first=False))[:2] == approx([1, 2])
    with pytest.raises(ConfigError, match=r"'13/01/1970', but row 2 .* '01/13/1970'"):
        load({"x": ["13/01/1970", "01/13/1970"] * 100})


@pytest.mark.parametrize("form", ["{}/{}", "[{}, {}]", "{}-{}", "{} Okt 20{}"])
def test_digits_never_become_a_bag_of_words(form):
    with pytest.raises(ConfigError, match=r"'x' is mostly digits.* row 1 .*task\.drop"):
        load({"x": [form.format(n % 23, n % 59) for n in COUNTS]})


def clock(form):
    return lambda seconds: pd.Timestamp(seconds, unit="s").strftime(form)


@pytest.mark.parametrize(
    ("step", "write"),
    [
        (7, clock("%H:%M:%S")),
        (7, clock("%I:%M:%S %p")),
        (60, clock("%-I:%M%p")),
        (3600, clock("%-I %p")),
        (30, lambda s: clock("%H:%M:%S")(s).removesuffix(":00")),
        (4, lambda s: clock("%-H:%M:%S")(s).removeprefix("0:")),
        (0.5, lambda s: f"{s // 60:.0f}:{s % 60:04.1f}"),
        (97, lambda s: str(pd.Timedelta(seconds=s))),
        (-97, lambda s: str(pd.Timedelta(seconds=s).to_pytimedelta())),
        (97, lambda s: pd.Timedelta(seconds=s).isoformat()),
        (60, lambda s: f"{s // 3600}h {s // 60 % 60}m".removeprefix("0h ")),
        (60, lambda s: f"{s // 3600} hours, {s // 60 % 60} mins"),
        (1800, lambda s: f"{s // 60} min" if s % 3600 else f"{s // 3600} h"),
    ],
)
def test_durations_and_times_of_day_are_seconds(step, write):
    seconds = step * (COUNTS % (24 if step > 1000 else 1400))
    task = load({"x": ["NA", *map(write, seconds.tolist()[1:])]})
    assert values(task) == pytest.approx([np.nan, *seconds[1:]], abs=0.05, nan_ok=True)


def test_a_time_with_two_fields_is_read_as_training_read_it():
    task = load({"x": [f"{n // 60}:{n % 60:02}" for n in COUNTS]})
    assert values(task) == approx(COUNTS)
    with pytest.raises(ConfigError, match="times such as 12:30, but row 1 has '1:02:03'"):
        values(task, pd.DataFrame({"x": ["1:02:03"]}))
    task = load({"x": ["59:10", "1:02:03"] * 100})
    assert values(task, pd.DataFrame({"x": ["2:00"]})) == approx([120])
    with pytest.raises(ConfigError, match=r"times in several forms, but row 1 of t.csv has '9:10'"):
        load({"x": ["9:10", "11:02:03"] * 100})


@pytest.mark.parametrize("path", ["t.parquet", "t.xlsx"])
def test_durations_in_typed_files_are_inputs_and_labels(path):
    spans = pd.to_timedelta(COUNTS, "s")
    table = pd.DataFrame({"x": (pd.Timestamp(0) + spans).time, "y": spans[::-1]})
    table.to_parquet(path) if path == "t.parquet" else table.assign(y=table.x[::-1].array).to_excel(
        path
    )
    task = load(path=path, regression=True)
    assert values(task, path) == approx(COUNTS)
    assert task.encoding["label"]["mean"] == pytest.approx(COUNTS.mean(), rel=0.05)


@pytest.mark.parametrize("sep", [" ", "\t", ","])
@pytest.mark.parametrize("name", ['"{}"', "gene{}"])
def test_row_names_need_no_header_cell(sep, name):
    rows = [sep.join([name.format(n), str(NOISE[n]), f'"{LABELS[n]}"']) for n in range(ROWS)]
    task = load("\n".join([f'"x"{sep}"y"', *rows]), path="t.txt")
    assert names(task) == ["x"] and values(task, "t.txt") == approx(NOISE)
    assert task.encoding["label"]["classes"] == ["no", "yes"]


def test_a_header_that_is_short_for_another_reason_is_refused():
    with pytest.raises(ConfigError, match="more cells than the 2"):
        load("\n".join(["x,y", *(f"{n % 9},5,{LABELS[n]}" for n in range(ROWS))]))


@pytest.mark.parametrize("levels", [["1", "2", "3+"], ["1st", "2nd", "3rd"], ["1", "2", "more"]])
def test_a_few_levels_are_categories(levels):
    task = load({"x": np.array(levels)[COUNTS % 3]})
    assert task.encoding["columns"][0]["values"] == levels


def test_zip_codes_are_categories_even_once_their_zeros_are_lost():
    codes = np.array(["02134", "10001", "00501"])[COUNTS % 3]
    load({"area": codes})
    new = pd.DataFrame({"area": ["02134", 2134, 10001]})
    assert esper.table_inputs(new, "inputs.json").tolist() == [[0, 1, 0], [0, 1, 0], [1, 0, 0]]
    for name in ("ZipCode", "ZIP5", "pincode", "PIN Code", "Postleitzahl"):
        assert load({name: codes.astype(int)}).train.inputs.size(1) == 3
    assert values(load({"area": codes}, numeric=["area"])) == approx(codes)
    assert load({"x": NOISE, "y": codes}).encoding["label"]["classes"][0] == "00501"


def test_words_keep_their_marks_except_in_the_first_format():
    task = load({"x": [f"किताब अच्छी 好书 n{n}" for n in range(ROWS)]})
    assert set(task.encoding["columns"][0]["values"]) == {"किताब", "अच्छी", "好", "书"}
    old = {"format": 1, "columns": [{"name": "x", "values": ["क", "किताब"], "kind": "words"}]}
    Path("old.json").write_text(json.dumps(old))
    assert esper.table_inputs("t.csv", "old.json")[0].tolist() == [1, 0]


def test_scripts_without_spaces_are_split_into_pairs_of_characters():
    task = load({"x": [f"ดีมาก すごいn{n}" for n in range(ROWS)]})
    assert set(task.encoding["columns"][0]["values"]) == {"ดี", "ีม", "มา", "าก", "すご", "ごい"}


def test_a_list_of_tags_has_an_input_for_each():
    tags = [["new york", "it's", "c++"][n % 3 : n % 4] for n in COUNTS]
    pd.DataFrame({"x": tags, "y": LABELS}).to_parquet("t.parquet")
    assert load(path="t.parquet").encoding["columns"][0]["values"] == ["c++", "it's", "new york"]
    new = pd.DataFrame({"x": [["c++", "new york"], [], None]})
    assert esper.table_inputs(new, "inputs.json").tolist() == [[1, 0, 1], [0, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize("mark", ["--", "—", "-"])
def test_a_dash_is_no_class_unless_it_stands_beside_other_signs(mark):
    def classes(*labels, **settings):
        task = load({"x": NOISE, "y": np.resize([mark, *labels], ROWS)}, **settings)
        return set(task.encoding["label"]["classes"])

    assert classes("0", "1") == {"0", "1"} and classes("+") == {mark, "+"}
    with pytest.raises(ConfigError, match=rf"the class '{mark}'.*task\.missing"):
        classes("no", "yes")
    assert classes("no", "yes", missing=[mark]) == {"no", "yes"}


def test_records_and_vectors_in_parquet_get_a_column_for_each_part():
    table = pd.DataFrame({"y": LABELS, "v": [[a, -a] for a in NOISE]})
    table.assign(r=[{"n": n, "in": {"t": "ab"[n % 2]}} for n in COUNTS]).to_parquet("t.parquet")
    task = load(path="t.parquet")
    assert names(task) == ["v.0", "v.1", "r.n", "r.in.t"]
    assert values(task, "t.parquet") == approx(NOISE)
    assert names(load(path="t.parquet", drop=["r"])) == ["v.0", "v.1"]
    table.assign(v=[[n, n % 7, 3][: 2 + n % 2] for n in COUNTS]).to_parquet("t.parquet")
    with pytest.raises(ConfigError, match="'v' is mostly digits"):
        load(path="t.parquet")


@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("S.No", np.arange(ROWS) + 1),
        ("n", np.random.default_rng(0).permutation(ROWS)),
        ("n", np.arange(ROWS) % 150),
        ("n", [f"{n:04}" for n in range(ROWS)]),
        ("CUSTOMERID", np.arange(ROWS) * 37),
        ("id", np.arange(ROWS) // 2 * 9),
    ],
)
def test_a_row_number_is_left_out_unless_it_is_named(name, numbers, capsys):
    table = {"x": NOISE, name: numbers, "y": np.sort(LABELS)}
    assert names(load(table)) == ["x"] and f"names the rows: {name}" in capsys.readouterr().err
    assert names(load(table, numeric=[name])) == ["x", name]


def test_file_names_and_uuids_are_left_out():
    files = [f"{label}/{n}.jpg" for n, label in enumerate(LABELS)]
    uuids = [f"a{n}f-41d4-{n % 7}716" for n in range(ROWS)]
    copies = [f"{label} ({n}).jpg" for n, label in enumerate(LABELS)]
    links = [f"https://example.org/{label}/{n}?size=2" for n, label in enumerate(LABELS)]
    assert names(load({"x": NOISE, "file": files, "u": uuids, "c": copies, "l": links})) == ["x"]


@pytest.mark.parametrize("rising", [COUNTS.cumsum(), np.arange(ROWS) // 4 * 7, DAYS.sort_values()])
def test_numbers_that_rise_through_a_sorted_table_are_refused(rising):
    table = {"x": NOISE, "ticket": rising}
    assert names(load(table)) == ["x", "ticket"]
    with pytest.raises(ConfigError, match=r"sorted by its label, and 'ticket'.*task\.drop"):
        load(table | {"y": np.sort(LABELS)})


def test_a_copy_of_the_label_is_left_out_and_a_good_predictor_is_not():
    is_yes = LABELS == "yes"
    copies = {"same": LABELS, "coded": is_yes * 7, "gappy": np.where(COUNTS % 4, LABELS, "")}
    table = {"good": is_yes ^ (COUNTS % 10 == 0), "parting": NOISE + 100 * is_yes} | copies
    assert names(load(table)) == ["good", "parting"]
    assert names(load(table, categorical=["same"])) == ["good", "parting", "same"]
    table = {"y": COUNTS, "near": COUNTS + 20 * NOISE, "log": np.log(COUNTS)}
    assert names(load(table, regression=True)) == ["near"]


def test_a_label_that_is_one_hot_regrouped_or_rounded_is_left_out(capsys):
    animals = np.array(["cat", "dog", "owl", "eel"])[COUNTS % 4]
    table = {"y": animals, "x": NOISE, "feathers": animals == "owl"}
    assert names(load(table | {"is_cat": animals == "cat"})) == ["x", "feathers"]
    assert names(load(table | {"a": animals == "cat", "b": animals == "dog"})) == ["x"]
    breeds = [f"{'abcdefgh'[n % 8]} breed" for n in COUNTS]
    assert names(load(table | {"y_fine": breeds, "breed": breeds})) == ["x", "feathers", "breed"]
    assert "'breed' alone gives the label" in capsys.readouterr().err
    table = {"y": COUNTS % 4, "x": NOISE, "stars": animals}
    assert names(load(table, regression=True)) == ["x"]
    table = {"y": COUNTS, "about": COUNTS.round(-3), "y_band": COUNTS // 2000, "z": COUNTS > 999}
    assert names(load(table, regression=True)) == ["z"]


def copies_in_test(task):
    seen = set(map(tuple, task.train.inputs.tolist()))
    return sum(tuple(row) in seen for row in task.test.inputs.tolist())


def test_copies_stay_in_one_split_and_those_in_given_splits_are_counted(capsys):
    table = pd.DataFrame({"a": NOISE, "b": COUNTS, "y": LABELS})
    task = load(pd.concat([table] * 3).assign(id=range(3 * ROWS)))
    assert copies_in_test(task) == 0 and len(task.test) == pytest.approx(90, abs=3)
    assert "warning" not in capsys.readouterr().err
    table[140:].to_csv("later.csv", index=False)
    task = load(table[:150], test="later.csv")
    assert len(task.test) == 60 and copies_in_test(task)
    assert f"{copies_in_test(task)} of the 60 test rows are also" in capsys.readouterr().err


def test_rows_that_are_bound_to_repeat_are_in_every_split(capsys):
    task = load({"a": COUNTS % 5, "b": COUNTS % 7})
    assert len(task.test) == 30 and copies_in_test(task) > 25 and not capsys.readouterr().err


@pytest.mark.parametrize("sep", ["\t", ","])
@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    "strays",
    [{10: '"a'}, {10: '"a', 11: 'b"'}, {10: '"a', 150: '12"'}, {10: '"a', 50: '"b', 60: '"c'}],
)
def test_a_stray_quotation_mark_swallows_no_row(sep, is_last, strays):
    rows = [("t", "x", "y"), *((strays.get(n, "b"), NOISE[n], LABELS[n]) for n in range(ROWS))]
    lines = [sep.join(map(str, row[::-1] if is_last else row)) for row in rows]
    assert count(load("\n".join(lines))) == ROWS
    lines[-1] = lines[-1].replace("b", f'"b{sep}c"')
    with pytest.raises(ConfigError, match="quotation mark"):
        load("\n".join(lines))


def test_a_quoted_cell_may_have_several_lines():
    assert count(load({"t": [f"Dear n{n}\nWell, yes\nBest, A" for n in range(ROWS)]})) == ROWS


def test_a_column_with_no_name_is_read():
    assert values(load({"a": NOISE, "": COUNTS}, drop=["a"])) == approx(COUNTS)


@pytest.mark.parametrize("word", ["Total", "Yhteensä", "no"])
def test_a_total_is_no_example(word):
    table = pd.DataFrame({"y": [*LABELS, word], "x": [*COUNTS, COUNTS.sum()]})
    task = load(table)
    assert count(task) == ROWS and task.encoding["label"]["classes"] == ["no", "yes"]


@pytest.mark.parametrize("word", ["Subtotal", "North Total", "Total", "Total for May"])
@pytest.mark.parametrize("place", [0, ROWS + 2])
def test_subtotals_are_no_examples(word, place):
    rows = list(zip(LABELS, COUNTS, NOISE, strict=True))
    first, second = (word, COUNTS[:80].sum(), 50), (word, COUNTS[80:].sum(), 50)
    rows = [*rows[:80], first, *rows[80:], second]
    rows.insert(place, ("Total", COUNTS.sum(), 50))
    assert count(load(pd.DataFrame(rows, columns=["y", "x", "mean"]))) == ROWS


def test_a_class_may_be_called_total():
    assert count(load({"y": np.where(LABELS == "no", "Total loss", "Dent"), "x": COUNTS})) == ROWS


def test_units_statistics_and_second_headers_are_no_examples_and_shift_no_prediction():
    header, *rows = pd.DataFrame({"x": NOISE, "z": COUNTS, "y": LABELS}).to_csv(index=False).split()
    task = load("\n".join([header, "kg,cm,", *rows, header, "Min,1,no", "Max,9,no", "By us"]))
    mean = task.encoding["columns"][0]["mean"]
    assert count(task) == ROWS and values(task) == approx([mean, *NOISE, *[mean] * 4])


def test_a_row_that_may_lack_a_cell_in_its_middle_is_refused():
    text = pd.DataFrame({"y": LABELS, "x": NOISE, "z": COUNTS}).to_csv(index=False)
    with pytest.raises(ConfigError, match=r"Line 202 .* 2 cells, ending in '999'"):
        load(f"{text}no,999\n")
    assert count(load(f"{text}no,50.5\n")) == ROWS + 1
    assert count(load(text + "no,999\n" * 5)) == ROWS + 5


def test_a_backslash_may_escape_a_quotation_mark_or_end_a_path():
    table = pd.DataFrame({"y": LABELS, "t": np.resize(['a "b", c', "d, e\\", 'f "g"'], ROWS)})
    for options in {}, {"doublequote": False, "escapechar": "\\"}:
        (column,) = load(table.to_csv(index=False, quoting=1, **options)).encoding["columns"]
        assert column["values"] == sorted(set(table["t"]))


def test_categories_that_training_did_not_have_are_reported(capsys):
    load({"sex": np.resize(["female", "male"], ROWS), "x": NOISE})
    esper.table_inputs(pd.DataFrame({"sex": ["Male", "F", None], "x": 1}), "inputs.json")
    assert "in 1 of 3 rows, such as 'F'" in capsys.readouterr().err


def test_workbooks_are_splits_unless_they_lie_beside_other_tables():
    table = pd.DataFrame({"x": NOISE, "y": LABELS})
    Path("data").mkdir()
    table[:150].to_excel("data/train.xlsx"), table[150:].to_excel("data/test.xlsx")
    assert len(load(path="data").test) == 50
    table[:100].to_csv("data/all.csv")
    assert count(load(path="data")) == 100
    with pd.ExcelWriter("t.xlsx") as book:
        table.to_excel(book, sheet_name="May"), table.to_excel(book, sheet_name="June")
    with pytest.raises(ConfigError, match="sheets 'May', 'June'"):
        load(path="t.xlsx")


def test_a_workbooks_merged_cells_and_numbers_in_text_are_not_misread():
    table = pd.DataFrame({"x": COUNTS / 1000, "z": NOISE, "y": np.sort(LABELS)})
    table.set_index(["y", "z"]).to_excel("t.xlsx", startrow=2)  # each label is one merged cell
    task = load(path="t.xlsx", drop=["z"])
    assert count(task) == ROWS and values(task, "t.xlsx") == approx(COUNTS / 1000)
    table.assign(x=[f"{each:,}".replace(",", ".") for each in COUNTS]).to_excel("t.xlsx")
    with pytest.raises(ConfigError, match=r"task\.decimal=comma"):
        load(path="t.xlsx")
    assert values(load(path="t.xlsx", decimal="comma"), "t.xlsx") == approx(COUNTS)


def test_an_empty_row_has_inputs_too():
    task = load({"a": NOISE, "b": COUNTS})
    mean = task.encoding["columns"][0]["mean"]
    Path("new.csv").write_text("a,b\n1,2\n,\n3,4\n\n")
    assert values(task, "new.csv") == approx([1, mean, 3])
    assert values(task, pd.read_csv("new.csv").set_axis([7, 7, 2])) == approx([1, mean, 3])
    task = load({"a": NOISE})
    Path("new.csv").write_text("a\n1\n\n3\n")
    assert values(task, "new.csv") == approx([1, mean, 3])


def test_a_large_inputs_json_opens():
    load({"x": [f"{n % 100}{'x' * 12_000}" for n in range(ROWS)]}, categorical=["x"])
    assert Path("inputs.json").stat().st_size > 2**20
    assert torch.equal(*(esper.table_inputs("t.csv", "inputs.json")[n] for n in (0, 100)))


def test_memory_is_checked_before_the_table_is_encoded(monkeypatch):
    monkeypatch.setattr("esper.tasks.tables.columns.free_memory", lambda: 4 * ROWS * 10)
    table = {"a": NOISE, "b": COUNTS % 10}
    load(table)
    with pytest.raises(ConfigError, match=r"200 rows of 11 inputs.*'b', with 10.*task\.drop"):
        load(table, categorical=["b"])
