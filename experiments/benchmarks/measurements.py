"""This module holds the benchmark's measurements. Each runs in a fresh process and prints JSON."""

import json
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from joblib import cpu_count

from esper.config import PolicyConfig, TaskConfig, preset
from esper.leyline.actions import BlendStyle
from esper.leyline.events import Event, RoundFinished
from esper.nissa.event_log import EventLog
from esper.nissa.figures import new_figure, to_png
from esper.nissa.tensorboard import TensorBoardSink
from esper.seeding import RngSeeds
from esper.simic.learners import make_learner
from esper.simic.scenario import Scenario, load_scenario
from esper.simic.trainer import Trainer
from esper.simic.vectorized import train_ppo_vectorized
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.plans import SeedsInTurn
from esper.tamiyo.recipes import recipe_for
from esper.tolaria.episode import Episode
from esper.tolaria.setup import EpisodeSpec
from esper.workers.placement import place
from esper.workers.pool import Pool, submit_episodes
from experiments.benchmarks import plain_loop
from experiments.studies.playing import play

THREE_SEEDS = Path(__file__).with_name("three_seeds.yaml")


def cifar(
    envs: int = 8,
    rounds: int = 1,
    policy: str = "never",
    workers: int | None = None,
    kernels: str = "fused",
) -> Scenario:
    """Return version 0.1.0's CIFAR-10 scenario. `policy="scripted"` grows the three seeds."""
    config = preset("cifar10_seeds")
    config.budget, config.task = "batches", TaskConfig()
    config.envs, config.rounds = envs, rounds
    config.policy = PolicyConfig(policy, str(THREE_SEEDS) if policy == "scripted" else None)
    config.hardware = replace(config.hardware, backend="cpu", workers=workers, kernels=kernels)
    return load_scenario(config)


def warm_up(pool: Pool, *_: object) -> None:
    """Load the libraries and the kernels, off the clock."""
    to_png(new_figure(1, 1))
    episode = EpisodeSpec(RngSeeds(0, 0), NeverTamiyo), "cpu"
    submit_episodes(pool, [episode] * pool.placement.workers)()


def best_layout() -> dict[str, int]:
    """Return the way to use all the cores that is fastest in three steps of the plain loop."""
    scenario, cores, fewer = cifar(kernels="torch"), cpu_count(), max(cpu_count() - 1, 1)
    scenario.config.episode_length = 3
    layouts = [(0, cores), (1, fewer), (cores, fewer), (cores, cores)]
    plain_loop.samples_a_second(scenario, *layouts[0])  # the first one would pay for warming up
    workers, threads = max(layouts, key=lambda each: plain_loop.samples_a_second(scenario, *each))
    return {"loader_workers": workers, "threads": threads}


def baseline(loader_workers: int, threads: int) -> dict[str, float]:
    """Measure the plain PyTorch loop's samples a second."""
    return {"rate": plain_loop.samples_a_second(cifar(kernels="torch"), loader_workers, threads)}


def whole_rounds(sharing: bool = True, **shape: object) -> dict[str, float]:
    """Measure a run's throughput. Without `sharing`, every episode gathers its own batches."""
    scenario, host_seconds = cifar(**shape), []
    learner, placement = make_learner(scenario), place(scenario.hardware, scenario.config.envs)
    placement = replace(placement, own_process=True, cpu_job_size=8 if sharing else 1)
    learner.prepare = warm_up

    def note_host_time(event: Event) -> None:
        if isinstance(event, RoundFinished):
            traces = {id(t): t for each in event.episodes for t in (each.trace, each.twin)}
            host_seconds.extend(trace.host_seconds for trace in traces.values())

    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(scenario, learner, placement, Path(folder))
        trainer.sinks += [EventLog(Path(folder)), TensorBoardSink(Path(folder)), note_host_time]
        train_ppo_vectorized(trainer)
    history = trainer.history
    seconds = sum(record.seconds for record in history)
    return {
        "rate": sum(record.train_samples for record in history) / seconds,
        "round_seconds": seconds / len(history),
        "other_share": 1 - sum(host_seconds) / (seconds * placement.workers),
    }


def against_compile(grown: bool) -> dict[str, float]:
    """Time an episode on the fused kernels and under `torch.compile`, in turns on one core.

    The seeds are there from the start, so that the baseline is one graph, compiled off the clock.
    """
    torch.set_num_threads(1)
    episodes = {}
    for kernels in ("fused", "torch"):
        scenario = cifar(kernels=kernels)
        seeds = tuple(recipe_for(scenario.host, THREE_SEEDS).values()) if grown else ()
        spec = EpisodeSpec(RngSeeds(0, 0), NeverTamiyo, pregrown=seeds)
        episodes[kernels] = Episode(scenario.setup, spec)
    episodes["torch"].model.host.compile(fullgraph=True, dynamic=False)
    return steps_in_turn(episodes, scenario.config.episode_length - 1)


def at_equal_count(kernels: str, steps: int) -> dict[str, float]:
    """Time steps of equal FLOPs: ungrown, and with each blueprint in every slot."""
    torch.set_num_threads(1)
    config = preset("cifar10_seeds")
    config.hardware = replace(config.hardware, backend="cpu", kernels=kernels)
    scenario = load_scenario(config)
    space, ungrown = scenario.host.space, EpisodeSpec(RngSeeds(0, 0), NeverTamiyo)
    specs = {"ungrown": ungrown}
    for name in space.blueprints:
        seeds = SeedsInTurn(0, tuple((slot, name) for slot in space.slots[::-1]))
        specs[name] = replace(ungrown, pregrown=tuple(seeds.plan(BlendStyle.SIGMOID_ADD).values()))
    return steps_in_turn({name: Episode(scenario.setup, s) for name, s in specs.items()}, steps)


def steps_in_turn(episodes: dict[str, Episode], steps: int) -> dict[str, float]:
    """Return each episode's seconds for `steps` steps, taken in turns after one untimed step."""
    for episode in episodes.values():
        episode.step()
    seconds = dict.fromkeys(episodes, 0.0)
    for _ in range(steps):
        for name, episode in episodes.items():
            started = time.perf_counter()
            episode.step()
            seconds[name] += time.perf_counter() - started
    return seconds


def accuracies(kernels: str, hosts: int) -> list[float]:
    """Return the final validation accuracy of each of some hosts that grow the three seeds."""
    scenario = cifar(kernels=kernels)
    specs = [EpisodeSpec(RngSeeds(host, host), NeverTamiyo) for host in range(hosts)]
    traces = play(scenario, specs, {"grown": scenario.policy(THREE_SEEDS)})["grown"]
    return [trace.validation.quality for trace in traces]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))))
