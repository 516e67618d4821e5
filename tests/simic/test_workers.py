import os
import signal
import subprocess
import sys

import psutil
import pytest
import torch

from esper import EsperError
from esper.simic.environment import EpisodeSpec
from esper.simic.episodes import run_episodes
from esper.simic.hardware import Placement
from esper.simic.workers.pool import open_pool
from esper.tamiyo.policy import NeverTamiyo
from tests.support import TINY_ARGUMENTS, run_python, saved_weights, tiny_world, untimed

ONE_PROCESS_EACH = Placement(("cpu:0", "cpu:1"), workers=1, envs=2)


@pytest.mark.parametrize(
    "hardware", [{"workers": 3}, {"workers": None, "devices": ["cpu:0", "cpu:1"]}]
)
def test_the_history_is_the_same_for_any_workers_and_devices(train, hardware):
    shape = {"n_episodes": 3, "n_envs": 5, "group_size": 3}
    alone, spread = train(**shape), train(**shape, hardware=hardware)
    assert untimed(spread.history) == untimed(alone.history)
    assert torch.equal(saved_weights(spread.run_dir), saved_weights(alone.run_dir))
    assert not psutil.Process().children()


def test_a_dead_worker_is_replaced_and_an_error_in_an_episode_comes_back(tmp_path):
    marker = tmp_path / "died"

    def die_once(seed):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return NeverTamiyo()

    world, warnings = tiny_world(), []
    with open_pool(world, ONE_PROCESS_EACH, warnings.append) as pool:
        revived = pool.submit([EpisodeSpec(1, 1, die_once)], "cpu:0")
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            pool.submit([EpisodeSpec(1, 1, lambda seed: 1 / 0)], "cpu:1")()
        assert revived() == run_episodes(world, [EpisodeSpec(1, 1, NeverTamiyo)])
    assert len(warnings) == 1 and "run again" in warnings[0]


@pytest.mark.slow
def test_repeated_deaths_stop_the_run_with_the_cause():
    with (
        open_pool(tiny_world(), ONE_PROCESS_EACH, print) as pool,
        pytest.raises(EsperError, match=r"lost 3 times.*code 7"),
    ):
        pool.submit([EpisodeSpec(1, 1, lambda seed: os._exit(7))], "cpu:0")()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_parent(tmp_path, stop):
    arguments = [*TINY_ARGUMENTS, "hardware.workers=2", "rounds=1000"]
    with subprocess.Popen(
        [sys.executable, "-m", "esper.cli.train", *arguments],
        cwd=tmp_path,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell leaves Ctrl-C ignored in what it starts in the background.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as parent:
        next(line for line in parent.stdout if line.startswith("round"))
        workers = psutil.Process(parent.pid).children()
        parent.send_signal(stop)
        errors = parent.communicate(timeout=60)[1]  # returns once the workers' stderr closes too
    assert len(workers) == 2 and "Traceback" not in errors
    assert parent.returncode == (130 if stop == signal.SIGINT else -stop)
    assert not list(tmp_path.glob("esper-*"))


def test_a_plain_script_can_use_workers_and_a_blueprint_of_its_own(tmp_path):
    (tmp_path / "mine.py").write_text(
        """
import esper
from torch import nn

@esper.BlueprintRegistry.register("prelu")
class Bend(nn.PReLU):
    pass

config = esper.TrainingConfig.for_digits()
config.n_episodes, config.max_epochs, config.hardware.workers = 1, 10, 2
config.policy.name, config.policy.heuristic.blueprints = "heuristic", ["prelu"]
esper.train(config)
"""
    )
    finished = run_python("mine.py", cwd=tmp_path)
    assert "grew prelu@" in finished.stdout, finished.stderr
