"""Where one core's time goes in an episode of CIFAR-10, ungrown and with three live seeds."""

import time
from collections import Counter

import torch
from torch.profiler import profile

from esper.simic.episodes import run_episodes
from esper.simic.world import EpisodeSpec
from esper.tamiyo.policy import NeverTamiyo
from experiments.measurements import THREE_SEEDS, cifar

KINDS = {
    "convolution": ("conv",),
    "max pooling": ("max_pool", "aten::maximum"),
    "batch norm": ("batch_norm",),
    "optimizer": ("SGD", "sgd"),
}


def shares(spec: EpisodeSpec) -> str:
    world = cifar()
    world.config.max_epochs = 10
    run_episodes(world, [spec])  # loads the kernels
    with profile() as profiler:
        started = time.perf_counter()
        run_episodes(world, [spec])
        seconds = time.perf_counter() - started
    spent = Counter()
    for event in profiler.key_averages():
        matches = (kind for kind, words in KINDS.items() if any(w in event.key for w in words))
        spent[next(matches, "other operators")] += event.self_cpu_time_total / 1e6
    spent["Python"] = seconds - spent.total()
    return ", ".join(f"{kind} {time / seconds:.0%}" for kind, time in spent.most_common())


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name, policy in (("ungrown", NeverTamiyo), ("three live seeds", THREE_SEEDS)):
        print(f"{name}: {shares(EpisodeSpec(0, 0, policy))}")
