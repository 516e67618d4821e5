import os
import signal

import psutil
import pytest
import torch

from esper import EsperError
from esper.config import HardwareConfig
from esper.seeding import RngSeeds
from esper.tamiyo.baselines import NeverTamiyo
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from esper.workers.placement import Placement
from esper.workers.pool import open_pool
from tests.support import run_python, saved_weights, tiny_scenario, untimed

ONE_PROCESS_EACH = Placement(("cpu:0", "cpu:1"), workers=1, envs=2)


@pytest.mark.slow
@pytest.mark.parametrize("hardware", [{"workers": 3}, {"devices": ["cpu:0", "cpu:1"]}])
def test_the_history_is_the_same_for_any_workers_and_devices(train, hardware):
    shape = {"n_episodes": 3, "n_envs": 5, "group_size": 3}
    alone, spread = train(**shape), train(**shape, hardware=hardware)
    assert untimed(spread.history) == untimed(alone.history)
    assert torch.equal(saved_weights(spread.run_dir), saved_weights(alone.run_dir))
    assert not psutil.Process().children()


@pytest.mark.slow
def test_a_dead_worker_is_replaced_and_an_error_in_an_episode_comes_back(tmp_path):
    marker = tmp_path / "died"

    def die_once(seed):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return NeverTamiyo()

    scenario, warnings = tiny_scenario(), []
    with open_pool(
        scenario.setup, scenario.config.hardware, ONE_PROCESS_EACH, warnings.append
    ) as pool:
        revived = pool.submit([EpisodeSpec(RngSeeds(1, 1), die_once)], "cpu:0")
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            pool.submit([EpisodeSpec(RngSeeds(1, 1), lambda seed: 1 / 0)], "cpu:1")()
        assert revived() == run_episodes(scenario.setup, [EpisodeSpec(RngSeeds(1, 1), NeverTamiyo)])
    assert len(warnings) == 1 and "run again" in warnings[0]


@pytest.mark.slow
def test_repeated_deaths_stop_the_run_with_the_cause():
    with (
        open_pool(tiny_scenario().setup, HardwareConfig(), ONE_PROCESS_EACH, print) as pool,
        pytest.raises(EsperError, match=r"lost 3 times.*code 7"),
    ):
        pool.submit([EpisodeSpec(RngSeeds(1, 1), lambda seed: os._exit(7))], "cpu:0")()


@pytest.mark.slow
def test_a_plain_script_can_use_workers_and_a_blueprint_of_its_own(tmp_path):
    (tmp_path / "mine.py").write_text(
        """
import esper
from torch import nn

@esper.BlueprintRegistry.register("prelu")
class Bend(nn.PReLU):
    pass

config = esper.TrainingConfig.for_digits_seeds()
config.n_episodes, config.max_epochs, config.hardware.workers = 1, 10, 2
config.policy.name, config.policy.heuristic.blueprints = "heuristic", ["prelu"]
esper.train(config)
"""
    )
    finished = run_python("mine.py", cwd=tmp_path)
    assert "grew prelu@" in finished.stdout, finished.stderr
