"""Small, real configs and episodes for the tests to share."""

import os
import random
import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from esper import TrainingConfig
from esper.api.grow import policy_and_settings
from esper.config import GrowConfig, RewardConfig, overlay, preset
from esper.kasmina.model import MorphogeneticModel
from esper.kasmina.seeds.cnn_blueprints import CNN_BLUEPRINTS
from esper.kasmina.seeds.registry import blueprints_for
from esper.leyline.actions import FactoredAction, LifecycleOp
from esper.leyline.reports import SeedMetrics, SeedStateReport
from esper.leyline.rules import LifecycleRules
from esper.leyline.signals import StepMetrics
from esper.leyline.stages import SeedStage
from esper.leyline.traces import PairedEpisode
from esper.nissa.event_log import read_events
from esper.seeding import RngSeeds
from esper.simic.rewards import episode_rewards
from esper.simic.scenario import scenario_on
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.fit import FixedView
from esper.tamiyo.recipes import ScriptedTamiyo, save_recipe
from esper.tamiyo.space import ActionSpace
from esper.tasks.loaders import adamw, loader_task
from esper.tasks.registry import load_task
from esper.tolaria.episode import Episode
from esper.tolaria.groups import run_episodes
from esper.tolaria.setup import EpisodeSetup, EpisodeSpec

SPACE = ActionSpace(("early", "mid", "late"), tuple(CNN_BLUEPRINTS))
STORED_LSTM = Path(__file__).parent / "release/stored/policy.pt"  # a trained policy for CNNs
TINY = {
    "budget": "compute",
    "rounds": 2,
    "envs": 2,
    "episode_length": 6,
    "memory_size": 16,
    "ppo_epochs": 2,
    "ppo": {"race_episodes": 0},
    "task": {
        "host": {"channels": [4, 8, 8], "kernels": [3, 1, 1], "pools": [1, 2, 1]},
        "lr": 0.05,
        "weight_decay": None,
        "batches_per_step": 2,
        "step_val_size": 40,
    },
    "hardware": {"backend": "cpu", "workers": 1},
}
TINY_ARGUMENTS = [
    *("preset=digits_seeds", "rounds=2", "envs=2", "episode_length=4", "memory_size=16"),
    *("hardware=cpu", "hardware.workers=1", "ppo.race_episodes=0"),
]
needs_data = pytest.mark.skipif("ESPER_DATA" not in os.environ, reason="set ESPER_DATA")


@cache
def _digits_values():
    return preset("digits_seeds").to_dict() | {"chunk_length": None}


@cache
def _digits():
    return load_task(preset("digits_seeds").task)


def tiny_config(**changes):
    return TrainingConfig.from_dict(overlay(overlay(_digits_values(), TINY), changes))


def tiny_scenario(**changes):
    config = tiny_config(**changes)
    return scenario_on(replace(_digits(), config=config.task), config)


def sizing_config(**changes):
    """A tiny config whose host has a ladder of four sizes or more."""
    host = {"channels": [8, 16, 16], "kernels": [3, 3, 1]}
    own = {"start_small": True, "task": {"host": host, "batches_per_step": 1}, "episode_length": 4}
    return tiny_config(**overlay(own, changes))


def sizing_scenario(**changes):
    config = sizing_config(**changes)
    return scenario_on(replace(_digits(), config=config.task), config)


def stories(count=60):
    """Short, distinct stories of two paragraphs each."""
    draw = random.Random(0)
    words = ["cat", "dog", "bird", "ball", "tree", "café", "river", "sun", "box", "friend"]

    def sentence():
        return "The {} saw a {} near the {}.".format(*draw.choices(words, k=3))

    return [f"Story {n}. {sentence()} {sentence()}\n\n{sentence()}" for n in range(count)]


def marked(documents):
    return "".join(f"{document}\n<|endoftext|>\n" for document in documents)


def text_task(path, **changes):
    """The settings for a tiny transformer on the text at `path`."""
    host = {"width": 8, "channels": None, "kernels": None, "pools": None}
    task = {"dataset": "text", "path": path, "host": host, "vocab_size": 280, "context": 8}
    sizes = {"batch_size": 4, "val_size": 8, "step_val_size": 4, "optimizer": "adamw", "lr": 0.01}
    return overlay(task | sizes, changes)


def digit_loaders(batch_size=16):
    task = _digits()
    splits = task.train[:200], task.validation[:64]
    train, validation = (
        TensorDataset(split.pixels.reshape(-1, 1, 8, 8) / 255, split.labels) for split in splits
    )
    return DataLoader(train, batch_size, shuffle=True), DataLoader(validation, 32)


class UsersNet(nn.Module):
    """As people write them: in-place activations, one of them shared, and a `view`."""

    def __init__(self, in_channels=1, num_classes=10, width=6):
        super().__init__()
        self.stem = nn.Conv2d(in_channels, width, 3, padding=1)
        self.act = nn.ReLU(inplace=True)
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 1),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, stride=2, padding=1),
        )
        self.spare = nn.Conv2d(width, width, 1)
        self.head = nn.Linear(width * 16, num_classes)

    def forward(self, x):
        h = self.act(self.body(self.act(self.stem(x))))
        return self.head(h.view(h.size(0), -1))


def write_recipe(path, *actions):
    save_recipe(dict(enumerate(actions)), path)
    return path


def same_state(first, second):
    own, other = first.state_dict(), second.state_dict()
    return list(own) == list(other) and all(map(torch.equal, own.values(), other.values()))


def tiny_model(**changes):
    return new_episode(tiny_scenario(**changes)).model


def new_episode(scenario, policy=NeverTamiyo, rng_seeds=None):
    factory = partial(ScriptedTamiyo, policy) if isinstance(policy, dict) else policy
    return Episode(scenario.setup, EpisodeSpec(rng_seeds or RngSeeds(0, 0), factory))


def episode_on_loaders(model, loaders, policy, steps, batches_per_step, **options):
    task = loader_task(model, *loaders, **options).with_steps_of(batches_per_step)
    config = GrowConfig(episode_length=steps, budget="batches")
    factory, settings = policy_and_settings(policy, task.sites, config, trust=())
    setup = EpisodeSetup(task, blueprints_for(task.sites), settings)
    return Episode(setup, EpisodeSpec(RngSeeds(0, 0), factory), adamw(3e-3), adamw(3e-3))


def growing(host, sites, blueprints):
    return MorphogeneticModel(host, sites, blueprints, LifecycleRules(), RngSeeds(0, 0))


def seed_parameters(model):
    return [parameter for seed in model.seeds.values() for parameter in seed.parameters()]


def learn(learner, episodes, rewards=None):
    paid = [episode_rewards(each, rewards or RewardConfig()) for each in episodes]
    return learner.learn(episodes, paid)


def some_digits(count=32):
    task = tiny_scenario().task
    return next(task.scoring_batches(task.train[:count]))


def germinate(slot="mid", blueprint="conv_light", **parts):
    return FactoredAction(LifecycleOp.GERMINATE, slot, blueprint, **{"tempo": 3, **parts})


def act(op, slot="mid", **parts):
    return FactoredAction(LifecycleOp[op], slot, **parts)


def pass_steps(model, count, measured=None):
    for _ in range(count):
        model.begin_step()
        model.end_step(measured or {})


def play(scenario, *policies, host=0):
    """Each policy (or recipe) on one host, paired with its twin."""
    factories = [partial(ScriptedTamiyo, p) if isinstance(p, dict) else p for p in policies]
    specs = [
        EpisodeSpec(RngSeeds(host, host + n), p) for n, p in enumerate([NeverTamiyo, *factories])
    ]
    twin, *traces = run_episodes(scenario.setup, specs)
    return [PairedEpisode(trace, twin, 0, scenario.config.rent_weight) for trace in traces]


def view_of(scenario):
    return FixedView(scenario.features, scenario.host.space)


def step_metrics(step=0, loss=1.0, quality=50.0):
    return StepMetrics(step, 25, loss, loss, quality, 1000, 1000, max_seeds=3)


def scores_of(state):
    """Its measurements, but for what they cost."""
    return replace(state.signals.metrics, train_flops=0, flops=0)


def seed_report(slot, stage, contribution=None, **fields):
    metrics = SeedMetrics(1000, 100, counterfactual_contribution=contribution)
    defaults = {"seed_id": f"{slot}-1", "blueprint": "conv_light", "age": 4, "width": 8}
    gate = {"gate_open": stage is SeedStage.HOLDING}
    return SeedStateReport(slot, stage, metrics=metrics, **defaults | gate | fields)


def reports_with(*seeds):
    return {slot: SeedStateReport(slot, width=8) for slot in SPACE.slots} | {
        seed.slot: seed for seed in seeds
    }


def untimed(history):
    return [replace(record, seconds=0.0) for record in history]


def events_of(run_dir, kind):
    return [line for _, line in read_events(run_dir) if line["event"] == kind]


def saved_weights(run_dir):
    state = torch.load(run_dir / "policy.pt", weights_only=True)["network"]
    return torch.cat([tensor.flatten().float() for tensor in state.values()])


def run_python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
