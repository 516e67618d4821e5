"""Two real processes, which meet through a file and talk on loopback."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from tests.api import two_ranks
from tests.support import act, germinate, run_python, write_recipe

pytestmark = pytest.mark.slow


def test_ranks_grow_alike_and_as_one_process_would_on_all_their_data(tmp_path):
    actions = germinate("late", "attention"), germinate("mid", "norm"), act("PRUNE", "late")
    recipe = write_recipe(tmp_path / "recipe.yaml", *actions)
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}

    def run(rank):
        root = Path(__file__).parents[2]
        return run_python("-m", two_ranks.__name__, rank, tmp_path, cwd=root, env=loopback)

    with ThreadPoolExecutor() as pool:
        for finished in list(pool.map(run, range(2))):
            assert finished.returncode == 0, finished.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for run_name in ("wrapped first", "attached first"):
        (history, state), (others_history, others_state) = first[run_name], second[run_name]
        assert history == others_history and any("esper" in key for key in state)
        torch.testing.assert_close(state, others_state, rtol=0, atol=0)
    assert first["apart"][0] != second["apart"][0]

    model, everything = two_ranks.without_norms(), slice(None)
    controller = two_ranks.attach(model, everything, policy=recipe)
    _, alone = two_ranks.train(model, model, controller, everything)
    torch.testing.assert_close(first["attached first"][1], alone, rtol=0, atol=1e-4)
