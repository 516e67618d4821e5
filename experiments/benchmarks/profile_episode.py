"""This script profiles an episode of CIFAR-10 on one core, ungrown and with three live seeds."""

import time
from collections import Counter
from unittest import mock

import torch

from esper.kasmina.kernels import launching
from esper.seeding import RngSeeds
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from experiments.benchmarks.measurements import THREE_SEEDS, cifar


def shares(policy: object) -> str:
    """Play one episode, and describe its time and each kernel's share of that."""
    scenario, spent, kernel = cifar(), Counter(), launching.kernel

    def timed_kernel(name: str):
        function, pack = kernel(name)

        def call(arguments: bytes) -> bytes | None:
            started = time.perf_counter()
            reason = function(arguments)
            spent[name] += time.perf_counter() - started
            return reason

        return call, pack

    specs = [EpisodeSpec(RngSeeds(0, 0), scenario.policy(policy))]
    run_episodes(scenario.setup, specs)  # loads the kernels
    with mock.patch.object(launching, "kernel", timed_kernel):
        started = time.perf_counter()
        run_episodes(scenario.setup, specs)
        seconds = time.perf_counter() - started
    spent["PyTorch and Python"] = seconds - spent.total()
    parts = (f"{name} {taken / seconds:.0%}" for name, taken in spent.most_common())
    return f"{seconds:.1f} s: {', '.join(parts)}"


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, policy in (("ungrown", "never"), ("three live seeds", THREE_SEEDS)):
        print(f"{name}, {shares(policy)}")
