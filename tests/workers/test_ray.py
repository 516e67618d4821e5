import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from esper.runs.folder import read_result
from tests.support import untimed
from tests.workers.ray_scenarios import SHAPE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("unshare"), reason="needs Linux network namespaces"),
]
pytest.importorskip("ray")


def isolated(scenario, run_dir, *wrapper):
    command = ["unshare", "--map-root-user", "--net", *wrapper, sys.executable]
    finished = subprocess.run(
        [*command, "-m", "tests.workers.ray_scenarios", scenario, run_dir],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        if scenario == "two_nodes"
        else None,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert finished.returncode == 0, finished.stderr[-3000:]
    return finished.stdout


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_ray_gives_the_same_history_shares_data_and_dials_only_loopback(train, tmp_path):
    log = tmp_path / "connections"
    strace = ("strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-o", log)
    assert "shared: [True, True]" in isolated("local", tmp_path / "ray", *strace)
    history = untimed(read_result(tmp_path / "ray")[1])
    same_host = {"host": {"_target_": "tests.support.UsersNet"}}
    assert history == untimed(train(**SHAPE, task=same_host).history)
    dialled = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', log.read_text()))
    assert dialled and dialled <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_losing_one_of_two_nodes_in_mid_round_leaves_the_history_unchanged(train, tmp_path):
    printed = isolated("two_nodes", tmp_path / "ray")
    history = untimed(read_result(tmp_path / "ray")[1])
    assert "2 workers" in printed and "puts: 1" in printed
    assert printed.index("round 1/6") < printed.index("will run again") < printed.index("round 6/6")
    assert history == untimed(train(**SHAPE).history)
