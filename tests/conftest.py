import gc
import itertools
import os
import signal
import sys
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from sklearn import datasets

import esper
from esper.config.registry import REGISTRIES
from esper.evaluation import plain
from esper.nissa.figures import new_figure
from tests.support import marked, stories, tiny_config
from tests.tasks.digits_mix import DigitsMix

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_configure():
    # A shell starts a background job with Ctrl-C ignored, and some tests press it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # for the tests that load it themselves
    search_path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))


def pytest_collection_finish():
    gc.freeze()  # so that no collection searches the libraries again


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """Tokens are cached there. Models, built kernels and the list of fonts stay where they are."""
    with pytest.MonkeyPatch.context() as patch:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
        patch.setenv("HF_HOME", os.environ.get("HF_HOME") or str(usual / "huggingface"))
        patch.setenv("XDG_CACHE_HOME", str(own := tmp_path_factory.mktemp("cache")))
        (own / "esper").mkdir()
        for name in ("esper/kernels", "matplotlib"):
            (usual / name).mkdir(parents=True, exist_ok=True)
            (own / name).symlink_to(usual / name)
        yield


@pytest.fixture(autouse=True, scope="session")
def _digits_parsed_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets, "load_digits", cache(datasets.load_digits))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _forgetting_parts():
    yield
    for registry in REGISTRIES:
        registry.clear()


@pytest.fixture(autouse=True)
def _blank_pictures(request, monkeypatch):
    """TensorBoard's picture is a third of a tiny run, so only the dashboards' tests draw it."""
    if request.path.parent.name != "nissa":
        monkeypatch.setattr("esper.nissa.tensorboard.draw_timeline", lambda *_: new_figure(1, 1))


@pytest.fixture(autouse=True)
def _few_plain_hosts(monkeypatch):
    """The whole grid would be most of a tiny evaluation."""
    monkeypatch.setattr(plain, "GRID", plain.GRID[::7])


@pytest.fixture(autouse=True)
def _untuned_baselines(request, monkeypatch):
    """Tuning would be most of a tiny evaluation, so only its own tests do it."""
    if request.path.name != "test_tuning.py":
        monkeypatch.setattr("esper.api.evaluate._tune", lambda *_: None)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "stories.txt"
    path.write_text(marked(stories()), "utf-8")
    return path


@pytest.fixture
def varied_digits(monkeypatch):
    """Let `vary_hosts` draw its hosts for the digits."""
    monkeypatch.setattr("esper.simic.scenario._VARIED_TASK", "digits")
    monkeypatch.setattr("esper.simic.scenario.mix_of", DigitsMix)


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
