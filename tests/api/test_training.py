import json
import math
from dataclasses import asdict, replace
from statistics import fmean

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import esper
from esper import ConfigError, EsperError, TrainingConfig
from esper.simic import scenario as scenarios
from tests.support import events_of, saved_weights, tiny_config, untimed


def test_a_run_leaves_its_config_result_policy_and_curves(train):
    shape = {"n_envs": 3, "group_size": 2, "budget": "batches"}  # so that the samples are known
    run, config = train(**shape), tiny_config(**shape)
    result = json.loads((run.run_dir / "result.json").read_text())
    assert TrainingConfig.from_json_path(run.run_dir / "config.json") == config
    assert (result["format"], result["config"]) == (3, config.to_dict())
    assert result["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert result["history"] == [asdict(record) for record in run.history]
    assert [(r.round, r.train_samples) for r in run.history] == [(n, 5 * 6 * 64) for n in (1, 2)]

    curves = EventAccumulator(str(run.run_dir)).Reload()
    names = {tag.rpartition("/")[2].lstrip("12345_") for tag in curves.Tags()["scalars"]}
    assert names >= {
        *("gain", "accuracy", "params", "train_samples", "seconds", "policy_loss", "value_loss"),
        *("kl", "clip_fraction", "ratio_mean", "ratio_min", "ratio_max", "early_stop_epoch"),
        *("explained_variance", "op", "slot", "blueprint", "style", "tempo", "alpha_target"),
    }
    gains = [point.value for point in curves.Scalars("1_result/1_gain")]
    assert gains == pytest.approx([record.gain for record in run.history])


def test_the_same_seed_gives_the_same_history(train):
    first = train()
    torch.rand(3)
    assert untimed(train().history) == untimed(first.history) != untimed(train(seed=1).history)


def test_changing_the_test_labels_changes_nothing_in_training(train, monkeypatch):
    honest, load_task = train(), scenarios.load_task

    def with_wrong_test_labels(config):
        task = load_task(config)
        return replace(task, test=replace(task.test, labels=(task.test.labels + 1) % 10))

    monkeypatch.setattr(scenarios, "load_task", with_wrong_test_labels)
    scrambled = train()
    assert untimed(scrambled.history) == untimed(honest.history)
    assert torch.equal(saved_weights(scrambled.run_dir), saved_weights(honest.run_dir))


@pytest.mark.parametrize("name", ["never", "random", "heuristic", "search"])
def test_other_policies_run_through_the_same_loop_with_no_update(train, name):
    run = train(policy={"name": name}, max_epochs=10)
    assert (run.gain == 0) == (name == "never")
    assert not (run.run_dir / "policy.pt").exists()


@pytest.mark.parametrize(
    "shape", [{"n_envs": 1}, {"max_epochs": 1}, {"n_envs": 1, "max_epochs": 1}]
)
def test_the_smallest_runs_stay_finite(train, shape):
    run = train(**shape)
    assert math.isfinite(run.gain) and saved_weights(run.run_dir).isfinite().all()


def test_a_run_never_overwrites_another(train):
    run_dir = train(n_episodes=1, max_epochs=1).run_dir
    before = (run_dir / "result.json").read_bytes()
    with pytest.raises(EsperError, match="already holds a run"):
        esper.train(tiny_config(seed=1), run_dir=run_dir)
    assert (run_dir / "result.json").read_bytes() == before


def test_a_field_that_was_set_after_the_config_was_made_is_checked_too():
    config = tiny_config()
    config.ppo.lr = -1
    with pytest.raises(ConfigError, match=r"ppo\.lr must be"):
        esper.train(config)


def test_a_policy_is_the_same_however_many_threads_its_caller_has(train):
    alone = train(lstm_hidden_dim=128)
    torch.set_num_threads(2)
    try:
        threaded = train(lstm_hidden_dim=128)
    finally:
        torch.set_num_threads(1)
    assert torch.equal(saved_weights(alone.run_dir), saved_weights(threaded.run_dir))


@pytest.mark.slow
def test_the_digits_preset_learns(tmp_path):
    run = esper.train(TrainingConfig.for_digits(), run_dir=tmp_path, quiet=True)
    assert run.gain > max(fmean(record.gain for record in run.history[:5]), 0) + 2
    assert run.history[-1].quality > 90
    assert events_of(tmp_path, "anomaly") == []
