import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from esper import EsperError
from esper.tasks.registry import load_task
from tests.support import marked, stories, text_task, tiny_config
from tests.tasks.test_text import splits_of

PREFIX = "/datasets/roneneldan/TinyStories/resolve/main/"


def load(folder):
    return load_task(tiny_config(task=text_task(None, dataset="tinystories", data_dir=folder)).task)


@pytest.fixture
def hub(monkeypatch, capsys):
    """The hub's file service, on loopback. It notes what was printed before each download."""

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            content = files.get(self.path.removeprefix(PREFIX))
            self.send_response(404 if content is None else 200)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", f'"{hashlib.sha1(content or b"").hexdigest()}"')
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            return content or b""

        def do_GET(self):
            if self.path.startswith(PREFIX):
                printed.append(capsys.readouterr().err)
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    printed, padding = [], " " * 300_000
    files = {
        "TinyStories-train.txt": (marked(stories()) + padding).encode(),
        "TinyStories-valid.txt": marked(stories(5)).encode(),
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name in ("HUGGINGFACE_CO_URL_TEMPLATE", "ENDPOINT"):  # set when it was imported
            local = getattr(constants, name).replace(constants.ENDPOINT, endpoint)
            monkeypatch.setattr(constants, name, local)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield files, printed
        server.shutdown()


def test_it_says_the_size_then_downloads_once_and_tests_on_the_official_file(tmp_path, hub):
    train, validation, test = splits_of(load(tmp_path))
    assert "Downloading TinyStories (0.3 MB)" in hub[1][0]
    assert test == stories(5) and sorted(train + validation) == sorted(stories()[5:])
    load(tmp_path)
    assert len(hub[1]) == 2


def test_a_failed_download_says_what_to_do_and_leaves_no_half_of_the_set(tmp_path, hub):
    valid = hub[0].pop("TinyStories-valid.txt")
    with pytest.raises(EsperError, match=r"(?s)downloading it there failed.*ESPER_DATA"):
        load(tmp_path)
    hub[0]["TinyStories-valid.txt"] = valid
    assert splits_of(load(tmp_path))[2] == stories(5)


def test_json_shards_are_read(tmp_path, hub):
    (shards := tmp_path / "tinystories/TinyStories_all_data").mkdir(parents=True)
    for number in range(2):
        entries = [{"story": f"\n{s}", "instruction": {"words": []}} for s in stories()[number::2]]
        (shards / f"data0{number}.json").write_text(json.dumps(entries))
    assert sorted(s for split in splits_of(load(tmp_path)) for s in split) == sorted(stories())
    assert not hub[1]
