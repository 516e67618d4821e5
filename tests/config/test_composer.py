"""Esper's configs beside a user's own Hydra."""

import pytest

from esper import TrainingConfig
from tests.support import run_python

NOTEBOOK = """
import sys
import hydra

with hydra.initialize_config_module("esper.conf", version_base="1.3"):
    composed = hydra.compose("config", ["preset=digits", "rounds=2", "ppo.lr=${task.lr}"])
    with_hydra = hydra.compose("config", ["preset=digits"], return_hydra_config=True)

from esper import TrainingConfig

expected = TrainingConfig.for_digits()
assert TrainingConfig.from_dict(with_hydra) == expected
expected.rounds, expected.ppo.lr = 2, expected.task.lr
assert TrainingConfig.from_dict(composed) == expected
assert "torch" not in sys.modules
"""

OWN_HYDRA = """
import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from esper import TrainingConfig

store = ConfigStore.instance()
store.store("config", {"mine": 1})
store.store("digits", {"lr": 9}, group="task")
with hydra.initialize(None, job_name="mine", version_base="1.2"):
    theirs, stored = GlobalHydra.instance().hydra, store.list("")
    config = TrainingConfig.for_digits()
    assert (config.rounds, config.task.dataset, config.task.lr) == (40, "digits", 0.1)
    assert GlobalHydra.instance().hydra is theirs
    assert [name for name in store.list("") if not name.startswith("esper_")] == stored
    after = hydra.compose("config", return_hydra_config=True)
    assert (after.mine, after.hydra.job.name) == (1, "mine")
    assert after.hydra.runtime.version_base == "1.2"
"""

WITHOUT_HYDRA = """
import sys
from esper.config import GrowConfig, TrainingConfig

GrowConfig()
assert TrainingConfig.from_dict(TrainingConfig(n_envs=2).to_dict()).envs == 2
assert not {"hydra", "omegaconf"} & sys.modules.keys()
"""


def test_the_settings_load_without_hydra():
    finished = run_python("-c", WITHOUT_HYDRA)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("program", [NOTEBOOK, OWN_HYDRA], ids=["notebook", "own_hydra"])
def test_a_program_composes(program, tmp_path):
    finished = run_python("-W", "error::UserWarning", "-c", program, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert not list(tmp_path.iterdir())


def test_a_preset_is_composed_once_and_every_caller_gets_a_copy(monkeypatch):
    first = TrainingConfig.for_digits()
    monkeypatch.delattr("esper.config.composer.compose")
    first.task.host.channels.append(1)
    assert TrainingConfig.for_digits().task.host.channels == [24, 48, 48]
