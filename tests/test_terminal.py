"""A user's text stays text, and no terminal or system stops a command."""

import gzip
import io
import json
import os
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from rich.table import Table
from tensorboard.plugin_util import markdown_to_safe_html

import esper
from esper import files
from esper.errors import EsperError
from esper.nissa.comparison import print_comparison
from esper.nissa.console import plain_console, progress_bar
from esper.nissa.event_file import plain_markdown
from esper.nissa.figures import new_figure, plain_label, to_png
from esper.nissa.timeline import draw_timeline
from esper.runs.folder import resume_command
from esper.tasks.tables.reading import read_table


def terminal_in(encoding, monkeypatch):
    """Returns what it has shown so far."""
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(shown := io.BytesIO(), encoding))
    return lambda: shown.getvalue().decode(encoding)


@pytest.mark.parametrize("name", ["[/red]", "[bold]x", ":cat:", r"a\[b]"])
def test_rich_shows_a_name_as_it_is_in_lines_tables_and_bars(name, capsys):
    console, table = plain_console(), Table(name)
    table.add_row(name)
    bar = progress_bar(console)
    bar.add_task(name)
    console.print(name, table, bar.get_renderable())
    assert capsys.readouterr().out.count(name) == 4


def test_a_name_cannot_command_the_terminal(capsys):
    plain_console().print("a\x1b[2Jb\udce9")
    assert capsys.readouterr().out == "a\\x1b[2Jb\\udce9\n"


def test_markdown_shows_text_as_it_is():
    page = markdown_to_safe_html(plain_markdown("__init__\n\n# [a](http://b) *c*\r# d"))
    assert page == "<pre><code>__init__\n\n# [a](http://b) *c*\\r# d\n</code></pre>"


def test_matplotlib_draws_a_name_as_it_is():
    name = r"_$\nonsense$"
    slot = {"stage": ["TRAINING"], "blueprint": [name], "alpha": [0]}
    timeline = {"slots": {name: slot}, "quality": [1], "twin_quality": [1]}
    assert to_png(draw_timeline(timeline, name))  # as mathtext it would raise
    axes = new_figure(1, 1).subplots()
    axes.plot([], label=plain_label(name))
    assert len(axes.legend().get_texts()) == 1


@pytest.mark.parametrize(
    ("encoding", "expected"), [("ascii", r"- x2 caf\xe9"), ("cp1252", "- x2 café")]
)
def test_a_narrow_terminal_gets_escapes_for_what_it_cannot_show(encoding, expected, monkeypatch):
    shown = terminal_in(encoding, monkeypatch)
    plain_console().print("− ×2 café")
    assert shown() == f"{expected}\n"


def test_a_closed_pipe_or_a_missing_terminal_stops_nothing(monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe:  # closing it would raise, as Python's exit would
        for stream in (pipe, None):
            monkeypatch.setattr(sys, "stdout", stream)
            plain_console().print("lost")
        assert os.path.samestat(os.fstat(writer), Path(os.devnull).stat())


def test_a_terminal_that_has_hung_up_stops_nothing(monkeypatch):
    controller, device = os.openpty()
    with io.TextIOWrapper(io.FileIO(device, "w"), write_through=True) as terminal:
        monkeypatch.setattr(sys, "stdout", terminal)
        console = plain_console()
        os.close(controller)
        console.print("lost")
    assert console.quiet


@pytest.mark.parametrize(
    ("encoding", "cause"),
    [("utf-16-le", "UTF-16"), ("utf-16-be", "UTF-16"), ("cp1252", "0xe9")],
)
@pytest.mark.parametrize("read", [files.read_json, files.read_yaml, read_table])
def test_text_that_is_not_utf8_is_refused_with_the_cause(tmp_path, read, encoding, cause):
    (path := tmp_path / "saved.csv").write_text("a,b\n1,é" if cause == "0xe9" else "a,b", encoding)
    with pytest.raises(EsperError, match=f"not UTF-8 text: .*{cause}.* Save it as UTF-8"):
        read(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("read", [files.read_json, files.read_yaml])
def test_a_byte_order_mark_settles_the_encoding(tmp_path, read, encoding):
    (path := tmp_path / "saved").write_bytes('\ufeff{"name":\r\n "café 🌱"}'.encode(encoding))
    assert read(path) == {"name": "café 🌱"}


def test_a_gzipped_table_that_was_cut_short_is_refused_with_the_cause(tmp_path):
    (path := tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"a,b\n1,2\n" * 99)[:-12])
    with pytest.raises(EsperError, match=r"Cannot read .*a\.csv\.gz: .*ended before"):
        read_table(path)


def test_an_evaluation_is_written_before_it_is_shown(train, monkeypatch):
    run_dir = train(n_episodes=1, max_epochs=2).run_dir
    monkeypatch.setattr("esper.api.evaluate.print_comparison", lambda *_: sys.exit())
    with pytest.raises(SystemExit):
        esper.evaluate(run_dir, episodes=2, hardware={"backend": "cpu", "workers": 1}, quiet=True)
    assert json.loads((run_dir / "eval.json").read_bytes())["episodes"] == 2


def test_a_table_that_is_too_wide_loses_no_name_and_no_figure(monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    shown = terminal_in("ascii", monkeypatch)
    row = {"gain": 10, "ci": (-25, 45), "quality": 33, "params": 1e6, "train_flops": 1e12}
    policies = {"never": row, "heuristic": row | {"train_flops": 2e12}}
    behaviour = dict.fromkeys(("heuristic_agreement", "heuristic_agreement_when_acting"), 0)
    behaviour |= {"final_seeds": {"": 2}, "starting_rungs": [0, 0]}
    about = {"measure": "accuracy", "episodes": 2, "mode": "", "versus": {}, "policies": policies}
    print_comparison(about | {"behaviour": behaviour}, plain_console())
    assert all(part in shown() for part in ("|heuristic ", "+45.00]", "2.00x", "2,000.00"))


def test_a_file_name_that_is_no_utf8_survives_json(tmp_path):
    files.write_json(tmp_path / "config.json", {"path": "caf\udce9"})
    assert files.read_json(tmp_path / "config.json") == {"path": "caf\udce9"}


def test_the_resume_command_suits_the_shell(monkeypatch):
    folder = Path("my runs/a=1&b")
    assert shlex.split(resume_command(folder)) == ["esper-train", f"resume={folder}"]
    monkeypatch.setattr("esper.errors.sys", SimpleNamespace(platform="win32"))
    assert resume_command(folder) == f'esper-train "resume={folder}"'
