"""`make gpu-check` checks that twins are exact on a GPU, and times its steps against the CPU's.

It needs no data set: the images are noise, in CIFAR-10's shape.
"""

import argparse
import sys
import time
from dataclasses import replace
from functools import cache

import torch
from joblib import cpu_count
from torch import nn

from esper import TrainingConfig
from esper.seeding import RngSeeds, single_thread
from esper.simic.scenario import Scenario, scenario_on
from esper.tamiyo.baselines import NeverTamiyo
from esper.tasks.images.data import Images
from esper.tasks.images.task import image_task
from esper.tasks.task import Task
from esper.tolaria import graphs
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from experiments.tables import print_table

ENVS = (1, 2, 4, 8, 16, 32, 64)
STEPS, TIMED_WORKERS, WARM_UP_HOSTS = 8, 4, 16
POLICIES = {"ungrown": "never", "growing": "random"}  # `random` changes a host at most steps


def on_noise(device: str, steps: int) -> Scenario:
    """Return the default scenario on noise, with every environment training on every batch."""
    config, generator = TrainingConfig(), torch.Generator().manual_seed(0)
    config.episode_length, config.hardware.devices = steps, [device]
    config.budget = "batches"  # under `compute`, hosts that act alike are trained only once
    pixels = torch.randint(256, (3000, 32, 32, 3), dtype=torch.uint8, generator=generator)
    images = Images(pixels, torch.randint(10, (3000,), generator=generator))
    task = image_task(config.task, images[500:], images[:500], images[:500], tuple("0123456789"))
    return scenario_on(task, config)


def twins_are_exact(device: str) -> bool:
    """Tell whether a host trains alone as it does beside one that grows.

    The built-in host is replayed from CUDA graphs. With dropout it is a user's, and runs eagerly.
    """
    scenario = on_noise(device, steps=4)
    plain, policies = scenario.task, (NeverTamiyo, scenario.policy("random"), NeverTamiyo)
    specs = [EpisodeSpec(RngSeeds(0, n), policy) for n, policy in enumerate(policies)]

    def with_dropout() -> nn.Module:
        host = plain.builtin_host()
        host.head = nn.Sequential(nn.Dropout(0.2), host.head)
        return host

    def is_exact(task: Task) -> bool:
        setup = replace(scenario.setup, task=task).to(torch.device(device))
        (alone,), (first, _, last) = run_episodes(setup, specs[:1]), run_episodes(setup, specs)
        return alone == first == last

    return is_exact(plain) and is_exact(replace(plain, own_host=with_dropout))


@cache
def step_seconds(device: str, envs: range, policy: str) -> float:
    """Return the mean time of a step of all the environments, apart from the first step."""
    scenario, ticks = on_noise(device, STEPS), []
    setup, size = scenario.setup.to(torch.device(device)), scenario.config.group_size
    specs = [EpisodeSpec(RngSeeds(n // size, n), scenario.policy(policy)) for n in envs]
    traces = run_episodes(setup, specs, on_step=lambda: ticks.append(time.perf_counter()))
    examples = STEPS * setup.task.examples_per_step
    if any(trace.shared_steps or trace.train_samples != examples for trace in traces):
        sys.exit("Some environments shared or skipped batches, so their times do not compare.")
    return (ticks[-1] - ticks[0]) / (STEPS - 1)


def cpu_step_seconds(envs: int, workers: int, policy: str) -> float:
    """Return the step time of the slowest of the first few workers, each timed alone."""
    share = -(-envs // workers)
    firsts = range(0, envs, share)[:TIMED_WORKERS]
    return max(step_seconds("cpu", range(first, first + share), policy) for first in firsts)


@single_thread()
def main(device: str, envs: list[int]) -> None:
    """Check the twins, and print the step time for each number of environments."""
    if device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU to check.")
    if not twins_are_exact(device):
        sys.exit(f"Twins are NOT exact on {device}.")
    print(f"Twins are exact on {device}.\n")
    cores, rows = cpu_count(), []
    if device != "cpu":  # load the blueprints' kernels off the clock, on hosts that are not timed
        step_seconds(device, range(max(envs), max(envs) + WARM_UP_HOSTS), "random")
    for count in envs:
        times = []
        for policy in POLICIES.values():
            times += (
                step_seconds(device, range(count), policy),
                cpu_step_seconds(count, cores, policy),
            )
        rows.append([count, *(f"{seconds:.3f}" for seconds in times)])
    print(f"Seconds a step. The CPU's are those of one worker's share, with {cores} workers.\n")
    columns = (f"{hosts}, {side}" for hosts in POLICIES for side in (device, "CPU"))
    print_table(["environments", *columns], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--envs", type=int, nargs="+", default=ENVS)
    parser.add_argument("--eager", action="store_true", help="capture no CUDA graphs")
    arguments = parser.parse_args()
    if arguments.eager:
        graphs.MOST_FLOPS_PER_BYTE = 0
    main(arguments.device, arguments.envs)
