"""Every setting, changed alone, changes what a real run does."""

import json
from functools import reduce

import pytest
import torch

import esper
from esper import EsperError, TrainingConfig
from esper.config import flattened, overlay
from esper.config.schema import leaves
from tests.support import events_of, marked, saved_weights, stories, text_task, tiny_config, untimed

SMALLEST = {"n_episodes": 1, "task": {"val_size": 80}}
TWO_ROUNDS = {"n_episodes": 2, "max_epochs": 3}
ANNEALED = TWO_ROUNDS | {
    "entropy_anneal_episodes": 1,
    "ppo.entropy_coef_end": 0.0,
    "ppo.entropy_floor": 0.0,
}
HEURISTIC = {
    "policy.name": "heuristic",
    "n_envs": 1,
    "max_epochs": 16,
    "policy.heuristic.last_germination": 1.0,
}
PRUNING = HEURISTIC | {
    "policy.heuristic.blueprints": ["norm", "depthwise"],
    "policy.heuristic.min_contribution": 1000,
    "policy.heuristic.embargo_steps": 0,
    "policy.heuristic.penalty_decay": 1.0,
    "policy.heuristic.penalty_limit": 0.3,
    "slots": ["mid", "late"],
    "max_seeds": 1,
}
SKIPPING = PRUNING | {"policy.heuristic.blueprints": ["norm", "norm", "depthwise"]}
SUSPICIOUS = HEURISTIC | {
    "policy.heuristic.trend_decay": 1.0,
    "policy.heuristic.ransomware_margin": 0.0,
    "policy.heuristic.min_contribution": 0.0,
    "policy.heuristic.plateau_threshold": 1000,
    "policy.heuristic.plateau_steps": 7,
    "policy.heuristic.blueprints": ["conv_heavy"],
    "task.batches_per_step": 5,
    "n_envs": 5,
    "group_size": 1,
}
SCRIPTED = {"policy.name": "scripted", "policy.recipe": "idle.yaml"}
SHAPELESS = {f"task.host.{name}": None for name in ("channels", "kernels", "pools")}
TEXT = flattened({"task": text_task("stories.txt")}) | {"max_epochs": 3}
OWN_HOST = {"task.host._target_": "tests.support.UsersNet"}

# The setting, its new value, and the circumstances in which it is meant to matter.
CHANGES = {
    "n_episodes": (2, {}),
    "n_envs": (3, {}),
    "max_epochs": (5, {}),
    "ppo_updates_per_batch": (1, {}),
    "lstm_hidden_dim": (8, {}),
    "entropy_anneal_episodes": (1, TWO_ROUNDS),
    "seed": (1, {}),
    "group_size": (1, {}),
    "share_seed_weights": (True, {"share_seed_weights": False}),
    "slots": (["late"], {}),
    "max_seeds": (1, {}),
    "advance": ("manual", {}),
    "gates": ("strict", {}),
    "use_telemetry": (False, {}),
    "gradient_telemetry_stride": (1, {}),
    "rent_weight": (2, {}),
    "budget": ("compute", {}),
    "budget_range": ([2, 3], {}),
    "task.host.channels": ([4, 4, 4], {}),
    "task.host.kernels": ([5, 1, 1], {}),
    "task.host.pools": ([1, 1, 1], {}),
    "task.host.width": (4, SHAPELESS),
    "task.host.depth": (4, SHAPELESS),
    "task.host.norm": (False, {}),
    "task.host.heads": (1, TEXT),
    "task.host.mlp_ratio": (1, TEXT),
    "task.host._target_": ("tests.support.UsersNet", {}),
    "task.host.kwargs": ({"width": 4}, OWN_HOST),
    "task.host.slots": (["body.1"], OWN_HOST),
    "task.path": ("fewer.txt", TEXT),
    "task.image_size": (6, {}),
    "task.vocab_size": (260, TEXT),
    "task.context": (4, TEXT),
    "task.optimizer": ("adamw", {}),
    "task.batch_size": (16, {}),
    "task.batches_per_step": (3, {}),
    "task.val_size": (100, {}),
    "task.step_val_size": (20, {}),
    "task.flip": (True, {}),
    "task.shift": (1, {}),
    "task.lr": (0.01, {}),
    "task.momentum": (0, {}),
    "task.weight_decay": (0.1, {}),
    "policy.name": ("random", {}),
    "policy.recipe": ("grow.yaml", SCRIPTED),
    "policy.init_from": ("earlier", {}),
    "policy.warm_start": ("heuristic", {}),
    "policy.warm_start_rounds": (1, {"policy.warm_start": "heuristic"}),
    "policy.heuristic.blueprints": (["depthwise"], HEURISTIC),
    "policy.heuristic.tempo": (8, HEURISTIC),
    "policy.heuristic.stable_threshold": (0, HEURISTIC),
    "policy.heuristic.stable_steps": (10, HEURISTIC),
    "policy.heuristic.plateau_threshold": (0, HEURISTIC),
    "policy.heuristic.plateau_steps": (10, HEURISTIC),
    "policy.heuristic.last_germination": (0, HEURISTIC),
    "policy.heuristic.min_contribution": (1000, SUSPICIOUS),
    "policy.heuristic.trend_decay": (0, SUSPICIOUS),
    "policy.heuristic.ransomware_margin": (1000, SUSPICIOUS),
    "policy.heuristic.embargo_steps": (20, PRUNING),
    "policy.heuristic.penalty_decay": (0, SKIPPING),
    "policy.heuristic.penalty_limit": (10, SKIPPING),
    "rewards.family": ("loss", {}),
    "rewards.mode": ("sparse", {}),
    "rewards.measure": ("quality", {}),
    "rewards.loss_scale": (1, {}),
    "rewards.upkeep": (1, {}),
    "rewards.stage_potential": (3, {"rewards.family": "contribution"}),
    "rewards.max_fall": (0.001, {"rewards.family": "loss"}),
    "hardware.amp": (True, {}),
    "hardware.amp_dtype": ("float16", {"hardware.amp": True}),
    "unseen_rate": (0.1, {}),
    "ppo.lr": (0.01, {}),
    "ppo.bias_lr": (0.1, {}),
    "ppo.race_episodes": (1, TWO_ROUNDS),
    "ppo.momentum": (0, {}),
    "ppo.clip_ratio": (1e-5, {}),
    "ppo.value_clip": (1e-5, {}),
    "ppo.value_coef": (0, {}),
    "ppo.gamma": (0.5, {}),
    "ppo.gae_lambda": (0.5, {}),
    "ppo.target_kl": (1e-9, {}),
    "ppo.max_ratio": (1, {}),
    "ppo.max_grad_norm": (1e-6, {}),
    "ppo.entropy_coef": (1, {}),
    "ppo.entropy_coef_end": (1, ANNEALED),
    "ppo.entropy_floor": (100, ANNEALED),
    "ppo.detail_entropy": (1000, {}),
}

# These leave a healthy run's numbers alone, or need more than the digits.
ELSEWHERE = {
    "task.dataset": "test_the_data_settings_reach_the_loader",
    "task.data_dir": "test_the_data_settings_reach_the_loader",
    "task.name": "tasks/test_vision_sets.py",
    **{f"task.{key}": "tasks/test_users_splits.py" for key in ("train", "val", "test", "labels")},
    "task.label": "tasks/test_users_splits.py",
    **{f"task.{key}": "tasks/test_tables.py" for key in ("regression", "categorical", "drop")},
    "policy.network._target_": "api/test_own_parts.py",
    "policy.network.kwargs": "api/test_own_parts.py",
    "blueprints.kwargs": "api/test_registered_parts.py",
    "callbacks.kwargs": "api/test_registered_parts.py",
    "callbacks.names": "api/test_registered_parts.py",
    "features.kwargs": "api/test_registered_parts.py",
    "features.names": "api/test_registered_parts.py",
    "learner.kwargs": "api/test_registered_parts.py",
    "learner.name": "api/test_registered_parts.py",
    "policy.forks": "simic/test_slotwise.py",
    "policy.regression_hosts": "tasks/test_assorted.py",
    "policy.kwargs": "api/test_registered_parts.py",
    "rewards.kwargs": "api/test_registered_parts.py",
    "task.kwargs": "api/test_registered_parts.py",
    "trainer._target_": "api/test_own_parts.py",
    "trainer.kwargs": "api/test_own_parts.py",
    "hardware.kernels": "workers/test_choosing.py",
    "hardware.deterministic": "tolaria/test_meta_device.py",
    "vary_hosts": "tasks/test_mix.py",
    "hardware.compile": "test_compile_reaches_the_host_and_the_network",
    "hardware.backend": "workers/test_hardware.py",
    "hardware.devices": "workers/test_hardware.py",
    "hardware.workers": "workers/test_workers.py",
    "hardware.hang_seconds": "cli/test_faults.py",
    "logger": "nissa/test_loggers.py",
    "required_plugins": "api/test_provenance.py",
    "dual_ab": "cli/test_sweeps.py",
    "telemetry.level": "test_the_telemetry_settings_reach_the_update",
    "telemetry.anomaly_level": "test_the_telemetry_settings_reach_the_update",
    "telemetry.anomaly_rounds": "test_the_telemetry_settings_reach_the_update",
    "hardware.address": "workers/test_ray.py",
    "rewards.rollback_charge": "tolaria/test_rollback.py",
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder, known = tmp_path_factory.mktemp("knobs"), {}
    (folder / "stories.txt").write_text(marked(stories()), "utf-8")
    (folder / "fewer.txt").write_text(marked(stories(40)), "utf-8")
    (folder / "idle.yaml").write_text("actions: []")
    (folder / "grow.yaml").write_text(
        "actions: [{step: 0, op: GERMINATE, slot: mid, blueprint: norm}]"
    )
    esper.train(tiny_config(seed=7, **SMALLEST), run_dir=folder / "earlier", quiet=True)

    def run(dotted):
        key = json.dumps(dotted)
        if key not in known:
            config = tiny_config(**reduce(overlay, map(nested, dotted.items()), SMALLEST))
            result = esper.train(config, run_dir=str(len(known)), quiet=True)
            learned = config.policy.name == "lstm"
            known[key] = untimed(result.history), learned and saved_weights(result.run_dir).tolist()
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield run


def nested(setting):
    name, value = setting
    return reduce(lambda inner, key: {key: inner}, reversed(name.split(".")), value)


def test_no_setting_is_left_out():
    assert {*CHANGES, *ELSEWHERE} == set(leaves(TrainingConfig))


@pytest.mark.parametrize("name", CHANGES)
def test_the_setting_changes_the_run(outcome, name):
    value, circumstances = CHANGES[name]
    changed = outcome(circumstances | {name: value}) != outcome(circumstances)
    assert changed


def test_the_data_settings_reach_the_loader(train, tmp_path):
    (tmp_path / "data_batch_1.bin").touch()
    with pytest.raises(EsperError, match=f"CIFAR-10 is incomplete: {tmp_path}"):
        train(task={"dataset": "cifar10", "data_dir": tmp_path})


@pytest.mark.parametrize(
    ("telemetry", "debugged"),
    [
        ({}, [False, True]),
        ({"level": "DEBUG"}, [True, True]),
        ({"anomaly_level": "NORMAL"}, [False, False]),
        ({"anomaly_rounds": 0}, [False, False]),
    ],
)
def test_the_telemetry_settings_reach_the_update(train, telemetry, debugged):
    run_dir = train(telemetry=telemetry, ppo={"lr": 0.5}).run_dir
    assert ["debug/" in str(line["update"]) for line in events_of(run_dir, "round")] == debugged


def test_compile_reaches_the_host_and_the_network(train, monkeypatch):
    compiled = set()
    monkeypatch.setattr(torch, "compile", lambda f, **_: compiled.add(f.__qualname__) or f)
    train()
    assert not compiled
    train(hardware={"compile": True})
    assert compiled == {"ConvBlock.forward", "evaluate"}
