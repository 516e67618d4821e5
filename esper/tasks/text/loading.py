"""This module loads TinyStories or a user's text files as a language-modelling task."""

from pathlib import Path

from tokenizers import Tokenizer

from esper.config import TaskConfig
from esper.errors import ConfigError, note
from esper.files import data_folder
from esper.leyline.measures import Measure
from esper.tasks.objective import Objective
from esper.tasks.split_names import split_named_in
from esper.tasks.splitting import files_by_split, origins, users_files
from esper.tasks.text.corpus import (
    SPLITS,
    TOKEN,
    TOKENIZER_FILE,
    document_counts,
    marked_splits,
    tokenized,
)
from esper.tasks.text.task import TextTask, checked_width
from esper.tasks.text.tinystories import find_tinystories
from esper.tasks.text.windows import Tokens, Windows

MOST_VALIDATION, MOST_TEST = 512, 8192  # windows


def tinystories(config: TaskConfig) -> TextTask:
    """Build the task of modelling TinyStories."""
    checked_width(config.host)  # before a download
    files: dict[str, list[Path]] = {}
    for path in find_tinystories(data_folder(config.data_dir)):
        # Results on TinyStories are given on its "valid" file, so no choice may depend on that.
        is_test = split_named_in(path.name) in ("validation", "test")
        files.setdefault("test" if is_test else "train", []).append(path)
    if "train" not in files:
        note("TinyStories has no training file here, so all three splits are cut from the others.")
        files = {"train": files["test"]}
    return _text_task(config, files)


def users_text(config: TaskConfig) -> TextTask:
    """Build the task of modelling a user's own text files."""
    checked_width(config.host)
    files = users_files(config, (".txt", ".jsonl"), alone=(".json",))
    return _text_task(config, files_by_split(config, files))


def _text_task(config: TaskConfig, files: dict[str, list[Path]]) -> TextTask:
    folder = tokenized(files, config.vocab_size)
    sources: dict[str, list[Path | str]] = {split: [*paths] for split, paths in files.items()}
    for split in marked_splits(folder):
        sources.setdefault(split, []).append('the lines whose "split" says so')
    documents, windows, counts = document_counts(folder), [], []
    limits = None, config.val_size or MOST_VALIDATION, MOST_TEST
    for split, most in zip(SPLITS, limits, strict=True):
        path = folder / f"{split}.tokens"
        if (tokens := path.stat().st_size // TOKEN.itemsize) <= config.context:
            raise ConfigError(
                f"There is too little text: the {split} split gets {tokens} tokens, from "
                f"{documents[split]} of {sum(documents.values())} documents, and needs over "
                f"task.context={config.context}. Add text, or lower task.context."
            )
        windows.append(Windows.over(Tokens(path), config.context, most))
        counts.append(f"{split} {documents[split]:,} documents of {tokens:,} tokens")
    tokenizer = Tokenizer.from_str((folder / TOKENIZER_FILE).read_text("utf-8"))
    return TextTask(
        config=config,
        objective=Objective(Measure.PERPLEXITY),
        summary=f"{', '.join(counts)}; a vocabulary of {tokenizer.get_vocab_size():,}"
        + origins(sources),
        train=windows[0],
        validation=windows[1],
        test=windows[2],
        tokenizer=tokenizer,
    )
