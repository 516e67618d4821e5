"""Forks small starts of a built-in CNN, to find what waking can win and which way of it is best.

Each figure is validation accuracy on CIFAR-10 at equal training FLOPs, as a mean over random seeds.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

from esper.config import HostConfig, preset
from esper.kasmina.subnetwork import resizing
from esper.leyline.actions import WAKING
from esper.seeding import RngSeeds
from esper.simic.scenario import scenario_on
from esper.tamiyo.recipes import ScriptedTamiyo
from esper.tasks.registry import load_task
from esper.tolaria.groups import run_episodes
from esper.tolaria.optimizers import Optimizers
from esper.tolaria.setup import EpisodeSpec
from experiments.kept import kept
from experiments.standard.episodes import starting_small, with_budget
from experiments.tables import print_table

CHANNELS, TFLOP = [24, 48, 96, 96], 2
STARTS = 1, 2, 3
PLANS = (), (5,), (10,), (16,), (4, 8)  # the steps, of 25, at which one more rung wakes
WAYS = {
    "new weights at half the old ones' scale": patch.object(resizing, "WOKEN_SCALE", 0.5),
    "at the same scale": patch.object(resizing, "WOKEN_SCALE", 1.0),
    "at a tenth of it": patch.object(resizing, "WOKEN_SCALE", 0.1),
    "at half, with all momentum dropped": patch.object(
        Optimizers,
        "widen_state",
        lambda self, *_: [each.state.clear() for each in self.by_part.values()],
    ),
}
USUAL_WAY = next(iter(WAYS))


def forked(start: int, plans: tuple[tuple[int, ...], ...], way: str, rng_seed: int) -> list[float]:
    """Return each plan's accuracy. The plans share their training for as long as they agree."""
    config = preset("cifar10_seeds")
    task = load_task(config.task)
    task = replace(task, config=replace(task.config, host=HostConfig(channels=CHANNELS)))
    setup = scenario_on(task, replace(config, task=task.config), hosts=1).setup
    setup = starting_small(with_budget(setup, TFLOP), lambda _: start)
    recipes = (partial(ScriptedTamiyo, dict.fromkeys(plan, WAKING), start=start) for plan in plans)
    specs = [EpisodeSpec(RngSeeds(rng_seed, rng_seed), recipe) for recipe in recipes]
    with WAYS[way]:
        return [trace.validation.quality for trace in run_episodes(setup, specs)]


def means(start: int, plans: tuple, way: str, seeds: int, out: Path) -> list[str]:
    jobs = {
        f"rung {start}, {plans}, {way}, seed {n}": partial(forked, start, plans, way, n)
        for n in range(seeds)
    }
    runs = kept(out / "waking.json", jobs).values()
    return [f"{fmean(each):.1f}" for each in zip(*runs, strict=True)]


def main(out: Path, seeds: int = 2) -> None:
    rows = []
    for start in STARTS:
        plans = PLANS if start == STARTS[-1] else PLANS[: start * 2 - 1]
        scores = means(start, plans, USUAL_WAY, seeds, out)
        rows.append([str(start), *scores, *[""] * (len(PLANS) - len(plans))])
    names = (f"wakes at {' and '.join(map(str, plan))}" if plan else "stays" for plan in PLANS)
    print_table(["starting rung", *names], rows)
    rows = [[way, *means(STARTS[-1], PLANS[1:2], way, seeds, out)] for way in list(WAYS)[1:]]
    print_table(["another way to wake", f"from rung {STARTS[-1]}, at step {PLANS[1][0]}"], rows)
