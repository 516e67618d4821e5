"""`make gpu-check`: are twins exact on the GPU, and from how many environments on does it pay?

It needs no data set: the images are noise, in CIFAR-10's shape.
"""

import argparse
import sys
import time
from dataclasses import replace
from itertools import pairwise
from statistics import median

import torch
from joblib import cpu_count
from torch import nn

from esper import TrainingConfig
from esper.seeding import RngSeeds, single_thread
from esper.simic.scenario import Scenario, scenario_on
from esper.tamiyo.baselines import NeverTamiyo
from esper.tasks.images.data import Images
from esper.tasks.images.task import image_task
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from experiments.tables import print_table

ENVS = (1, 2, 4, 8, 16, 32, 64)


def on_noise(device: str, steps: int) -> Scenario:
    config, generator = TrainingConfig(), torch.Generator().manual_seed(0)
    config.episode_length, config.hardware.devices = steps, [device]
    pixels = torch.randint(256, (3000, 32, 32, 3), dtype=torch.uint8, generator=generator)
    images = Images(pixels, torch.randint(10, (3000,), generator=generator))
    task = image_task(config.task, images[500:], images[:500], images[:500], tuple("0123456789"))
    return scenario_on(task, config)


def twins_are_exact(device: str) -> bool:
    """With dropout in the host, and with other hosts that grow beside the two."""
    scenario = on_noise(device, steps=4)
    plain, setup = scenario.task, scenario.setup

    def with_dropout() -> nn.Module:
        host = plain.builtin_host()
        host.head = nn.Sequential(nn.Dropout(0.2), host.head)
        return host

    setup = replace(setup, task=replace(plain, own_host=with_dropout)).to(torch.device(device))
    policies = NeverTamiyo, scenario.policy("random"), NeverTamiyo
    specs = [EpisodeSpec(RngSeeds(0, n), policy) for n, policy in enumerate(policies)]
    (alone,), (first, _, last) = run_episodes(setup, specs[:1]), run_episodes(setup, specs)
    return alone == first == last


def step_seconds(device: str, envs: int) -> float:
    setup, ticks = on_noise(device, steps=3).setup.to(torch.device(device)), []
    specs = [EpisodeSpec(RngSeeds(env // 8, env), NeverTamiyo) for env in range(envs)]
    run_episodes(setup, specs, on_step=lambda: ticks.append(time.perf_counter()))
    return median(b - a for a, b in pairwise(ticks))  # the first step warms up


@single_thread()
def main(device: str, envs: list[int]) -> None:
    if device.startswith("cuda") and not torch.cuda.is_available():
        sys.exit("There is no CUDA GPU to check.")
    if not twins_are_exact(device):
        sys.exit(f"Twins are NOT exact on {device}.")
    print(f"Twins are exact on {device}.\n")
    cores, rows = cpu_count(), []
    for count in envs:
        share = -(-count // cores)  # what the busiest worker has
        rows.append(
            [
                count,
                *(f"{t:.3f}" for t in (step_seconds(device, count), step_seconds("cpu", share))),
            ]
        )
    print_table(
        ["environments", f"seconds a step on {device}", f"a worker's share, of {cores} on the CPU"],
        rows,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--envs", type=int, nargs="+", default=ENVS)
    main(**vars(parser.parse_args()))
