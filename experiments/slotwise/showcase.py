"""One host with six slots on CIFAR-10, from 0.25 to 16 TFLOP, beside networks that do not grow.

Each rate, and the plain network's shape, are chosen for each budget on validation.
A grown network keeps the rate that was best for it ungrown, unless it starts small.
"""

import argparse
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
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
from esper.evaluation.intervals import paired_difference
from esper.files import write_atomically
from esper.nissa.figures import new_figure, to_png
from esper.seeding import RngSeeds
from esper.simic.scenario import scenario_on
from esper.tamiyo.policy import PolicyFactory
from esper.tamiyo.sizing import starting_rung
from esper.tasks.registry import load_task
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec
from experiments.kept import kept, version_of
from experiments.standard.episodes import starting_small, with_budget
from experiments.tables import print_table

TFLOPS = (0.25, 1, 4, 16)
WIDTHS = (4, 6, 8, 12, 16, 24, 32)
SLOTS = 6
HOST, PLAIN, RESNET = "the six-block host", "the best plain network", "ResNet-8"


class Network(NamedTuple):
    """Three blocks that pool, each twice as wide as the last, and then more like the third."""

    width: int = 16
    depth: int = SLOTS
    lr: float = 0.1
    policy: str = "never"
    is_resnet: bool = False
    starts_small: bool = False


def resnet8() -> nn.Module:
    def halving(inputs: int) -> nn.Module:
        skip = Conv2dNormActivation(inputs, 2 * inputs, 1, 2, activation_layer=None)
        return BasicBlock(inputs, 2 * inputs, 2, skip)

    body = Conv2dNormActivation(3, 16), BasicBlock(16, 16), halving(16), halving(32)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def prepared(network: Network, tflop: float) -> tuple[EpisodeSetup, PolicyFactory]:
    config = preset("cifar10_seeds")
    task = load_task(config.task)
    host = HostConfig(channels=[network.width << min(n, 2) for n in range(network.depth)])
    task = replace(task, config=replace(task.config, host=host, lr=network.lr))
    if network.is_resnet:
        task = replace(task, own_host=resnet8)
    elif network.policy != "never":
        task = replace(task, slot_names=[f"blocks.{n}" for n in range(network.depth)])
    scenario = scenario_on(task, replace(config, task=task.config), hosts=1)
    setup, policy = with_budget(scenario.setup, tflop), scenario.policy(network.policy)
    if network.starts_small:
        setup = starting_small(setup, starting_rung)
    return setup, policy


def first_size(network: Network, tflop: float) -> str | None:
    """Return the size that the rule starts a network at, or None if that is the whole."""
    climb = prepared(network._replace(starts_small=True), tflop)[0].climb
    return climb and climb.rungs[-1].description


def accuracy(network: Network, tflop: float, test_seed: int | None) -> float:
    """On the test split, from that seed; or, to tune, on the validation split from another."""
    setup, policy = prepared(network, tflop)
    if test_seed is None:
        return run_episodes(setup, [EpisodeSpec(RngSeeds(0, 0), policy)])[0].validation.quality
    spec = replace(fresh_hosts(test_seed + 1, rng_seed=0)[-1], policy=policy)
    return run_episodes(setup, [spec])[0].test.quality


def other_rates(network: Network) -> Iterator[Network]:
    """The first rate is a high one, and by halves alone the way down stalls on luck."""
    return (network._replace(lr=network.lr * times) for times in (0.25, 0.5, 2))


def other_shapes(network: Network) -> Iterator[Network]:
    yield from other_rates(network)
    for step in (-1, 1):
        if 0 <= (place := WIDTHS.index(network.width) + step) < len(WIDTHS):
            yield network._replace(width=WIDTHS[place])
        if network.depth + step >= 3:
            yield network._replace(depth=network.depth + step)


def scores(runs: Sequence[tuple[Network, float, int | None]], path: Path) -> list[float]:
    found = kept(path, {_key(*run): partial(accuracy, *run) for run in runs})
    return [found[_key(*run)] for run in runs]


def best_of(networks: Sequence[Network], tflop: float, path: Path) -> Network:
    """On validation."""
    return networks[np.argmax(scores([(each, tflop, None) for each in networks], path))]


def climbed(
    best: Network,
    neighbours: Callable[[Network], Iterator[Network]],
    path: Path,
    rivals: Sequence[Network] = (),
) -> list[Network]:
    """The best at each budget. It climbs from the last one's winner, and on from a better rival."""
    winners = []
    for number, tflop in enumerate(TFLOPS):
        before, rival = None, rivals[number : number + 1]
        while best != before:
            before, best = best, best_of([best, *neighbours(best)], tflop, path)
            if best == before:
                best = best_of([best, *rival], tflop, path)
        winners.append(best)
    return winners


def sized(network: Network, tflop: float, path: Path) -> tuple[Network, str]:
    """Return the network as the rule starts it, and its size. A small start gets its own rate."""
    (size,) = kept(
        path, {f"first size, {tflop} TFLOP": partial(first_size, network, tflop)}
    ).values()
    before, best = network, network._replace(starts_small=bool(size))
    while best != before:
        before, best = best, best_of([best, *other_rates(best)], tflop, path)
    return best, size or "all of it"


def _key(network: Network, tflop: float, test_seed: int | None) -> str:
    split = "validation" if test_seed is None else f"test {test_seed}"
    return f"{network._replace(policy=version_of(network.policy))}, {tflop} TFLOP, {split}"


def savings(own: Sequence[float], rival: Sequence[float]) -> list[float]:
    """The share of the rival's compute that is spared, for the lower accuracy at each budget.

    It is NaN where that lies under the better curve's first point.
    """

    def needed(curve: Sequence[float]) -> np.ndarray:
        reached, rising = np.minimum(own, rival), np.maximum.accumulate(curve)
        return np.exp(np.interp(reached, rising, np.log(TFLOPS), left=math.nan))

    return list(1 - needed(own) / needed(rival))


def chart(means: dict[str, list[float]]) -> bytes:
    figure = new_figure(6, 4)
    axes = figure.subplots()
    for (name, own), marker in zip(means.items(), "o^sDv", strict=True):
        axes.semilogx(TFLOPS, own, marker=marker, label=name)
    axes.set(xlabel="training TFLOP", ylabel="test accuracy on CIFAR-10 (%)")
    axes.set_xticks(TFLOPS, [f"{each:g}" for each in TFLOPS])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return to_png(figure)


def main(policy: str, seeds: int, out: Path) -> None:
    path = out / "scores.json"
    host = climbed(Network(), other_rates, path)
    plain = climbed(Network(width=8, depth=4), other_shapes, path, rivals=host)
    starts = [
        sized(own._replace(policy=policy), t, path) for own, t in zip(host, TFLOPS, strict=True)
    ]
    networks = {
        HOST: host,
        f"{HOST}, grown": [network for network, _ in starts],
        PLAIN: plain,
        f"{PLAIN}, grown": [each._replace(policy=policy) for each in plain],
        RESNET: climbed(Network(is_resnet=True), other_rates, path),
    }
    tested = {
        name: [
            scores([(network, tflop, seed) for seed in range(seeds)], path)
            for network, tflop in zip(own, TFLOPS, strict=True)
        ]
        for name, own in networks.items()
    }
    means = {name: list(map(fmean, own)) for name, own in tested.items()}
    rows = [[name, *map(_mean_and_all, own)] for name, own in tested.items()]
    for name in HOST, PLAIN:
        leads = map(paired_difference, tested[f"{name}, grown"], tested[name])
        rows.append([f"growth adds to {name}", *leads])
    rows.append([f"{HOST} starts with", *(size for _, size in starts)])
    rows.append([f"{PLAIN}'s width and depth", *(f"{own.width}, {own.depth}" for own in plain)])
    print_table(["TFLOP", *(f"{each:g}" for each in TFLOPS)], rows)
    print_savings(means)
    write_atomically(out / "showcase.png", chart(means))


def _mean_and_all(scores: Sequence[float]) -> str:
    return f"{fmean(scores):.1f} ({', '.join(f'{each:.1f}' for each in scores)})"


def print_savings(means: dict[str, list[float]]) -> None:
    rows = []
    for grown, rival in (HOST, HOST), (HOST, PLAIN), (HOST, RESNET), (PLAIN, PLAIN):
        saved = savings(means[f"{grown}, grown"], means[rival])[1:]
        cells = ("off the curves" if math.isnan(each) else f"{each:+.0%}" for each in saved)
        rows.append([grown, rival, *cells])
    print_table(["grown", "against", *(f"saved at {each:g} TFLOP" for each in TFLOPS[1:])], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", help="one that serves six slots, such as a slotwise run's folder")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path("outputs/showcase"))
    with parallel_config(n_jobs=-1):
        main(**vars(parser.parse_args()))
