import json
import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from esper import ConfigError
from esper.tasks.registry import load_task
from esper.tasks.text import corpus as corpora
from esper.tasks.text import documents, windows
from esper.tasks.text.documents import END, read_documents
from tests.support import marked, stories, text_task, tiny_config


def load(path, **changes):
    return load_task(tiny_config(task=text_task(path, **changes)).task)


def splits_of(task):
    """The documents in each split, decoded from its tokens."""
    tokens = (split.tokens.ids.tolist() for split in (task.train, task.validation, task.test))
    return [task.tokenizer.decode(ids, False).split(END)[:-1] for ids in tokens]


def test_splits_fall_between_stories_and_copies_stay_together(tmp_path):
    copies = [story.upper().replace("\n\n", " ") for story in stories()]
    (tmp_path / "twice.txt").write_text(marked(stories() + copies), "utf-8")
    splits = splits_of(load(tmp_path / "twice.txt"))
    assert [len(split) for split in splits] == [108, 6, 6]
    assert sorted(story for split in splits for story in split) == sorted(stories() + copies)
    assert sum(len({story.split()[1] for story in split}) for split in splits) == 60


@pytest.mark.parametrize("name", ["{}.txt", "ptb.{}.txt", "data/{}.txt", "{}/the_test.txt"])
def test_the_tokenizer_learns_from_the_training_split_alone(tmp_path, name, capsys):
    for split, others in (("train", stories()), ("test", [])):
        (path := tmp_path / name.format(split)).parent.mkdir(exist_ok=True)
        path.write_text(marked([*others, "qqzz " * 500]), "utf-8")
    (tmp_path / "README.md").touch()
    task = load(tmp_path)
    assert "README.md" in capsys.readouterr().err
    assert splits_of(task)[2] == [("qqzz " * 500).strip()]
    assert not any("qq" in token or "zz" in token for token in task.tokenizer.get_vocab())


@pytest.mark.parametrize("suffix", [".TXT", ".jsonl", ".json"])
def test_a_file_as_people_save_it_gives_the_same_tokens(tmp_path, corpus, suffix):
    records = [{"story": story} for story in stories()]
    content = {
        ".TXT": marked(stories()),
        ".jsonl": "\n\n".join(json.dumps(record, ensure_ascii=False) for record in records),
        ".json": json.dumps(records, indent=1, ensure_ascii=False),
    }
    (path := tmp_path / f"saved{suffix}").write_text(content[suffix], "utf-8-sig", newline="\r\n")
    assert np.array_equal(load(path).train.tokens.ids, load(corpus).train.tokens.ids)


def test_text_without_markers_is_split_at_files_paragraphs_or_lines(tmp_path):
    paths = [tmp_path / f"{number}.txt" for number in range(10)]
    for path, story in zip(paths, stories(), strict=False):
        path.write_text(story, "utf-8")
    assert list(read_documents(paths)) == stories(10)
    assert list(read_documents(paths[:1])) == stories(1)[0].split("\n\n")
    paths[0].write_text("one\ntwo\n" + "x" * 4001)
    assert list(read_documents(paths[:1])) == ["one", "two", "x" * 4000, "x"]


@pytest.mark.parametrize("suffix", [".txt", ".json"])
def test_a_file_is_never_read_whole(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(documents, "CHUNK", 1000)
    many, path = stories() * 500, tmp_path / f"large{suffix}"
    path.write_text(marked(many) if suffix == ".txt" else json.dumps(many), "utf-8")
    tracemalloc.start()
    try:
        assert all(a == b for a, b in zip(read_documents([path]), many, strict=True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4


def test_the_cache_goes_by_content_and_mends_itself(tmp_path, corpus, capsys):
    folder = corpora.tokenized({"train": [corpus]}, 280)
    (moved := tmp_path / "moved.txt").write_bytes(corpus.read_bytes())
    capsys.readouterr()
    assert corpora.tokenized({"train": [moved]}, 280) == folder and not capsys.readouterr().err
    assert corpora.tokenized({"train": [moved]}, 281) != folder
    whole = (folder / "test.tokens").read_bytes()
    (folder / "test.tokens").write_bytes(whole[:10])
    assert (corpora.tokenized({"train": [moved]}, 280) / "test.tokens").read_bytes() == whole
    moved.write_bytes(corpus.read_bytes().replace(b"cat", b"bat"))
    assert corpora.tokenized({"train": [moved]}, 280) != folder


def test_tokens_are_mapped_and_a_large_file_is_not_sent_to_workers(corpus, monkeypatch):
    tokens = load(corpus).train.tokens
    assert isinstance(tokens.ids, np.memmap)
    monkeypatch.setattr(windows, "SENT_WHOLE", 10)
    sent = pickle.dumps(tokens)
    assert len(sent) < tokens.ids.nbytes / 4 and np.array_equal(pickle.loads(sent).ids, tokens.ids)


def test_each_target_is_the_next_token(corpus):
    task = load(corpus)
    text = task.train.tokens.ids.astype(np.int64).tobytes()
    for inputs, targets in next(task.steps(0)):
        assert inputs.shape == (4, 8) and torch.equal(inputs[:, 1:], targets[:, :-1])
        assert torch.cat([inputs[0], targets[0, -1:]]).numpy().tobytes() in text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"", "too little text"),
        ("a.txt", b"Just one line.", "too little text"),
        ("a.txt", "café".encode("cp1252"), "a.txt is not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2 is no JSON"),
        ("a.jsonl", b'{"body": "a"}', "line 1 needs a string under one of text.*has body"),
        ("a.json", b'[{"story": "a"}, {"sto', "a.json is cut short"),
        ("a.pdf", b"", "is no .txt or .jsonl"),
    ],
)
def test_bad_text_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        load(tmp_path / name)
