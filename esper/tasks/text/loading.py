"""From settings to a text task."""

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from esper.config import TaskConfig
from esper.errors import ConfigError
from esper.files import visible_files
from esper.leyline.measures import Measure
from esper.tasks.folders import SPLIT_NAMES, data_folder, split_named_in, users_path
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
    files: dict[str, list[Path]] = {}
    for file in found:
        if file.suffix.lower() in suffixes:
            top = Path(*file.relative_to(path).parts[:1]).stem  # train.txt, or a folder train/
            files.setdefault(SPLIT_NAMES.get(top.lower(), "train"), []).append(file)
    if not files:
        raise ConfigError(f"{path} is no .txt or .jsonl file, and no folder that has one.")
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
