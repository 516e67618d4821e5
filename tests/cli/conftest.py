from types import SimpleNamespace

import pytest

import esper
from esper.cli.train import main
from esper.leyline.events import RanOn
from esper.runs.folder import write_result


@pytest.fixture
def jobs(command, monkeypatch):
    """The configs that a command line hands to `esper.train`. Each run is begun and no more."""
    seen = []

    def begin(config, run_dir):
        assert esper.TrainingConfig.for_digits().rounds == 40  # also inside a Hydra job
        seen.append(config)
        write_result(run_dir, config, [], RanOn("cpu", "torch"))
        return SimpleNamespace(gain=0.0)

    def run(*arguments):
        seen.clear()
        with monkeypatch.context() as patch:
            patch.setattr(esper, "train", begin)
            patch.setattr("esper.cli.train.plan_sweep", lambda *_, **__: [])
            patch.setattr("esper.cli.sweeps._raise_if_unfinished", lambda *_: None)
            command(main, *arguments)
        return list(seen)

    return run


@pytest.fixture
def composed(jobs):
    def only_job(*arguments):
        (config,) = jobs(*arguments)
        return config

    return only_job
