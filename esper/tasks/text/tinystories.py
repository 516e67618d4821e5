"""This module finds TinyStories' files on disk, and downloads them if they are absent."""

from pathlib import Path

from filelock import FileLock

from esper.errors import EsperError, note
from esper.files import visible_files

REPOSITORY = "roneneldan/TinyStories"
DOWNLOADS = ("TinyStories-train.txt", "TinyStories-valid.txt")


def find_tinystories(data: Path) -> list[Path]:
    """Return the text and JSON files in `tinystories/`, after downloading them if needed."""
    folder = data / "tinystories"
    if not _stories_in(folder):
        _download(folder)
    return _stories_in(folder)


def _stories_in(folder: Path) -> list[Path]:
    return [p for p in visible_files(folder) if p.suffix.lower() in (".txt", ".json", ".jsonl")]


def _download(folder: Path) -> None:
    import huggingface_hub as hub  # slow to import

    # Hidden until both are whole, so that an interrupted try is never taken for the set.
    staging = folder / ".download"
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if _stories_in(folder):  # another job of a sweep was first
                return
            urls = (hub.hf_hub_url(REPOSITORY, name, repo_type="dataset") for name in DOWNLOADS)
            size = sum(hub.get_hf_file_metadata(url).size or 0 for url in urls)
            note(f"Downloading TinyStories ({size / 1e6:,.1f} MB) to {folder}")
            for name in DOWNLOADS:
                hub.hf_hub_download(REPOSITORY, name, repo_type="dataset", local_dir=staging)
            for name in DOWNLOADS:
                (staging / name).replace(folder / name)
    except Exception as error:  # the hub's errors are those of whichever HTTP library it uses
        cause = str(error).strip().partition("\n")[0]
        raise EsperError(
            f"TinyStories is not in {folder}, and downloading it there failed ({cause}).\n"
            f"Put {DOWNLOADS[0]} from the Hugging Face data set {REPOSITORY} in that folder, "
            "or point task.data_dir or ESPER_DATA at a folder that has tinystories/."
        ) from None
