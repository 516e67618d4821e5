"""This module streams text files as documents, each of which stays whole in one split."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TextIO

import ijson

from esper.errors import ConfigError
from esper.files import stream_text
from esper.tasks.split_names import splits_in_column

END = "<|endoftext|>"
FIELDS = ("text", "story", "content")
CHUNK = 1 << 20  # characters
PASSAGE = 4000  # the longest document that is cut out of unmarked text
MANY_FILES, SHORT_FILE = 10, 50_000  # among so many files, one this short is one document

Marked = tuple[str, str]  # a document, and the split that its JSON record asks for, else "train"


def read_documents(paths: Sequence[Path]) -> Iterator[str]:
    """Yield the documents in text, JSON Lines or JSON files."""
    return (document for document, _ in read_marked(paths))


def read_marked(paths: Sequence[Path]) -> Iterator[Marked]:
    """Yield each document with the split that its JSON record names, or else "train"."""
    for path in paths:
        with stream_text(path) as file:
            if path.suffix.lower() == ".jsonl":
                found = _json_lines(file, path)
            elif path.suffix.lower() == ".json":
                found = _json_list(file, path)
            else:
                found = zip(_plain(file, len(paths) >= MANY_FILES), repeat("train"))
            yield from ((text.strip(), split) for text, split in found if text.strip())


def _plain(file: TextIO, one_of_many: bool) -> Iterator[str]:
    """Split a plain text file into documents, at end markers, blank lines or line ends."""
    pending = file.read(CHUNK)
    if END in pending or (one_of_many and len(pending) <= SHORT_FILE):
        separator, longest = re.escape(END), CHUNK
    else:
        blank_line = r"\n[ \t]*\n"
        separator, longest = blank_line if re.search(blank_line, pending.strip()) else "\n", PASSAGE
    while pending:
        pieces, more = re.split(separator, pending), file.read(CHUNK)
        unfinished = pieces.pop() if more and len(pieces[-1]) <= CHUNK else ""
        pending = unfinished + more
        for piece in pieces:
            yield from (piece[at : at + longest] for at in range(0, len(piece), longest))


def _json_lines(file: TextIO, path: Path) -> Iterator[Marked]:
    for number, line in enumerate(file, start=1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError) as error:
                reason = getattr(error, "msg", "it cannot be parsed")
                raise ConfigError(f"{path}, line {number} is no JSON: {reason}.") from None
            yield _text_of(record, f"{path}, line {number}"), _split_of(record, path)


def _json_list(file: TextIO, path: Path) -> Iterator[Marked]:
    as_utf8 = SimpleNamespace(read=lambda size: file.read(size).encode())
    try:
        for number, record in enumerate(ijson.items(as_utf8, "item"), start=1):
            yield _text_of(record, f"{path}, entry {number}"), _split_of(record, path)
    except ijson.JSONError:
        raise ConfigError(f"{path} is cut short, or is no JSON list of stories.") from None


def _split_of(record: Any, path: Path) -> str:
    value = record.get("split") if isinstance(record, dict) else None
    splits = splits_in_column("split", [value], path) if isinstance(value, str) else None
    return splits[str(value)] if splits else "train"


def _text_of(record: Any, where: str) -> str:
    candidates = [record.get(name) for name in FIELDS] if isinstance(record, dict) else [record]
    for text in candidates:
        if isinstance(text, str):  # JSON can hold half of a character, and a tokenizer cannot
            return re.sub(r"\r\n?", "\n", text).encode(errors="replace").decode()
    has = f"; it has {', '.join(record)}" if isinstance(record, dict) and record else ""
    raise ConfigError(f"{where} needs a string under one of {', '.join(FIELDS)}{has}.")
