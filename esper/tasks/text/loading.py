"""From settings to a text task."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from esper.config import TaskConfig
from esper.errors import ConfigError
from esper.files import visible_files
from esper.leyline.measures import Measure
from esper.tasks.folders import data_folder, note_left_out, split_named_in, splits_among, users_path
from esper.tasks.objective import Objective
from esper.tasks.text.corpus import SPLITS, TOKEN, TOKENIZER_FILE, document_counts, tokenized
from esper.tasks.text.task import TextTask
from esper.tasks.text.tinystories import find_tinystories
from esper.tasks.text.windows import Tokens, Windows

MOST_VALIDATION, MOST_TEST = 512, 8192  # windows


def tinystories(config: TaskConfig) -> TextTask:
    files: dict[str, list[Path]] = {}
    for path in find_tinystories(data_folder(config.data_dir)):
        # Results on TinyStories are given on its "valid" file, so no choice may depend on that.
        is_test = split_named_in(path.name) in ("validation", "test")
        files.setdefault("test" if is_test else "train", []).append(path)
    return _text_task(config, files)


def users_text(config: TaskConfig) -> TextTask:
    path = users_path(config.path, "text")
    found: Sequence[Path] = visible_files(path) if path.is_dir() else [path]
    suffixes = (".txt", ".jsonl") if path.is_dir() else (".txt", ".jsonl", ".json")
    texts = [file for file in found if file.suffix.lower() in suffixes]
    names = {file: (*file.relative_to(path).parts[:-1], file.stem) for file in texts}
    splits = splits_among(name for each in names.values() for name in each)
    files: dict[str, list[Path]] = {}
    for file in texts:  # the outermost name counts
        split = next((splits[name] for name in names[file] if name in splits), "train")
        files.setdefault(split, []).append(file)
    if not files:
        raise ConfigError(f"{path} is no .txt or .jsonl file, and no folder that has one.")
    note_left_out([file for file in found if file not in names], "no .txt or .jsonl file")
    return _text_task(config, files)


def _text_task(config: TaskConfig, files: dict[str, list[Path]]) -> TextTask:
    if "train" not in files:
        files = {"train": [path for paths in files.values() for path in paths]}
    folder = tokenized(files, config.vocab_size)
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
        summary=f"{', '.join(counts)}; a vocabulary of {tokenizer.get_vocab_size():,}",
        train=windows[0],
        validation=windows[1],
        test=windows[2],
        tokenizer=tokenizer,
    )
