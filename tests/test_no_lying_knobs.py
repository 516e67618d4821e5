"""Every setting has the effect that its description promises, in that direction and of that size.

Each function under `@effect` measures one thing about a part that is built from a config, as a run
builds it. The decorator gives the exact result for each of two or more values of one setting, so a
setting that is ignored, reversed or passed to the wrong place fails.
"""

import math
import re
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import zip_longest
from pathlib import Path

import numpy as np
import pytest
import torch

import esper
from esper import ActorCritic, EsperError, RolloutBuffer, SeedStage, Trainer, TrainingConfig
from esper.config import overlay
from esper.config.schema import leaves
from esper.leyline.actions import TamiyoDecision
from esper.leyline.events import Update
from esper.leyline.measures import Measure
from esper.leyline.reports import Metrics
from esper.leyline.traces import EpisodeTrace, HostState, PairedEpisode, Step
from esper.seeding import RngSeeds
from esper.simic.buffer import Trajectory
from esper.simic.fork_files import forked_hosts
from esper.simic.learners import make_learner
from esper.simic.race import race_for
from esper.simic.rounds import RoundRunner
from esper.simic.scenario import load_scenario
from esper.tamiyo.baselines import NeverTamiyo
from esper.tamiyo.heuristic import HeuristicTamiyo
from esper.tamiyo.masks import action_masks
from esper.tamiyo.tracker import SignalTracker
from esper.tasks.assorted.regressions import RegressionMix
from esper.tasks.registry import load_task
from esper.tolaria.setup import EpisodeSpec
from esper.workers.placement import place
from esper.workers.pool import open_pool
from tests.support import (
    act,
    events_of,
    germinate,
    marked,
    new_episode,
    play,
    reports_with,
    seed_report,
    step_metrics,
    stories,
    text_task,
    tiny_config,
    write_recipe,
)

EFFECTS = {}


def effect(setting, *cases, given=None, tolerance=1e-3):
    """Declare what a function of a config returns for each `(value, result)` of one setting.

    `given` holds the other settings that differ from the tiny config's.
    """

    def declare(measure):
        assert setting not in EFFECTS
        EFFECTS[setting] = measure, cases, given or {}, tolerance
        return measure

    return declare


@contextmanager
def pool_for(scenario):
    hardware = scenario.hardware
    with open_pool(scenario.setup, hardware, place(hardware, scenario.config.envs), print) as pool:
        yield pool


def first_round(config):
    scenario = load_scenario(config)
    with pool_for(scenario) as pool:
        return RoundRunner(config, pool).start(1, make_learner(scenario).policies(1))()


def run(config):
    return esper.train(config, run_dir=tempfile.mkdtemp(dir="."), quiet=True)


def learner_for(config):
    return make_learner(load_scenario(config))


def episode_for(config, recipe=None):
    return new_episode(load_scenario(config), recipe or {})


# The shape of a run

ONE_STEP = {"episode_length": 1}
NEVER = ONE_STEP | {"policy.name": "never"}
ONE_SEED = {"policy.name": "scripted", "policy.recipe": "seed.yaml", "episode_length": 3}


@effect("rounds", (1, [1]), (3, [1, 2, 3]), given=NEVER)
def rounds_in_the_history(config):
    return [record.round for record in run(config).history]


@effect("envs", (1, [0]), (3, [0, 0, 0]), given=NEVER)
@effect("group_size", (1, [0, 1, 2]), (2, [0, 0, 1]), given=NEVER | {"envs": 3})
def group_of_each_environment(config):
    return [episode.group for episode in first_round(config)]


@effect("episode_length", (1, 1), (3, 3), given=NEVER)
def decisions_in_an_episode(config):
    return len(first_round(config)[0].trace.steps)


@effect("share_seed_weights", (True, True), (False, False), given=ONE_SEED)
def the_same_actions_end_alike(config):
    first, second = first_round(config)
    return first.trace.validation == second.trace.validation


@effect("rent_weight", (0, 0), (2, 2), given=ONE_SEED | {"envs": 1})
def points_lost_for_each_doubling_of_parameters(config):
    (episode,) = first_round(config)
    lead = episode.trace.validation.quality - episode.twin.validation.quality
    return (lead - episode.gain) / math.log2(episode.trace.params / episode.twin.params)


@effect("budget", ("compute", {"FLOPs"}), ("batches", {"examples"}), given={"episode_length": 3})
def what_a_grown_host_has_as_much_of_as_its_twin(config):
    (episode,) = play(load_scenario(config), {0: germinate(blueprint="conv_heavy")})
    own, twin = episode.trace, episode.twin
    shares = {
        "FLOPs": own.train_flops / twin.train_flops,
        "examples": own.train_samples / twin.train_samples,
    }
    return {name for name, share in shares.items() if abs(share - 1) < 0.05}


@effect("budget_range", (None, 64), ([0.5, 0.5], 32), ([3, 3], 192), given=NEVER)
def examples_that_the_twin_trains_on(config):
    return first_round(config)[0].twin.train_samples


WIDE = {"task.host.channels": [8, 16, 16], "policy.name": "heuristic", "envs": 1} | ONE_STEP
EAGER = WIDE | {"start_small": True, "policy.heuristic.most_slowdown": 1000}


@effect("start_small", (False, False), (True, True), given=EAGER)
@effect("policy.heuristic.data_per_parameter", (0, False), (1, True), given=EAGER)
@effect("policy.heuristic.most_slowdown", (1, False), (1000, True), given=EAGER)
def the_host_starts_as_a_part_of_itself(config):
    (episode,) = first_round(config)
    return episode.trace.params < episode.twin.params


@effect("task.class_counts", (None, 10), ([3], 3))
def classes_that_a_group_trains_on(config):
    setup = load_scenario(config).setup.for_group(EpisodeSpec(RngSeeds(0, 0), NeverTamiyo))
    return len(setup.task.train.labels.unique())


# Slots and seeds


@effect(
    "offered_blueprints", (["norm"], ["norm"]), (["conv_small", "norm"], ["conv_small", "norm"])
)
def blueprints_on_offer(config):
    return sorted(episode_for(config).state.reports["late"].prices)


@effect("slots", (["late"], ["late"]), (["mid", "early"], ["early", "mid"]))
def slots_of_a_host(config):
    return list(episode_for(config).state.reports)


@effect("max_seeds", (1, 1), (2, 2), (None, 3))
def seeds_that_a_host_accepts(config):
    episode = episode_for(config)
    for slot in config.slots:
        if episode.masks.allows(action := germinate(slot, "norm")):
            episode.step(action)
    return len(episode.model.seeds)


@effect("advance", ("auto", 1), ("manual", None))
@effect("gates", ("permissive", 1), ("strict", 3))
def steps_until_a_seed_blends_by_itself(config):
    episode = episode_for(config, {0: germinate(blueprint="conv_heavy")})
    stages = (episode.step().reports["mid"].stage for _ in range(4))
    return next((n for n, stage in enumerate(stages, 1) if stage is SeedStage.BLENDING), None)


@effect("unseen_rate", (None, 0.02), (0.5, 0.5), (1, 1))
def learning_rate_of_an_unseen_seed_over_the_hosts(config):
    episode = episode_for(config)
    episode.step(germinate(blueprint="norm"))
    (group,) = episode.controller.seed_trainer.optimizers.by_part["mid.body"].param_groups
    return group["lr"] / config.task.lr


@effect("gradient_telemetry_stride", (1, [0, 1, 2, 3]), (3, [0, 3]))
def batches_whose_gradients_are_measured(config):
    episode, measured = episode_for(config), []
    episode.step(germinate(blueprint="norm"))
    batch = next(iter(next(episode.batches)))
    for number in range(4):
        if episode.controller.seed_trainer.measures_next_batch:
            measured.append(number)
        episode.train(batch)
    return measured


# The data

TEXT = {"task": text_task("60.txt")}


@effect("task.batch_size", (8, [8, 8]), (16, [16, 16]))
@effect("task.batches_per_step", (1, [32]), (3, [32] * 3), (None, [32] * (1077 // 32)))
def batch_sizes_in_a_step(config):
    return [len(targets) for _, targets in next(load_task(config.task).steps(0))]


@effect("task.val_size", (100, (1337, 100, 40)), (200, (1237, 200, 40)))
@effect("task.step_val_size", (20, (1077, 360, 20)), (50, (1077, 360, 50)))
def examples_for_training_the_final_score_and_each_steps_score(config):
    task = load_task(config.task)
    scored = (sum(len(y) for _, y in task.scoring(split)) for split in ("validation", "step"))
    return len(task.train), *scored


@effect("task.image_size", (None, (1, 8, 8)), (6, (1, 6, 6)))
@effect("task.context", (4, (4,)), (8, (8,)), given=TEXT)
def shape_of_an_example(config):
    return tuple(load_task(config.task).example_inputs.shape[1:])


@effect("task.flip", (False, 1), (True, 2))
@effect("task.shift", (0, 1), (1, 3 * 3), (2, 5 * 5))
def variants_of_one_training_image(config):
    first_image = torch.zeros(1, 400, dtype=torch.int64)
    batches = load_task(config.task).training_batches(first_image, torch.Generator().manual_seed(0))
    return len(next(batches)[0].unique(dim=0))


@effect("task.path", ("40.txt", 40), ("60.txt", 60), given=TEXT)
def documents_read(config):
    return sum(map(int, re.findall(r"(\d+) documents", load_task(config.task).summary)))


def test_the_data_set_is_looked_for_in_its_folder(tmp_path):
    (tmp_path / "data_batch_1.bin").touch()
    with pytest.raises(EsperError, match=f"CIFAR-10 is incomplete: {tmp_path}"):
        load_scenario(tiny_config(task={"dataset": "cifar10", "data_dir": tmp_path}))


# The host

SHAPELESS = {"task.host": {"channels": None, "kernels": None, "pools": None}}
USERS_NET = "tests.support.UsersNet"
OWN_HOST = {"task.host._target_": USERS_NET}


def layers_of(config, kind):
    host = load_task(config.task).build_host()
    return [layer for layer in host.modules() if isinstance(layer, kind)]


@effect("task.host.channels", ([4, 8, 8], [4, 8, 8]), ([6, 4, 2], [6, 4, 2]))
@effect("task.host.width", (None, [8, 16, 32]), (3, [3, 6, 12]), given=SHAPELESS)
@effect("task.host.depth", (None, [8, 16, 32]), (4, [8, 16, 32, 64]), given=SHAPELESS)
@effect("task.host._target_", ("esper.default_host", [4, 8, 8]), (USERS_NET, [6] * 4))
@effect("task.host.kwargs", ({}, [6] * 4), ({"width": 3}, [3] * 4), given=OWN_HOST)
def widths_of_the_convolutions(config):
    return [layer.out_channels for layer in layers_of(config, torch.nn.Conv2d)]


@effect("task.host.kernels", ([5, 3, 1], [5, 3, 1]), (None, [3, 3, 3]))
def sizes_of_the_kernels(config):
    return [layer.kernel_size[0] for layer in layers_of(config, torch.nn.Conv2d)]


@effect("task.host.pools", ([1, 1, 1], [8, 8, 8]), ([2, 1, 2], [4, 4, 2]))
def side_of_each_blocks_output(config):
    task = load_task(config.task)
    host = task.build_host()
    return [host.forward_to_segment(slot, task.example_inputs).size(-1) for slot in config.slots]


@effect("task.host.flatten", (False, 8), (True, 8 * 4 * 4))
def inputs_of_the_head(config):
    return layers_of(config, torch.nn.Linear)[-1].in_features


@effect("task.host.norm", (True, 3), (False, 0))
def batch_norms(config):
    return len(layers_of(config, torch.nn.BatchNorm2d))


@effect("task.host.heads", (1, [1] * 3), (4, [4] * 3), given=TEXT)
def heads_of_each_block(config):
    return [each.heads for each in layers_of(config, torch.nn.Module) if hasattr(each, "heads")]


@effect("task.host.mlp_ratio", (0, 3 * 8), (5, 5 * 8), (6, 6 * 8), given=TEXT)
def widest_layer(config):
    """Without an MLP, it is the projection to queries, keys and values."""
    return max(layer.out_features for layer in layers_of(config, torch.nn.Linear))


@effect("task.vocab_size", (260, 260), (280, 280), given=TEXT)
def tokens_that_the_host_predicts(config):
    task = load_task(config.task)
    return task.build_host()(task.example_inputs).size(-1)


@effect(
    "task.host.slots",
    (["body.1"], ["body.1"]),
    (["stem", "body"], ["stem", "body"]),
    given=OWN_HOST,
)
def submodules_that_have_slots(config):
    return [site.submodule for site in load_task(config.task).sites.values()]


# The host's training


def host_optimizer(config):
    return episode_for(config).trainer.optimizers.by_part["host"]


@effect("task.optimizer", ("sgd", [True, False]), ("adamw", [False, True]))
def is_sgd_and_is_adamw(config):
    optimizer = host_optimizer(config)
    return [isinstance(optimizer, kind) for kind in (torch.optim.SGD, torch.optim.AdamW)]


@effect("task.lr", (0.01, (0.01, 0.9, 0)), (0.2, (0.2, 0.9, 0)))
@effect("task.momentum", (0, (0.05, 0, 0)), (0.5, (0.05, 0.5, 0)))
@effect("task.weight_decay", (None, (0.05, 0.9, 0)), (0.1, (0.05, 0.9, 0.1)))
def learning_rate_momentum_and_weight_decay(config):
    (group,) = host_optimizer(config).param_groups
    return group["lr"], group["momentum"], group["weight_decay"]


@effect("hardware.amp", (False, {torch.float32}), (True, {torch.bfloat16}))
@effect(
    "hardware.amp_dtype",
    ("float16", {torch.float16}),
    ("bfloat16", {torch.bfloat16}),
    given={"hardware.amp": True},
)
def precision_of_the_hosts_outputs(config):
    episode, seen = episode_for(config), set()
    episode.model.host.register_forward_hook(lambda _host, _inputs, out: seen.add(out.dtype))
    episode.step()
    return seen


@effect("hardware.compile", (False, set()), (True, {"ConvBlock.forward", "evaluate"}))
def functions_that_are_compiled(config):
    compiled = set()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", lambda f, **_: compiled.add(f.__qualname__) or f)
        episode_for(config)
        learner_for(config)
    return compiled


# The policy


@effect("policy.name", ("never", NeverTamiyo), ("heuristic", HeuristicTamiyo))
def class_of_the_policy(config):
    policy = learner_for(config).policies(1)[0](0)
    return type(getattr(policy, "for_seeds", policy))


@effect(
    "policy.recipe", ("seed.yaml", ["conv_small"]), ("empty.yaml", []), given=ONE_SEED | {"envs": 1}
)
def blueprints_grown(config):
    return [seed.blueprint for seed in first_round(config)[0].trace.grown]


@effect("memory_size", (4, (80, 4)), (8, (80, 8)), given={"budget": "batches"})
@effect("use_telemetry", (True, (80, 16)), (False, (80 - 3 * 10, 16)), given={"budget": "batches"})
def sizes_of_the_networks_input_and_memory(config):
    network = learner_for(config).network
    assert isinstance(network, ActorCritic)
    return network.feature_net[0].in_features, network.lstm.hidden_size


FORKING = {"policy.name": "slotwise", "episode_length": 4, "group_size": 1}


@effect("policy.warm_start", (None, 0), ("forks", 2 * 2), given=FORKING)
@effect(
    "policy.warm_start_rounds",
    (1, 1 * 2),
    (3, 3 * 2),
    given=FORKING | {"policy.warm_start": "forks"},
)
def hosts_forked_before_the_first_round(config):
    learner, folder = make_learner(scenario := load_scenario(config)), tempfile.mkdtemp(dir=".")
    with pool_for(scenario) as pool:
        learner.prepare(pool, Path(folder), print)
    return len(list(Path(folder).glob("forks/*.gz")))


ASSORTED = {"task.dataset": "assorted", "vary_hosts": True, "policy.name": "slotwise"}


@effect("policy.regression_hosts", (0, 0), (3, 3), given=ASSORTED)
def regression_hosts_that_are_forked(config):
    return sum(isinstance(host.mix, RegressionMix) for host in forked_hosts(config).values())


@effect("ppo.race_episodes", (0, 0), (40, 5), (72, 9), given={"rounds": 100, "envs": 8})
def rounds_of_the_race(config):
    race = race_for(scenario := load_scenario(config))
    assert make_learner(scenario).is_warming_up() == bool(race)
    return race.rounds_left if race else 0


# The heuristic

HEURISTIC = {"policy.name": "heuristic"}
SEEDS_IN_TURN = HEURISTIC | {"policy.heuristic.blueprints": ["conv_light", "norm"]}


def heuristics_actions(config, qualities=(50.0,) * 20, seeds=()):
    """Return its action at each step of 25, on a host whose loss falls by 10% a step.

    `seeds` has the report of the host's only seed at each step, or None.
    """
    policy, tracker, actions = learner_for(config).policies(1)[0](0), SignalTracker(), []
    for step, (quality, seed) in enumerate(zip_longest(qualities, seeds)):
        reports = reports_with(*filter(None, [seed]))
        signals = tracker.update(step_metrics(step, 0.9**step, quality), reports)
        actions.append(policy.decide(signals, reports, action_masks(reports, 3)).action)
    return actions


def germinations(config, **host):
    actions = enumerate(heuristics_actions(config, **host))
    return {step: action for step, action in actions if action.op == "GERMINATE"}


@effect("policy.heuristic.stable_threshold", (0.09, None), (0.11, (1, 12)), given=HEURISTIC)
@effect("policy.heuristic.stable_steps", (2, (2, 12)), (5, (5, 12)), given=HEURISTIC)
@effect("policy.heuristic.plateau_threshold", (1.9, None), (2.1, (1, 12)), given=HEURISTIC)
@effect("policy.heuristic.plateau_steps", (3, (3, 12)), (6, (6, 12)), given=HEURISTIC)
@effect("policy.heuristic.last_germination", (0.2, (1, 5)), (0.6, (1, 15)), given=HEURISTIC)
def first_and_last_germination_while_each_step_adds_two_points(config):
    steps = list(germinations(config, qualities=range(10, 50, 2)))
    return (steps[0], steps[-1]) if steps else None


@effect("policy.heuristic.tempo", (3, {3}), (8, {8}), given=HEURISTIC)
def tempos_chosen(config):
    return {action.tempo for action in germinations(config).values()}


@effect(
    "policy.heuristic.blueprints",
    (["norm"], ["norm", "norm", "norm"]),
    (["depthwise", "norm"], ["depthwise", "norm", "depthwise"]),
    given=HEURISTIC,
)
def first_three_blueprints(config):
    return [action.blueprint for action in germinations(config).values()][:3]


@effect("policy.heuristic.min_contribution", (4, "FOSSILIZE"), (6, "PRUNE"), given=HEURISTIC)
@effect("policy.heuristic.trend_decay", (0.6, "FOSSILIZE"), (0.7, "PRUNE"), given=HEURISTIC)
@effect("policy.heuristic.ransomware_margin", (4, "PRUNE"), (5, "FOSSILIZE"), given=HEURISTIC)
def fate_of_a_seed_that_contributes_five_points(config):
    """The host gained 10 points a step before the seed, and 5 in all in the 4 steps since.

    With a decay of 0.5, 0.6 or 0.7, that is 4.4, 8.1 or 12.7 points short of the trend.
    """
    held = seed_report("mid", SeedStage.HOLDING, 5.0, age=4)
    return heuristics_actions(config, (30, 40, 50, 55), (None, None, None, held))[-1].op


NO_EMBARGO = SEEDS_IN_TURN | {"policy.heuristic.embargo_steps": 0}
HALVING = NO_EMBARGO | {"policy.heuristic.penalty_decay": 0.5}
NO_PENALTY = SEEDS_IN_TURN | {"policy.heuristic.penalty_decay": 0}


@effect("policy.heuristic.embargo_steps", (0, 0), (4, 4), given=NO_PENALTY)
@effect("policy.heuristic.penalty_decay", (0.5, 1), (0.8, 5), given=NO_EMBARGO)
@effect("policy.heuristic.penalty_limit", (0.6, 0), (0.1, 3), given=HALVING)
def steps_until_a_pruned_blueprint_is_grown_again(config):
    """A prune's penalty is the decay to the power of one more than the steps since."""
    seeds = [seed_report("mid", stage) for stage in (SeedStage.TRAINING, SeedStage.PRUNED)]
    grown = germinations(config, seeds=seeds)
    return min(step for step, action in grown.items() if action.blueprint == "conv_light") - 1


# Rewards and telemetry


def two_step_trace(losses, qualities, seeds):
    tracker, states = SignalTracker(), []
    for step, (loss, quality, seed) in enumerate(zip(losses, qualities, seeds, strict=True)):
        reports = reports_with(*filter(None, [seed]))
        metrics = replace(step_metrics(step, loss, quality), episode_length=2)
        states.append(HostState(tracker.update(metrics, reports), reports))
    steps = [Step(TamiyoDecision(act("WAIT"), "test"), (), undone) for undone in (False, True)]
    final = Metrics(losses[-1], qualities[-1])
    return EpisodeTrace(states, steps, final, None, Measure.ACCURACY, 1, "cpu", None, 0.0)


def worked_example():
    """Return an episode that leads by 0.3 and then 0.4 nats, and by 10 and then 25 points.

    Its seed trains, and then holds with a contribution of 4. Its second step is rolled back.
    """
    seeds = None, seed_report("mid", SeedStage.TRAINING), seed_report("mid", SeedStage.HOLDING, 4)
    own = two_step_trace((2, 1.5, 1.4), (10, 30, 50), seeds)
    return PairedEpisode(own, two_step_trace((2, 1.8, 1.8), (10, 20, 25), [None] * 3), 0, 0.5)


def lessons(config, *updates):
    """Return the rewards and the debug flag that a learner gets in each of several rounds."""
    scenario, given = load_scenario(config), []
    learner = make_learner(scenario)

    def learn(_episodes, rewards, debug):
        given.append((rewards[0], debug))
        return updates[len(given) - 1]

    learner.learn = learn
    folder = Path(tempfile.mkdtemp(dir="."))
    trainer = Trainer(scenario, learner, place(scenario.hardware, config.envs), folder)
    for _ in updates:
        trainer.finish_round([worked_example()])
    return given


FREE = NEVER | {"rewards.upkeep": 0, "rewards.rollback_charge": 0}
BY_LOSS, BY_CONTRIBUTION = ({"rewards.family": name} | FREE for name in ("loss", "contribution"))


@effect(
    "rewards.family",
    ("gain", [35 * 0.3, 35 * 0.1]),
    ("loss", [35 * 0.5, 35 * 0.1]),
    ("contribution", [0.2, 4 - 0.2]),
    given=FREE,
)
@effect("rewards.mode", ("shaped", [10.5, 3.5]), ("sparse", [0, 14]), given=FREE)
@effect("rewards.measure", ("loss", [10.5, 3.5]), ("quality", [10, 15]), given=FREE)
@effect("rewards.loss_scale", (None, [10.5, 3.5]), (10, [3, 1]), given=FREE)
@effect("rewards.upkeep", (0, [10.5, 3.5]), (1, [9.5, 2.5]), given=FREE)
@effect("rewards.rollback_charge", (0, [10.5, 3.5]), (3, [10.5, 0.5]), given=FREE)
@effect("rewards.max_fall", (2, [2, 2]), (None, [35 * 0.5, 35 * 0.1]), given=BY_LOSS)
@effect("rewards.stage_potential", (0, [0, 4]), (1, [2, 4 - 2]), given=BY_CONTRIBUTION)
def rewards_of_the_worked_example(config):
    return lessons(config, Update())[0][0]


@effect("telemetry.anomaly_level", ("DEBUG", [2, 3]), ("NORMAL", []), given=NEVER)
@effect("telemetry.anomaly_rounds", (0, []), (1, [2]), given=NEVER)
def rounds_of_three_that_are_debugged_after_an_anomaly_in_the_first(config):
    anomalous = Update({"discarded": 1, "ratio_min": 1, "ratio_max": 1, "explained_variance": 0})
    given = lessons(config, anomalous, Update(), Update())
    return [number for number, (_, debug) in enumerate(given, 1) if debug]


@effect("telemetry.level", ("NORMAL", False), ("DEBUG", True), given=ONE_STEP | {"rounds": 1})
def the_log_has_debugging_figures(config):
    (line,) = events_of(run(config).run_dir, "round")
    return "debug/" in str(line["update"])


# PPO

PLAIN_PPO = {
    "ppo_epochs": 1,
    "ppo": {
        "gamma": 1,
        "gae_lambda": 1,
        "target_kl": None,
        "max_ratio": None,
        "max_grad_norm": 1e6,
    },
}


def agent_and_round(config, rewards=(1.0, -1.0), ratios=(1.0, 1.0)):
    """Return a new PPO agent whose value head gives 0, and a round of two episodes for it.

    Each has two steps, waits and then germinates, and is paid its entry of `rewards` at the end.
    Its actions are its entry of `ratios` times as likely now as when they were taken.
    """
    agent = learner_for(config).agent
    network, space = agent.network, agent.network.space
    for parameter in network.value_head[-1].parameters():
        parameter.data.zero_()
    rows = [
        Trajectory(
            observations=torch.randn(3, network.feature_net[0].in_features),
            twin_leads=torch.zeros(3, 2),
            legal=torch.ones(2, 6, 3, dtype=torch.bool),
            actions=torch.tensor([space.encode(act("WAIT")), space.encode(germinate())]),
            log_probs=torch.zeros(2),
            rewards=torch.tensor([0.0, reward]),
            space=space,
            affordable=torch.ones(3, len(space.blueprints), dtype=torch.bool),
        )
        for reward in rewards
    ]
    buffer = RolloutBuffer(rows)
    log_probs = buffer.evaluate_actions(network)[1].detach()
    buffer.log_probs = log_probs - torch.tensor(ratios).log()[:, None]
    return agent, buffer


@effect("ppo.lr", (1e-3, (1e-3, 1e-3)), (1e-2, (1e-2, 1e-2)), given=PLAIN_PPO, tolerance=0.01)
@effect("ppo.bias_lr", (None, (1.5e-4,) * 2), (0.1, (1.5e-4, 0.1)), given=PLAIN_PPO, tolerance=0.01)
def first_step_of_the_op_heads_weights_and_bias(config):
    """Adam's first step is as long as its learning rate."""
    agent, buffer = agent_and_round(config, ratios=(1.2, 0.8))
    head = agent.network.op_head
    before = {each: each.detach().clone() for each in (head.weight, head.bias)}
    agent.update(buffer)
    return tuple((new - old).abs().max().item() for new, old in before.items())


@effect("ppo.momentum", (0, 0), (0.7, 0.7))
def adams_first_beta(config):
    return learner_for(config).agent.optimizer.param_groups[0]["betas"][0]


THREE_STILL_EPOCHS = PLAIN_PPO | {"ppo_epochs": 3, "ppo.lr": 1e-8}


@effect("ppo_epochs", (1, 1), (4, 4), given=PLAIN_PPO)
@effect("ppo.target_kl", (0.09, 1), (0.1, 3), given=THREE_STILL_EPOCHS)
@effect("ppo.max_ratio", (1.4, 1), (1.6, 3), given=THREE_STILL_EPOCHS)
def gradient_steps_in_an_update(config):
    """Ratios of 1.5 and 0.5 make a KL of 0.144, which is 1.5 times 0.096."""
    agent, buffer = agent_and_round(config, ratios=(1.5, 0.5))
    agent.update(buffer)
    return agent.optimizer.state[agent.network.op_head.bias]["step"].item()


@effect("ppo.clip_ratio", (0.1, 0.1), (0.3, 0.3), (0.9, 0.5), given=PLAIN_PPO)
def objective_once_both_ratios_have_moved_by_half(config):
    agent, buffer = agent_and_round(config, ratios=(1.5, 0.5))
    return -agent.update(buffer).stats["policy_loss"]


@effect("ppo.gae_lambda", (0.25, 0.25), (1, 1), given=PLAIN_PPO)
@effect("ppo.gamma", (0, 0.5), (0.5, 0.75), (1, 1), given=PLAIN_PPO)
def first_steps_advantage_over_the_seconds(config):
    """The winner's values are -1 and its errors 1 - gamma and 2, in a spread of 2."""
    agent, buffer = agent_and_round(config)
    return math.sqrt(4 * agent.update(buffer).stats["value_loss"] - 1)


@effect(
    "ppo.value_clip",
    (0.05, 0.05),
    (0.1, 0.1),
    given=PLAIN_PPO | {"ppo_epochs": 2, "ppo.lr": 0.03},
)
def value_progress_that_counts_in_the_second_epoch(config):
    """The values start one spread from their targets, and one step takes them past the clip."""
    agent, buffer = agent_and_round(config)
    weight = agent.network.value_head[0].weight.data
    weight.zero_()[:, -1] = 1  # it reads only how an episode stands among its peers
    return 1 - math.sqrt(2 * agent.update(buffer).stats["value_loss"])


@effect("ppo.value_coef", (0, 0), (0.5, 0.5), (2, 2), given=PLAIN_PPO)
def gradient_of_a_value_that_is_one_spread_too_high(config):
    agent, buffer = agent_and_round(config)
    bias = agent.network.value_head[-1].bias
    bias.data.fill_(1)
    agent.update(buffer)
    return bias.grad.item()


@effect("ppo.max_grad_norm", (0.01, 0.01), (0.05, 0.05), given=PLAIN_PPO)
def norm_of_the_gradient_that_adam_gets(config):
    agent, buffer = agent_and_round(config)
    agent.update(buffer)
    gradients = [each.grad for each in agent.network.parameters() if each.grad is not None]
    return torch.nn.utils.get_total_norm(gradients).item()


def entropy_bonus(config, bias_of):
    """Return the weight with which round 3 pulls a head's bias towards more entropy.

    Nothing is paid, so only the bonus pulls. The policy is all but certain of its op.
    """
    agent, buffer = agent_and_round(config, rewards=(0.0, 0.0))
    agent.rounds_done, network = 2, agent.network
    network.op_head.bias.data[0] = 10
    bias = bias_of(network)
    (uphill,) = torch.autograd.grad(buffer.evaluate_actions(network)[2].mean(), bias)
    agent.update(buffer)
    return (-bias.grad.dot(uphill) / uphill.dot(uphill)).item()


BONUS = PLAIN_PPO | {"ppo.entropy_coef": 0.1}
ANNEALED = BONUS | {"entropy_anneal_rounds": 2}


@effect("ppo.entropy_coef", (0, 0), (0.1, 0.1), given=PLAIN_PPO)
@effect("entropy_anneal_rounds", (0, 0.1), (4, 0.05), (8, 0.075), given=BONUS)
@effect("ppo.entropy_coef_end", (0, 0), (0.03, 0.03), given=ANNEALED)
@effect("ppo.entropy_floor", (0, 0), (0.02, 0.02), given=ANNEALED, tolerance=0.01)
def entropy_bonus_of_the_op(config):
    return entropy_bonus(config, lambda network: network.op_head.bias)


@effect("ppo.detail_entropy", (0, 0), (1, 0.1), (3, 0.3), given=BONUS, tolerance=0.01)
def entropy_bonus_of_the_blueprint(config):
    return entropy_bonus(config, lambda network: network.detail_heads[0].logits.bias)


# These settings need files, processes or a user's code. Each is shown by the test that is named.
ELSEWHERE = {
    "seed": "the_same_seed_gives_the_same_history",
    "dual_ab": "dual_ab_trains_two_policies_round_by_round_on_the_same_hosts",
    "logger": "wandb_gets_the_settings_and_each_round_under_one_id",
    "required_plugins": "a_run_records_its_origin_and_does_not_run_again_without_its_plugin",
    "vary_hosts": "every_kind_is_both_trained_on_and_held_out",
    "task.dataset": "the_data_set_is_looked_for_in_its_folder",
    "task.data_dir": "the_data_set_is_looked_for_in_its_folder",
    "task.name": "the_mnists",
    "task.train": "the_settings_name_the_splits_outright",
    "task.val": "the_settings_name_the_splits_outright",
    "task.test": "the_settings_name_the_splits_outright",
    "task.labels": "a_table_gives_the_labels",
    "task.label": "a_numeric_label_is_a_quantity_when_asked",
    "task.regression": "a_numeric_label_is_a_quantity_when_asked",
    "task.categorical": "many_categories_stay_whole_when_they_are_named",
    "task.numeric": "a_row_number_is_left_out_unless_it_is_named",
    "task.read_as": "a_new_run_leaves_out_the_leaks_that_an_earlier_one_keeps",
    "task.missing": "a_word_among_numbers_is_a_gap_when_it_is_named",
    "task.decimal": "a_number_with_two_readings_needs_the_decimal_mark",
    "task.day_first": "a_date_with_two_readings_needs_the_order",
    "task.drop": "a_column_that_may_give_the_splits_is_refused_until_it_is_named",
    "task.kwargs": "a_task_and_a_reward_get_their_settings",
    "rewards.kwargs": "a_task_and_a_reward_get_their_settings",
    "policy.kwargs": "a_policy_has_its_settings_in_a_run_a_resume_and_grow",
    "policy.init_from": "init_from_restores_the_weights_and_the_normaliser",
    "policy.forks": "forks_are_kept_and_never_played_again",
    "policy.network._target_": "all_three_stand_in_and_are_run_again_only_if_trusted",
    "policy.network.kwargs": "all_three_stand_in_and_are_run_again_only_if_trusted",
    "trainer._target_": "all_three_stand_in_and_are_run_again_only_if_trusted",
    "trainer.kwargs": "all_three_stand_in_and_are_run_again_only_if_trusted",
    "blueprints.kwargs": "a_blueprints_settings_follow_its_policy_and_its_seeds",
    "callbacks.names": "a_callback_hears_the_run_and_stops_it_until_more_rounds_are_asked_for",
    "callbacks.kwargs": "a_callback_hears_the_run_and_stops_it_until_more_rounds_are_asked_for",
    "features.names": "features_reach_the_network_and_its_file_asks_for_them",
    "features.kwargs": "features_reach_the_network_and_its_file_asks_for_them",
    "learner.name": "a_learner_takes_ppos_place_and_resumes_exactly",
    "learner.kwargs": "a_learner_takes_ppos_place_and_resumes_exactly",
    "hardware.backend": "each_backend_picks_its_devices",
    "hardware.devices": "environments_are_spread_over_the_devices",
    "hardware.workers": "environments_are_spread_over_the_devices",
    "hardware.address": "losing_one_of_two_nodes_in_mid_round_leaves_the_history_unchanged",
    "hardware.hang_seconds": "a_worker_that_dies_and_one_that_hangs_are_replaced",
    "hardware.kernels": "with_no_compiler_auto_says_so_in_one_line_and_fused_refuses",
    "hardware.deterministic": "kernels_are_deterministic_within_an_episode_on_a_device",
}


@pytest.fixture(scope="module", autouse=True)
def _in_a_folder_with_texts_and_recipes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("settings")
    for count in (40, 60):
        (folder / f"{count}.txt").write_text(marked(stories(count)), "utf-8")
    write_recipe(folder / "empty.yaml")
    write_recipe(folder / "seed.yaml", germinate(blueprint="conv_small"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield


def nested(name, value):
    return reduce(lambda inner, key: {key: inner}, reversed(name.split(".")), value)


@pytest.mark.parametrize("setting", EFFECTS)
def test_the_setting_has_its_effect(setting):
    measure, cases, given, tolerance = EFFECTS[setting]
    assert any(expected != cases[0][1] for _, expected in cases), "Give results that differ."
    for value, expected in cases:
        changes = [nested(*each) for each in (*given.items(), (setting, value))]
        found = measure(tiny_config(**reduce(overlay, changes)))
        if np.issubdtype(np.asarray(expected).dtype, np.number):
            expected = pytest.approx(expected, rel=tolerance, abs=1e-6)
        assert found == expected, f"{measure.__name__}, with {setting}={value}"


def test_no_setting_is_left_out():
    assert sorted([*EFFECTS, *ELSEWHERE]) == sorted(leaves(TrainingConfig))


def test_the_tests_that_are_named_for_settings_exist():
    source = "".join(path.read_text("utf-8") for path in Path(__file__).parent.rglob("test_*.py"))
    assert {name for name in ELSEWHERE.values() if f"def test_{name}(" not in source} == set()
