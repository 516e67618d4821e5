import itertools
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import esper
from tests.support import marked, stories, tiny_config

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Tokens are cached there. Hugging Face's models stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(usual / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "stories.txt"
    path.write_text(marked(stories()), "utf-8")
    return path


@pytest.fixture
def train(tmp_path):
    """Train a tiny config with some changes, in a new folder each time."""
    folders = (tmp_path / f"run-{number}" for number in itertools.count())
    return lambda **changes: esper.train(tiny_config(**changes), run_dir=next(folders), quiet=True)


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Call a command's `main` in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name in ("HYDRA_FULL_ERROR", "ESPER_SWEEP_PID", "ESPER_SWEEP_JOBS"):
        monkeypatch.setenv(name, str(os.getpid()))  # the commands set these; this undoes it

    def call(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["esper", *map(str, arguments)])
        main()

    return call
