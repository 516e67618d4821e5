"""One host with six slots on CIFAR-10, from 0.25 to 16 TFLOP, beside networks that do not grow.

Each curve's rate, and the plain network's shape, are chosen for each budget on validation.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from joblib import parallel_config
from torch import nn
from torchvision.models.resnet import BasicBlock
from torchvision.ops import Conv2dNormActivation

from esper.config import HostConfig, preset
from esper.evaluation.baselines import fresh_hosts
from esper.files import write_atomically
from esper.nissa.figures import new_figure, to_png
from esper.seeding import RngSeeds
from esper.simic.scenario import scenario_on
from esper.tasks.registry import load_task
from esper.tasks.task import Task
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSpec
from experiments.kept import kept, version_of
from experiments.tables import print_table

TFLOPS = (0.25, 1, 4, 16)
WIDTHS = (4, 6, 8, 12, 16, 24, 32)
SLOTS = 6


class Network(NamedTuple):
    """Three blocks that pool, each twice as wide as the last, and then more like the third."""

    width: int = 16
    depth: int = SLOTS
    lr: float = 0.1
    policy: str = "never"
    is_resnet: bool = False


def resnet8() -> nn.Module:
    def halving(inputs: int) -> nn.Module:
        skip = Conv2dNormActivation(inputs, 2 * inputs, 1, 2, activation_layer=None)
        return BasicBlock(inputs, 2 * inputs, 2, skip)

    body = Conv2dNormActivation(3, 16), BasicBlock(16, 16), halving(16), halving(32)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


@cache
def cifar10() -> Task:
    return load_task(preset("cifar10").task)


def accuracy(network: Network, tflop: float, tested_host: int | None) -> float:
    """On the test split of that fresh host; or, to tune, on the validation split of another."""
    config, task = preset("cifar10"), cifar10()
    host = HostConfig(channels=[network.width << min(n, 2) for n in range(network.depth)])
    task = replace(task, config=replace(task.config, host=host, lr=network.lr))
    if network.is_resnet:
        task = replace(task, own_host=resnet8)
    elif network.policy != "never":
        task = replace(task, slot_names=[f"blocks.{n}" for n in range(network.depth)])
    scenario = scenario_on(task, replace(config, task=task.config), hosts=1)
    setup = scenario.setup
    setup = setup.spending(setup.costs.host.training * tflop * 1e12 / setup.planned_flops)
    policy = scenario.policy(network.policy)
    if tested_host is None:
        return run_episodes(setup, [EpisodeSpec(RngSeeds(0, 0), policy)])[0].validation.quality
    spec = replace(fresh_hosts(tested_host + 1, rng_seed=0)[-1], policy=policy)
    return run_episodes(setup, [spec])[0].test.quality


def other_rates(network: Network) -> Iterator[Network]:
    return (network._replace(lr=network.lr * times) for times in (0.5, 2))


def other_shapes(network: Network) -> Iterator[Network]:
    yield from other_rates(network)
    for step in (-1, 1):
        if 0 <= (place := WIDTHS.index(network.width) + step) < len(WIDTHS):
            yield network._replace(width=WIDTHS[place])
        if network.depth + step >= 3:
            yield network._replace(depth=network.depth + step)


def curve(
    best: Network, neighbours: Callable[[Network], Iterator[Network]], hosts: int, path: Path
) -> Iterator[tuple[Network, list[float]]]:
    """For each budget, it climbs from the last one's winner, and is then tested on each host."""

    def scores(runs: Sequence[tuple[Network, float, int | None]]) -> list[float]:
        return list(kept(path, {_key(*run): partial(accuracy, *run) for run in runs}).values())

    for tflop in TFLOPS:
        before = None
        while best != before:
            before, tried = best, [best, *neighbours(best)]
            best = tried[np.argmax(scores([(each, tflop, None) for each in tried]))]
        yield best, scores([(best, tflop, host) for host in range(hosts)])


def _key(network: Network, tflop: float, tested_host: int | None) -> str:
    split = "validation" if tested_host is None else f"test {tested_host}"
    return f"{network._replace(policy=version_of(network.policy))}, {tflop} TFLOP, {split}"


def saving(tflop: float, reached: float, rival: Sequence[float]) -> float | None:
    """The share of the rival's compute that is spared; None where its curve does not tell."""
    if not rival[0] <= reached <= max(rival):
        return None
    needed = np.interp(reached, np.maximum.accumulate(rival), np.log(TFLOPS))
    return 1 - tflop / math.exp(needed)


def chart(means: dict[str, list[float]]) -> bytes:
    figure = new_figure(6, 4)
    axes = figure.subplots()
    for (name, own), marker in zip(means.items(), "osv^", strict=True):
        axes.semilogx(TFLOPS, own, marker=marker, label=name)
    axes.set(xlabel="training TFLOP", ylabel="test accuracy on CIFAR-10 (%)")
    axes.set_xticks(TFLOPS, [f"{each:g}" for each in TFLOPS])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return to_png(figure)


def main(policy: str, hosts: int, out: Path) -> None:
    starts = {
        "grown": (Network(policy=policy), other_rates),
        "the same host, ungrown": (Network(), other_rates),
        "the best plain network": (Network(width=8, depth=4), other_shapes),
        "ResNet-8": (Network(is_resnet=True), other_rates),
    }
    curves = {name: list(curve(*own, hosts, out / "scores.json")) for name, own in starts.items()}
    means = {name: [fmean(scores) for _, scores in own] for name, own in curves.items()}
    rows = [
        [n, *(", ".join(f"{s:.1f}" for s in each) for _, each in own)] for n, own in curves.items()
    ]
    plain = curves["the best plain network"]
    rows.append(["its width and depth", *(f"{own.width}, {own.depth}" for own, _ in plain)])
    for rival in ("the best plain network", "ResNet-8"):
        saved = (saving(*own, means[rival]) for own in zip(TFLOPS, means["grown"], strict=True))
        cells = ("off its curve" if each is None else f"{each:+.0%}" for each in saved)
        rows.append([f"compute saved against {rival}", *cells])
    print_table(["TFLOP", *(f"{each:g}" for each in TFLOPS)], rows)
    write_atomically(out / "showcase.png", chart(means))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", help="one that serves six slots, such as a slotwise run's folder")
    parser.add_argument("--hosts", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("outputs/showcase"))
    with parallel_config(n_jobs=-1):
        main(**vars(parser.parse_args()))
