"""This module splits and tokenizes text files once, into a cache keyed by their content."""

import hashlib
import json
import tempfile
import zlib
from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from pathlib import Path

import numpy as np
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from esper.errors import ConfigError, EsperError, note
from esper.files import cache_folder
from esper.tasks.text.documents import END, read_documents, read_marked

CORPUS_FORMAT = 3
SPLITS = ("train", "validation", "test")
HELD_OUT_SHARE, MOST_HELD_OUT = 0.05, 20_000  # documents in a split that has to be cut
MOST_FOR_BPE = 100_000  # documents
ENCODED_AT_ONCE = 256
TOKENIZER_FILE, MANIFEST_FILE = "tokenizer.json", "manifest.json"
TOKEN = np.dtype("<u2")

Files = Mapping[str, Sequence[Path]]  # by split; only "train" need be there


def tokenized(files: Files, vocab_size: int) -> Path:
    """Tokenize text files unless already cached, and return the folder that holds the result."""
    folder = cache_folder() / "tokens" / _key(files, vocab_size)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if not _is_whole(folder):
                note(f"Tokenizing the text, once, into {folder}")
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    for made in _build(files, vocab_size, Path(scratch)):
                        made.replace(folder / made.name)
    except OSError as error:
        raise EsperError(
            f"Cannot keep tokens in {folder}: {error.strerror}. Set XDG_CACHE_HOME elsewhere."
        ) from None
    return folder


def document_counts(folder: Path) -> dict[str, int]:
    """Return the number of documents in each split of a tokenized corpus."""
    return dict(json.loads((folder / MANIFEST_FILE).read_bytes())["documents"])


def marked_splits(folder: Path) -> list[str]:
    """Return which of "validation" and "test" the corpus's JSON records name in a `split` field."""
    return list(json.loads((folder / MANIFEST_FILE).read_bytes())["marked"])


def _key(files: Files, vocab_size: int) -> str:
    key = hashlib.sha256(f"{CORPUS_FORMAT} {vocab_size}".encode())
    for split, path in ((name, each) for name in SPLITS for each in files.get(name, ())):
        try:
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        key.update(f"{split} {path.suffix.lower()} {content}".encode())
    return key.hexdigest()[:32]


def _is_whole(folder: Path) -> bool:
    try:
        manifest = json.loads((folder / MANIFEST_FILE).read_bytes())
        complete = manifest["documents"].keys() == set(SPLITS) and "marked" in manifest
        return bool(complete and manifest["files"] == _fingerprints(folder))
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _fingerprints(folder: Path) -> dict[str, int]:
    """Return the tokenizer's checksum and the token files' sizes, to detect a damaged cache."""
    sizes = {f"{split}.tokens": (folder / f"{split}.tokens").stat().st_size for split in SPLITS}
    return sizes | {TOKENIZER_FILE: zlib.crc32((folder / TOKENIZER_FILE).read_bytes())}


def _build(files: Files, vocab_size: int, folder: Path) -> list[Path]:
    """Train a BPE tokenizer, write it and the tokenized text to `folder`, and return the paths."""
    held_out, marked = _held_out(files)

    def documents(split: str) -> Iterator[str]:
        own = files.get(split, ())
        candidates = read_documents(own)
        if split in marked or not own:
            candidates = chain(candidates, read_documents(files["train"]))
        return (each for each in candidates if held_out.get(_content_hash(each), "train") == split)

    tokenizer = _train_bpe(islice(documents("train"), MOST_FOR_BPE), vocab_size)
    (folder / TOKENIZER_FILE).write_text(tokenizer.to_str(), "utf-8")
    counts = {s: _encode(documents(s), tokenizer, folder / f"{s}.tokens") for s in SPLITS}
    made = list(folder.iterdir())
    manifest = {"documents": counts, "marked": sorted(marked), "files": _fingerprints(folder)}
    (folder / MANIFEST_FILE).write_text(json.dumps(manifest))
    return [*made, folder / MANIFEST_FILE]


def _content_hash(document: str) -> int:
    """Hash a document, ignoring differences of spacing and case."""
    words = " ".join(document.casefold().split())
    return int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest())


def _held_out(files: Files) -> tuple[dict[int, str], set[str]]:
    """Map held-out documents' hashes to splits, and also return the splits JSON records name."""
    identities = {split: array("Q") for split in SPLITS}
    for document, split in read_marked(files["train"]):
        identities[split].append(_content_hash(document))
    marked = {split for split in SPLITS[1:] if identities[split]}
    held: dict[int, str] = {}
    for split in SPLITS[1:]:
        identities[split].extend(map(_content_hash, read_documents(files.get(split, ()))))
        held |= dict.fromkeys(identities[split], split)
    free = np.setdiff1d(np.asarray(identities["train"], np.uint64), np.fromiter(held, np.uint64))
    size = min(max(1, round(HELD_OUT_SHARE * len(free))), MOST_HELD_OUT)
    for number, split in enumerate(s for s in SPLITS[1:] if s not in marked and not files.get(s)):
        held |= dict.fromkeys(free[number * size : (number + 1) * size].tolist(), split)
    return held, marked


def _train_bpe(documents: Iterator[str], vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(documents, trainer)
    return tokenizer


def _encode(documents: Iterator[str], tokenizer: Tokenizer, path: Path) -> int:
    """Write each document's tokens and the end marker, and return how many documents there were."""
    count, end = 0, tokenizer.token_to_id(END)
    with path.open("wb") as file:
        while some := list(islice(documents, ENCODED_AT_ONCE)):
            for encoding in tokenizer.encode_batch_fast(some):
                file.write(np.array([*encoding.ids, end], TOKEN).tobytes())
            count += len(some)
    return count
