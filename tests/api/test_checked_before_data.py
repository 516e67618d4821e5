"""A mistake in the settings is refused before any data is read, which may mean a download."""

import shutil

import pytest
import torch

import esper
from esper.errors import EsperError
from esper.tasks import registry
from tests.support import tiny_config

HARDWARE = [
    ({"devices": ["tpu"]}, "'tpu' is no device"),
    ({"backend": "cpu", "devices": ["cpu", "cpu"]}, "each device once"),
    ({"backend": "cpu", "address": "auto"}, "needs hardware=ray"),
    ({"backend": "cpu", "kernels": "fused", "amp": True}, "cannot be combined with hardware.amp"),
]
OWN_HOST = {"_target_": "tests.support.UsersNet", "channels": None, "kernels": None, "pools": None}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return esper.train(tiny_config(), run_dir=tmp_path_factory.mktemp("run"), quiet=True).run_dir


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture(autouse=True)
def _no_data(finished, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(registry.BUILT_IN, "digits", lambda _: pytest.fail("It read the data."))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *(({"hardware": hardware}, message) for hardware, message in HARDWARE),
        ({"rewards": {"family": "absent"}}, "rewards.family must be one of"),
        ({"policy": {"name": "absent"}}, "policy.name must be one of"),
        ({"learner": {"name": "absent"}}, "learner.name must be one of"),
        ({"features": {"names": ["absent"]}}, "features.names must be one of"),
        ({"callbacks": {"names": ["absent"]}}, "callbacks.names must be one of"),
        ({"blueprints": {"kwargs": {"absent": {"eps": 1}}}}, "blueprints.kwargs must be one of"),
        ({"blueprints": {"kwargs": {"grid_dense": {"eps": 1}}}}, "grid_dense is built in"),
        ({"trainer": {"_target_": "absent.Trainer"}}, "Cannot import trainer"),
        ({"policy": {"network": {"_target_": "absent.Net"}}}, "Cannot import policy.network"),
        ({"task": {"host": OWN_HOST | {"_target_": "absent.Net"}}}, "Cannot import task.host"),
        ({"task": {"host": OWN_HOST}, "vary_hosts": True}, "vary_hosts draws built-in hosts"),
        ({"policy": {"name": "scripted", "recipe": "absent.yaml"}}, "absent.yaml"),
        ({"policy": {"init_from": "absent"}}, "There is no .*policy.pt"),
    ],
)
def test_a_new_run_checks_its_settings_first(changes, message, tmp_path):
    with pytest.raises(EsperError, match=message):
        esper.train(tiny_config(**changes), quiet=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_a_missing_gpu_is_noticed_first():
    with pytest.raises(EsperError, match="finds none"):
        esper.train(tiny_config(hardware={"backend": "cuda"}), quiet=True)


def test_a_new_run_checks_its_arguments_first(run):
    for arguments, message in [
        ({"run_dir": run}, "already holds a run"),
        ({"run_dir": run / "config.json" / "below"}, "Cannot use"),
        ({"callbacks": ["stop"]}, "callbacks must be a list of functions"),
    ]:
        with pytest.raises(EsperError, match=message):
            esper.train(tiny_config(), quiet=True, **arguments)


@pytest.mark.parametrize("call", [esper.resume, esper.evaluate])
@pytest.mark.parametrize(("hardware", "message"), HARDWARE)
def test_a_stored_run_checks_the_hardware_first(run, call, hardware, message):
    with pytest.raises(EsperError, match=message):
        call(run, hardware=hardware, quiet=True)


def test_a_resume_checks_its_rounds_and_checkpoints_first(run):
    with pytest.raises(EsperError, match="rounds must be at least 2"):
        esper.resume(run, rounds=1, quiet=True)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(EsperError, match="no checkpoint left"):
        esper.resume(run, quiet=True)


def test_an_evaluation_checks_the_recipe_and_every_runs_policy_first(run, finished):
    with pytest.raises(EsperError, match=r"absent\.yaml"):
        esper.evaluate(run, recipe="absent.yaml", quiet=True)
    (run / "policy.pt").unlink()
    with pytest.raises(EsperError, match=r"There is no .*policy\.pt"):
        esper.evaluate([finished, run], quiet=True)
