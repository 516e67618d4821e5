"""Atomic writes, also when several writers share a path."""

import os

from esper import files
from esper.files import write_atomically


def test_a_second_writer_may_finish_while_the_first_is_writing(tmp_path, monkeypatch):
    path = tmp_path / "grown.pt"

    def let_another_rank_write(_descriptor):
        monkeypatch.undo()
        write_atomically(path, b"the second rank's longer content")

    monkeypatch.setattr(files.os, "fsync", let_another_rank_write)
    write_atomically(path, b"the first rank's")
    assert path.read_bytes() == b"the first rank's" and list(tmp_path.iterdir()) == [path]


def test_only_a_partial_file_that_was_abandoned_is_removed(tmp_path):
    abandoned, in_use = tmp_path / ".esper-1.partial", tmp_path / ".esper-2.partial"
    abandoned.touch()
    in_use.touch()
    os.utime(abandoned, (0, 0))
    write_atomically(tmp_path / "result.json", b"{}")
    assert in_use.exists() and not abandoned.exists()
