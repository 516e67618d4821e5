"""Both trackers for real: wandb offline, and MLflow on a local store."""

import json
import os
import struct
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import pytest

import esper
from esper.nissa import loggers
from tests.support import tiny_config

SHORT = {"max_epochs": 2}
GAIN = "1_result/1_gain"


@pytest.fixture(autouse=True)
def _nothing_dials_out(monkeypatch, tmp_path):
    for name, value in {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        **{f"WANDB__DISABLE_{each}": "true" for each in ("STATS", "META", "MACHINE_INFO")},
        **{f"WANDB_{each}_DIR": str(tmp_path / "wandb") for each in ("CONFIG", "CACHE", "DATA")},
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path / 'mlflow.db'}",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("WANDB_DIR", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("esper.nissa.tensorboard._add_sample_episode", lambda *_: None)


class Breaking:
    """A tracker that fails in the call that `fault` names."""

    id, fault = "id", ""

    def __init__(self, *_):
        self._meet("start")

    def log(self, *_):
        self._meet("log")

    def end(self, finished):
        self._meet("end")

    def _meet(self, call):
        if call == self.fault:
            raise ConnectionError(f"no {call}")


@pytest.mark.parametrize("fault", ["start", "log", "end"])
def test_a_logger_that_fails_is_named_once_and_the_run_goes_on(monkeypatch, capsys, fault):
    monkeypatch.setitem(loggers.TRACKERS, "wandb", f"{__name__}:Breaking")
    monkeypatch.setattr(Breaking, "fault", fault)
    assert len(esper.train(tiny_config(**SHORT, logger="wandb")).history) == 2
    assert capsys.readouterr().out.count(f"without logger=wandb. ConnectionError: no {fault}") == 1


def test_telemetry_is_off_unless_the_user_turns_it_on(monkeypatch):
    monkeypatch.setitem(loggers.TRACKERS, "wandb", f"{__name__}:Breaking")
    monkeypatch.delenv("WANDB_ERROR_REPORTING")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "1")
    esper.train(tiny_config(**SHORT, n_episodes=1, logger="wandb"), quiet=True)
    assert os.environ["WANDB_ERROR_REPORTING"] == "false"
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "1"


def test_a_missing_extra_gets_its_install_command(monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "esper.integrations.mlflow", raising=False)
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert esper.train(tiny_config(**SHORT, n_episodes=1, logger="mlflow")).history
    assert 'pip install ".[mlflow]"' in capsys.readouterr().out


def wandb_records(path):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece has a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at < len(data):
        size, kind = struct.unpack_from("<HB", data, at + 4)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):  # a whole record, or the end of one
            yield Record.FromString(pieces)
            pieces = b""


@pytest.mark.slow
def test_wandb_gets_the_settings_and_each_round_under_one_id(capsys):
    import wandb

    try:
        run_dir = esper.train(tiny_config(**SHORT, logger="wandb")).run_dir
        history = esper.resume(run_dir, rounds=3).history
    finally:
        wandb.teardown()
    assert "without logger" not in capsys.readouterr().out
    files = sorted(run_dir.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{Path(run_dir, '.wandb_run').read_text()}.wandb"}
    records = [record for file in files for record in wandb_records(file)]
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in each.history.item}
        for each in records
        if each.HasField("history")
    ]
    assert [(row["round"], row[GAIN]) for row in rows] == [(r.round, r.gain) for r in history]
    settings = {item.key: item.value_json for each in records for item in each.config.update}
    assert settings["task.dataset"] == '"digits"'
    assert [each.exit.exit_code for each in records if each.HasField("exit")] == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("call", ["start", "log", "tag", "end"])
def test_an_mlflow_server_that_is_down_is_soon_given_up(monkeypatch, tmp_path, call):
    from mlflow import MlflowException

    from esper.integrations.mlflow import MlflowRun

    requests, waits, is_down = [], [], call == "start"
    monkeypatch.setattr("urllib3.util.retry.time", SimpleNamespace(sleep=waits.append))

    class Unavailable(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers["Content-Length"] or 0))
            requests.extend([self.path] * is_down)
            self.send_response(503 if is_down else 200)
            self.send_header("Retry-After", "600")
            self.end_headers()
            self.wfile.write(b"" if is_down else b"{}")

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Unavailable) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        with pytest.raises(MlflowException, match="503"):
            run, is_down = MlflowRun(tmp_path, {}, "earlier"), True
            getattr(run, call)(*{"log": (1, {"a": 1}), "tag": ("a", "b"), "end": (True,)}[call])
        server.shutdown()
    assert max(map(requests.count, requests)) == 2 and not waits
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ


@pytest.mark.slow
def test_mlflow_gets_one_run_across_a_resume_and_hears_of_a_failure():
    from mlflow import MlflowClient

    run_dir = esper.train(tiny_config(**SHORT, logger="mlflow"), quiet=True).run_dir
    history = esper.resume(run_dir, rounds=3, quiet=True).history
    with pytest.raises(esper.EsperError):
        esper.train(tiny_config(logger="mlflow", task={"lr": 1e5}), quiet=True)
    client = MlflowClient()
    failed, run = client.search_runs([client.get_experiment_by_name("esper").experiment_id])
    assert (run.info.status, failed.info.status) == ("FINISHED", "FAILED")
    assert run.info.run_name == run_dir.name and run.data.params["task.dataset"] == "digits"
    logged = client.get_metric_history(run.info.run_id, GAIN)
    assert [(m.step, m.value) for m in logged] == [(r.round, r.gain) for r in history]
