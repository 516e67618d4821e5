"""A program that uses every name and argument that commit e220da5 documents. It never changes."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import esper
from tests.release.models import cnn, images

HOST = "tests.release.models.cnn"
PRESETS = (
    *("cifar10", "cifar10_stable", "cifar10_deep", "cifar10_blind", "digits", "tinystories"),
    *("generalist", "generalist_transformer"),
)
RECIPE = """
format: 1
actions:
  - {step: 0, op: GERMINATE, slot: late, blueprint: conv_small, style: GATED_GATE, tempo: 3}
"""
sgd = partial(torch.optim.SGD, lr=0.05)


def small_config():
    config = esper.TrainingConfig.for_digits()
    config.n_episodes, config.n_envs, config.max_epochs = 1, 2, 3
    config.ppo_updates_per_batch, config.lstm_hidden_dim, config.entropy_anneal_episodes = 2, 4, 2
    config.hardware.backend, config.hardware.workers = "cpu", 1
    config.task.batches_per_step = 1
    return config


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path / "recipe.yaml"


def test_configs(tmp_path):
    for name in PRESETS:
        config = getattr(esper.TrainingConfig, f"for_{name}")()
        assert esper.TrainingConfig.from_dict(values=config.to_dict()) == config
    config = esper.TrainingConfig(n_episodes=3, n_envs=2, max_epochs=4, lstm_hidden_dim=8)
    values = config.to_dict()
    assert [values[key] for key in ("n_episodes", "n_envs", "max_epochs")] == [3, 2, 4]
    assert values["chunk_length"] == config.chunk_length == 4
    (tmp_path / "config.json").write_text(json.dumps(values))
    assert esper.TrainingConfig.from_json_path(path=tmp_path / "config.json") == config
    assert esper.TrainingConfig.from_dict({"task": "digits"}).task.dataset == "digits"
    with pytest.raises(esper.ConfigError) as refused:
        esper.TrainingConfig.from_dict({"n_envs": 0})
    assert isinstance(refused.value, esper.EsperError) and isinstance(refused.value, ValueError)


def test_train_resume_evaluate_and_report(tmp_path, recipe):
    config, run_dir = small_config(), tmp_path / "run"
    config.task.host._target_, config.task.host.kwargs = HOST, {"width": 3}
    result = esper.train(config=config, run_dir=run_dir, quiet=True)
    assert isinstance(result, esper.TrainingResult) and result.run_dir == run_dir
    (record,) = result.history
    assert (record.round, record.gain, record.measure) == (1, result.gain, "accuracy")
    assert min(record.quality, record.params, record.train_samples, record.seconds) > 0

    with pytest.raises(esper.ConfigError):
        esper.resume(run_dir)
    hardware = {"backend": "cpu", "workers": 1}
    resumed = esper.resume(
        run_dir=run_dir, rounds=2, hardware=hardware, host_target=HOST, quiet=True
    )
    assert resumed.history[0] == record and len(resumed.history) == 2 and not resumed.arms
    assert esper.resume(run_dir, hardware="cpu", host_target=HOST).history == resumed.history

    evaluation = esper.evaluate(
        run=run_dir,
        episodes=2,
        seed=1,
        deterministic=False,
        recipe=recipe,
        task={"host": {"_target_": HOST}},
        heuristic={"tempo": 5},
        hardware=hardware,
        quiet=True,
    )
    assert evaluation == json.loads((run_dir / "eval.json").read_text("utf-8"))
    assert (evaluation["mode"], evaluation["heuristic"]["tempo"]) == ("sampled", 5)
    assert {"heuristic", "random", "never", "scratch", "recipe"} <= evaluation["versus"].keys()
    assert esper.report(folder=tmp_path, quiet=True) == tmp_path / "report.html"


def test_two_arms_in_a_folder_of_espers_choosing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = small_config()
    config.dual_ab = "gain-vs-loss"
    config.task.host._target_ = None
    result = esper.train(config)
    assert result.run_dir.parent == tmp_path / "outputs" and list(result.arms) == ["gain", "loss"]
    assert result.history == result.arms["gain"].history


def test_grow_export_save_and_restore(tmp_path, recipe):
    model, (inputs, _) = cnn(), images()
    result = esper.grow(
        model=model,
        train_loader=[images()],
        val_loader=[images()],
        policy=recipe,
        slots=["0", "2"],
        episode_length=4,
        batches_per_step=None,
        loss=F.cross_entropy,
        optimizer=sgd,
        seed_optimizer=sgd,
        max_params=10_000,
        seed=1,
        log_dir=tmp_path / "board",
        quiet=True,
    )
    assert isinstance(result, esper.GrowthResult) and isinstance(result.model, esper.GrownModel)
    assert result.slots == {"mid": "0", "late": "2"} and not result.model.training
    (graft,) = result.model.grafts
    assert isinstance(graft, nn.Module) and (graft.blueprint, graft.alpha) == ("conv_small", 1)
    assert isinstance(result.model.host, nn.Sequential) and len(result.model.host) == len(model)
    first, last = result.history[0], result.history[-1]
    assert isinstance(last, esper.StepRecord) and (first.step, last.step) == (0, 3)
    assert (first.action["op"], first.confidence, first.rolled_back) == ("GERMINATE", 1, False)
    assert first.reason and min(last.train_loss, last.val_loss) > 0 <= last.val_quality
    assert last.params == sum(each.numel() for each in result.model.parameters())
    assert last.seeds["late"]["blueprint"] == "conv_small" and last.seeds["late"]["alpha"] == 1
    assert last.seeds["late"]["stage"] == "HOLDING" and any((tmp_path / "board").iterdir())

    outputs = result.model(inputs)
    assert torch.equal(result.model.host(inputs), outputs)
    restored = esper.restore(path=result.save(path=tmp_path / "grown.pt"), model=cnn())
    assert isinstance(restored, esper.GrownModel) and torch.equal(restored.eval()(inputs), outputs)
    program = torch.export.load(result.export(path=tmp_path / "grown.pt2")).module()
    assert torch.allclose(program(inputs), outputs, atol=1e-5)


@pytest.mark.parametrize("policy", ["pretrained", "heuristic", "random", "never"])
def test_the_named_policies(policy):
    options = {"episode_length": 2, "batches_per_step": 1, "quiet": True}
    assert len(esper.grow(cnn(), [images()], [images()], policy=policy, **options).history) == 2


def test_attach(recipe):
    model, (inputs, labels) = cnn(), images()
    scaler, keys = torch.amp.GradScaler("cpu"), list(model.state_dict())
    controller = esper.attach(
        model=model,
        example_input=inputs,
        policy=recipe,
        slots=["0", "1", "2"],
        episode_length=4,
        seed_optimizer=sgd,
        scaler=scaler,
        max_params=10_000,
        seed=1,
        quiet=True,
    )
    optimizer = sgd(model.parameters())

    def validate():
        outputs = model(inputs)
        return F.cross_entropy(outputs, labels), 100 * (outputs.argmax(1) == labels).float().mean()

    assert isinstance(controller, esper.Controller) and list(model.state_dict()) == keys
    assert controller.after_validation(validate=validate) is None
    records = []
    for _ in range(4):
        model.train()
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        controller.after_batch(loss=loss)
        scaler.step(optimizer)
        scaler.update()
        records.append(controller.after_validation(validate))
    result = controller.result()
    assert result.history == records and len(result.model.grafts) == 1
    assert torch.equal(result.model(inputs), model.eval()(inputs))
    controller.detach()
    assert not torch.equal(result.model(inputs), model(inputs))
    assert list(model.state_dict()) == keys


def test_a_task_a_reward_and_a_blueprint_of_ones_own(tmp_path):
    seen = []

    @esper.register_task(name="pinned_task")
    def task(settings):
        seen.append(settings.batch_size)
        splits = dict.fromkeys(("train", "validation", "test"), images())
        return esper.CustomTask(build_host=cnn, loss=F.cross_entropy, slots=["1"], **splits)

    @esper.register_reward(name="pinned_reward")
    def reward(host, twin):
        seen.append((host.step, host.episode_length, host.max_seeds))
        losses = twin.val_loss - host.val_loss + twin.train_loss - host.train_loss
        return losses + host.val_quality - (host.params - host.host_params) / 1000

    registry, config = esper.BlueprintRegistry, small_config()
    config.task.dataset, config.rewards.family = "pinned_task", "pinned_reward"
    registry.register(name="pinned_blueprint", topology="cnn")(nn.PReLU)
    try:
        assert registry.blueprints(topology="cnn")["pinned_blueprint"] is nn.PReLU
        assert "pinned_blueprint" not in registry.blueprints("transformer")
        assert len(esper.train(config, run_dir=tmp_path, quiet=True).history) == 1
    finally:
        registry.unregister(name="pinned_blueprint", topology="cnn")
    assert "pinned_blueprint" not in registry.blueprints() and 32 in seen and (3, 3, 1) in seen


@pytest.mark.slow
def test_the_four_commands(tmp_path):
    small = "episode_length=2", "task.batches_per_step=1"
    run = "preset=digits", "rounds=1", "envs=2", "hardware.workers=1", "hydra.run.dir=run"
    for command, *arguments, written in (
        ("esper-train", *run, *small, "run/policy.pt"),
        ("esper-train", "resume=run", "rounds=2", "run/checkpoints/previous.pt"),
        ("esper-eval", "run=run", "episodes=2", "hardware.workers=1", "run/eval.json"),
        ("esper-report", "run", "run/report.html"),
        ("esper-grow", "task=digits", "policy=run", "out=grown", *small, "grown/grown.pt2"),
    ):
        program = f"{sys.executable.rpartition('/')[0]}/{command}"
        subprocess.run([program, *arguments], cwd=tmp_path, check=True)
        assert (tmp_path / written).is_file()
